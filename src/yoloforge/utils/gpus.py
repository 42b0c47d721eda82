"""The GPUs that really work. Everything that chooses a device goes by `find_gpus`.

Counting is not enough: PyTorch counts a GPU whose driver is too old, or that it has no kernels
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
from pathlib import Path
from typing import Any, NamedTuple

_PROBE_TIMEOUT_S = 120
_SIGNS_OF_ANOTHER_JOB = ("out of memory", "busy or unavailable", "ALLOC_FAILED")
_DRIVER_FILES = ("/dev/nvidiactl", "/proc/driver/nvidia", "/dev/nvmap", "/dev/dxg", "/dev/kfd")
"""What a GPU's driver makes on Linux: NVIDIA's two, and Jetson's, WSL's and AMD's."""


class Gpu(NamedTuple):
    """A GPU that runs kernels."""

    number: int
    """Its position among the GPUs that this process sees."""
    name: str
    memory_bytes: int
    has_bfloat16: bool


@dataclass(frozen=True)
class Gpus:
    """The machine's usable GPUs, and the faults of the others."""

    usable: tuple[Gpu, ...] = ()
    faults: tuple[str, ...] = ()
    """The reason why each unusable GPU cannot be used."""

    @property
    def warning(self) -> str | None:
        """A line that says why a GPU goes unused, or None if none does."""
        instead = "the others are used" if self.usable else "the CPU is used instead"
        return f"{'; '.join(self.faults)}; {instead}" if self.faults else None

    @property
    def environment(self) -> dict[str, str]:
        """The variables with which a new process sees only the usable GPUs."""
        if not self.faults:
            return {}
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        ids = [listed.split(",")[gpu.number] if listed else str(gpu.number) for gpu in self.usable]
        return {"CUDA_VISIBLE_DEVICES": ",".join(ids)}


@cache
def find_gpus() -> Gpus:
    """Return the usable GPUs. On a machine with no GPU driver, this does not load PyTorch."""
    if "torch" not in sys.modules and _has_no_driver():
        return Gpus()
    import torch

    if torch.backends.mps.is_available():
        return Gpus(faults=("Apple's GPU is not supported",))
    if not torch.backends.cuda.is_built() and shutil.which("nvidia-smi"):
        return Gpus(faults=(f"PyTorch {torch.__version__} was built without CUDA",))
    count = torch.cuda.device_count()
    if not count:
        return Gpus()
    command = [sys.executable, "-P", __file__, str(count)]
    try:
        probe = subprocess.run(command, capture_output=True, check=True, timeout=_PROBE_TIMEOUT_S)
    except subprocess.SubprocessError as error:
        fate = "hung" if isinstance(error, subprocess.TimeoutExpired) else "crashed"
        return Gpus(faults=(f"a test of the GPU {fate}, so its driver may be at fault",))
    results = json.loads(probe.stdout.splitlines()[-1])
    usable = (Gpu(**result) for result in results if not isinstance(result, str))
    faults = dict.fromkeys(result for result in results if isinstance(result, str))
    return Gpus(tuple(usable), tuple(faults))


def _has_no_driver() -> bool:
    """Return whether this is plainly a machine on which PyTorch would see no GPU."""
    if sys.platform != "linux" or shutil.which("nvidia-smi"):
        return False
    return not any(Path(file).exists() for file in _DRIVER_FILES)


def first_sentence(error: Exception) -> str:
    """Return an error's message without the page of advice that follows one of CUDA's."""
    return str(error).strip().partition("\n")[0].partition(". ")[0]


def _probe(number: int) -> dict[str, Any] | str:
    """Run a kernel on a GPU, and return the fields of its `Gpu` or why it cannot be used.

    A GPU that another job holds counts as usable, since it will be later.
    """
    import torch

    gpu = None
    name = "the GPU"
    try:
        gpu = torch.cuda.get_device_properties(number)
        name = f"the {gpu.name} (compute capability {gpu.major}.{gpu.minor})"
        ones = torch.ones(1, 1, 3, 3, device=torch.device("cuda", number))
        torch.conv2d(ones, ones).item()
    except (RuntimeError, AssertionError) as error:
        if gpu is None or not any(sign in str(error) for sign in _SIGNS_OF_ANOTHER_JOB):
            return f"PyTorch {torch.__version__} cannot use {name}: {first_sentence(error)}"
    return Gpu(number, gpu.name, gpu.total_memory, gpu.major >= 8)._asdict()


if __name__ == "__main__":
    print(json.dumps([_probe(number) for number in range(int(sys.argv[1]))]))
