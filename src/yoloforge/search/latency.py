"""How long an exported model takes for one image here, measured once and then remembered."""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import joblib
import onnxruntime
import torch
from torch.optim.swa_utils import update_bn

from yoloforge.config import ExportParams, LatencyDevice
from yoloforge.deploy.export import write_onnx
from yoloforge.deploy.runtimes import load_runtime
from yoloforge.errors import ParamsError
from yoloforge.files import digest, read_json, write_json
from yoloforge.models.card import Card
from yoloforge.models.network import Decoded, Network, outline

FORMAT = 1

_LEAST_RUNS, _LEAST_S = 12, 1.5


def latency_ms(card: Card, device: LatencyDevice, path: Path) -> float:
    """`path` keeps every measurement, since a second one would differ and could move the winner."""
    try:
        kept = read_json(path)["ms"] if path.exists() else {}
        known = kept.setdefault(_machine(device), {})
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ParamsError(f"{path} is damaged; restore it, or delete it to measure anew") from None
    key = f"{card.name} at {card.resolution} px, layers {digest(repr(outline(card).fused()))}"
    if key not in known:
        known[key] = round(1000 * _measure(card, device), 4)
        write_json(path, {"format": FORMAT, "ms": kept})
    return known[key]


def _machine(device: LatencyDevice) -> str:
    if device == "cpu":
        name = torch.cpu.get_capabilities()["cpu_name"]
        return f"{name}, {joblib.cpu_count()} cores, ONNX Runtime {onnxruntime.__version__}"
    if not torch.cuda.is_available():
        raise ParamsError("search.latency_on: is gpu, but this machine has none; set it to cpu")
    return f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}"


def _measure(card: Card, device: LatencyDevice) -> float:
    network, images = Network(card), torch.rand(2, 3, card.resolution, card.resolution)
    update_bn([images], network)  # or values would dwindle to denormals, which are slow
    fused, image = network.fused(), images[:1]
    if device == "gpu":
        model, image = Decoded(fused.cuda()).requires_grad_(False), image.cuda()
        return _seconds(lambda: [output.cpu() for output in model(image)])
    with tempfile.TemporaryDirectory() as scratch:
        write_onnx(fused, path := Path(scratch, "model.onnx"), ExportParams.opset)
        runtime, _ = load_runtime(path)
    return _seconds(lambda: runtime(image.numpy()))


def _seconds(run: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < _LEAST_RUNS or sum(times) < _LEAST_S:
        began = time.perf_counter()
        run()
        times.append(time.perf_counter() - began)
    return statistics.quantiles(times)[0]  # warming up and disturbances only ever add time
