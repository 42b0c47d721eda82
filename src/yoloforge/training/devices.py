"""The device that one process trains on."""

import ctypes
import os
import platform
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import ParamSpec

import joblib
import torch

from yoloforge.utils import console
from yoloforge.utils.gpus import Gpu, Gpus, find_gpus

Arguments = ParamSpec("Arguments")
Tell = Callable[[str], object]
"""Is told what a run goes without, and why."""

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h
_NOT_DETERMINISTIC = " does not have a deterministic implementation"


@dataclass(frozen=True)
class Hardware:
    """What there is to train on."""

    cores: int
    gpus: tuple[Gpu, ...]
    has_bfloat16: bool
    """On all the GPUs, or without any on the CPU."""

    @classmethod
    def here(cls) -> "Hardware":
        gpus = find_gpus().usable
        in_hardware = [gpu.has_bfloat16 for gpu in gpus] or [has_bfloat16(torch.device("cpu"))]
        return cls(joblib.cpu_count(), gpus, all(in_hardware))


def best_device() -> torch.device:
    usable = find_gpus().usable
    return torch.device("cuda", usable[0].number) if usable else torch.device("cpu")


def announced_gpus() -> Gpus:
    """The usable GPUs, after one warning if there are others."""
    if (gpus := find_gpus()).warning:
        console.warn_once(gpus.warning)
    return gpus


def has_bfloat16(device: torch.device) -> bool:
    """In hardware. Elsewhere PyTorch emulates it, many times more slowly than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def prepare(device: torch.device, *, deterministic: bool) -> None:
    """A CPU is always deterministic. CUDA's fastest kernels add up in no fixed order."""
    if device.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        if device.index is not None:
            torch.cuda.set_device(device)
        torch.use_deterministic_algorithms(deterministic)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        torch.backends.cudnn.benchmark = not deterministic
    elif platform.libc_ver()[0] == "glibc":
        # It would hand each large tensor back to the kernel, and fault it in anew at the next step.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def deterministic_where_possible(
    step: Callable[Arguments, None], tell: Tell
) -> Callable[Arguments, None]:
    """Takes the step again, with any kernel, if one of its operations has no deterministic one.

    PyTorch's `warn_only` is not set from the start, since attention then drops its own.
    """

    def take(*arguments: Arguments.args, **options: Arguments.kwargs) -> None:
        try:
            return step(*arguments, **options)
        except RuntimeError as error:
            operation, is_that, _ = str(error).partition(_NOT_DETERMINISTIC)
            if not is_that:
                raise
        tell(f"training will not repeat to the bit: {operation} has no deterministic kernel")
        torch.use_deterministic_algorithms(True, warn_only=True)
        warnings.filterwarnings("ignore", ".*deterministic")
        return step(*arguments, **options)

    return take
