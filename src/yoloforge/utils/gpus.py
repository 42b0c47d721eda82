"""Finds the GPUs that really work. Everything that chooses a device goes by `find_gpus`.

Counting is not enough: PyTorch counts a card whose driver is too old, or that it has no kernels
for, and Ray counts Apple's too. So a kernel is run on each, by this file as a program of its own,
since a process that has touched a GPU holds some of its memory for good.
"""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch

_PATIENCE_S = 120
_SIGNS_OF_ANOTHER_JOB = ("out of memory", "busy or unavailable", "ALLOC_FAILED")


class Gpu(NamedTuple):
    number: int
    """Among those that this process sees."""
    name: str
    memory_bytes: int
    has_bfloat16: bool


@dataclass(frozen=True)
class Gpus:
    usable: tuple[Gpu, ...] = ()
    faults: tuple[str, ...] = ()
    """Why each of the others cannot be used."""

    @property
    def warning(self) -> str | None:
        """One line, where there is a GPU that goes unused."""
        instead = "the others are used" if self.usable else "the CPU is used instead"
        return f"{'; '.join(self.faults)}; {instead}" if self.faults else None

    @property
    def environment(self) -> dict[str, str]:
        """The variables with which a new process sees the usable ones alone."""
        if not self.faults:
            return {}
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        ids = [listed.split(",")[gpu.number] if listed else str(gpu.number) for gpu in self.usable]
        return {"CUDA_VISIBLE_DEVICES": ",".join(ids)}


@cache
def find_gpus() -> Gpus:
    if torch.backends.mps.is_available():
        return Gpus(faults=("Apple's GPU is not supported",))
    if not torch.backends.cuda.is_built() and shutil.which("nvidia-smi"):
        return Gpus(faults=(f"PyTorch {torch.__version__} was built without CUDA",))
    if not (count := torch.cuda.device_count()):
        return Gpus()
    command = [sys.executable, "-P", __file__, str(count)]
    try:
        probe = subprocess.run(command, capture_output=True, check=True, timeout=_PATIENCE_S)
    except subprocess.SubprocessError as error:
        fate = "hung" if isinstance(error, subprocess.TimeoutExpired) else "crashed"
        return Gpus(faults=(f"a test of the GPU {fate}, so its driver may be at fault",))
    results = json.loads(probe.stdout.splitlines()[-1])
    usable = (Gpu(**result) for result in results if not isinstance(result, str))
    faults = dict.fromkeys(result for result in results if isinstance(result, str))
    return Gpus(tuple(usable), tuple(faults))


def first_sentence(error: Exception) -> str:
    """Cuts off the page of advice that follows an error of CUDA's."""
    return str(error).strip().partition("\n")[0].partition(". ")[0]


def _probe(number: int) -> dict[str, Any] | str:
    """Gives the GPU's facts, or why it cannot be used. One that another job holds can be, later."""
    card, name = None, "the GPU"
    try:
        card = torch.cuda.get_device_properties(number)
        name = f"the {card.name} (compute capability {card.major}.{card.minor})"
        ones = torch.ones(1, 1, 3, 3, device=torch.device("cuda", number))
        torch.conv2d(ones, ones).item()
    except (RuntimeError, AssertionError) as error:
        if card is None or not any(sign in str(error) for sign in _SIGNS_OF_ANOTHER_JOB):
            return f"PyTorch {torch.__version__} cannot use {name}: {first_sentence(error)}"
    return Gpu(number, card.name, card.total_memory, card.major >= 8)._asdict()


if __name__ == "__main__":
    print(json.dumps([_probe(number) for number in range(int(sys.argv[1]))]))
