"""The device that one process trains on."""

import ctypes
import os
import platform
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ParamSpec

import joblib
import torch

from yoloforge.utils import console
from yoloforge.utils.gpus import Gpu, Gpus, find_gpus

Arguments = ParamSpec("Arguments")
OnFallback = Callable[[str], object]
"""A function that is told what a run goes without, and why."""

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from malloc.h
_HOARDING_MALLOC = {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1}
"""Options that keep freed memory, or each large tensor would be faulted in anew at every step."""
_USUAL_MALLOC = {_M_MMAP_MAX: 2**16, _M_MMAP_THRESHOLD: 2**25, _M_TRIM_THRESHOLD: 2**26}
"""The values that glibc settles on by itself, in a process that frees large blocks."""
_NOT_DETERMINISTIC = " does not have a deterministic implementation"


@dataclass(frozen=True)
class Hardware:
    """The cores and GPUs that there are to train on."""

    cores: int
    gpus: tuple[Gpu, ...]
    has_bfloat16: bool
    """Whether all the GPUs have bfloat16, or the CPU if there are none."""

    @classmethod
    def here(cls) -> "Hardware":
        gpus = find_gpus().usable
        in_hardware = [gpu.has_bfloat16 for gpu in gpus] or [has_bfloat16(torch.device("cpu"))]
        return cls(joblib.cpu_count(), gpus, all(in_hardware))


def best_device() -> torch.device:
    usable = find_gpus().usable
    return torch.device("cuda", usable[0].number) if usable else torch.device("cpu")


def announced_gpus() -> Gpus:
    """Find the usable GPUs, and warn once of any others."""
    gpus = find_gpus()
    if gpus.warning:
        console.warn_once(gpus.warning)
    return gpus


def has_bfloat16(device: torch.device) -> bool:
    """Return whether a device has bfloat16 in hardware. Emulated, it is many times slower."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def prepare(device: torch.device, *, deterministic: bool) -> None:
    """Set the process up to train on a device.

    A CPU is always deterministic. CUDA's fastest kernels add up in no fixed order.
    """
    if device.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        if device.index is not None:
            torch.cuda.set_device(device)
        torch.use_deterministic_algorithms(deterministic)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        torch.backends.cudnn.benchmark = not deterministic
    else:
        _tune_malloc(_HOARDING_MALLOC)


def deterministic_where_possible(
    step: Callable[Arguments, None], on_fallback: OnFallback
) -> Callable[Arguments, None]:
    """Wrap a step, so that it is taken again with any kernel if it has no deterministic one.

    PyTorch's `warn_only` is not set from the start, since attention then drops its own.
    """

    def take(*arguments: Arguments.args, **options: Arguments.kwargs) -> None:
        try:
            return step(*arguments, **options)
        except RuntimeError as error:
            operation, is_that, _ = str(error).partition(_NOT_DETERMINISTIC)
            if not is_that:
                raise
        on_fallback(f"training will not repeat to the bit: {operation} has no deterministic kernel")
        torch.use_deterministic_algorithms(True, warn_only=True)
        warnings.filterwarnings("ignore", ".*deterministic")
        return step(*arguments, **options)

    return take


@contextmanager
def preserved_torch_state() -> Iterator[None]:
    """Undo, after a block, what `prepare` and building networks change in a caller's process."""
    determinism: Any = torch.utils.deterministic
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    fills_memory = determinism.fill_uninitialized_memory
    benchmark = torch.backends.cudnn.benchmark
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices=gpus), torch.enable_grad():
            yield
    finally:
        if torch.cuda.is_initialized():
            torch.cuda.set_device(gpus[0] if gpus else 0)
            torch.use_deterministic_algorithms(is_deterministic, warn_only=warn_only)
            determinism.fill_uninitialized_memory = fills_memory
            torch.backends.cudnn.benchmark = benchmark
        _tune_malloc(_USUAL_MALLOC)


def _tune_malloc(options: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)
