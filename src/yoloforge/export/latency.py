"""How long a model takes on this machine."""

import statistics
import time
from collections.abc import Callable

import joblib
import numpy as np
import onnxruntime
import torch

from yoloforge.inference.runtimes import Runtime
from yoloforge.structures.box_formats import Size

_LEAST_RUNS = 12


def runtime_ms(runtime: Runtime, input_size: Size, least_s: float) -> float:
    """Return the latency of the network alone on the CPU, for one image."""
    width, height = input_size
    image = np.random.default_rng(0).random((1, 3, height, width), np.float32)
    return milliseconds(lambda: runtime(image), least_s)


def milliseconds(run: Callable[[], object], least_s: float) -> float:
    """Call `run` for at least `least_s` seconds, and return the lower quartile of its times.

    Warming up and disturbances only ever add to a time, so the median would be less steady.
    """
    times: list[float] = []
    until = time.perf_counter() + least_s
    while time.perf_counter() < until or len(times) < _LEAST_RUNS:
        began = time.perf_counter()
        run()
        times.append(time.perf_counter() - began)
    return round(1000 * statistics.quantiles(times)[0], 4)


def processor() -> str:
    """Describe the CPU and the runtime that a latency was measured on."""
    name = torch.cpu.get_capabilities()["cpu_name"]
    return f"{name}, {joblib.cpu_count()} cores, ONNX Runtime {onnxruntime.__version__}"
