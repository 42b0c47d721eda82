"""How long a model takes on this machine."""

import statistics
import time
from collections.abc import Callable

import joblib
import onnxruntime
import torch

_LEAST_RUNS = 12


def milliseconds(run: Callable[[], object], least_s: float) -> float:
    """The lower quartile of its times, since warming up and disturbances only ever add to them."""
    times: list[float] = []
    until = time.perf_counter() + least_s
    while (began := time.perf_counter()) < until or len(times) < _LEAST_RUNS:
        run()
        times.append(time.perf_counter() - began)
    return round(1000 * statistics.quantiles(times)[0], 4)


def processor() -> str:
    name = torch.cpu.get_capabilities()["cpu_name"]
    return f"{name}, {joblib.cpu_count()} cores, ONNX Runtime {onnxruntime.__version__}"
