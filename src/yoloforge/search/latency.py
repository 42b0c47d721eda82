"""How long an exported model takes for one image here, measured once and then remembered."""

import tempfile
from pathlib import Path

import torch
from torch.optim.swa_utils import update_bn

from yoloforge.config.schema import LatencyDevice
from yoloforge.errors import ParamsError
from yoloforge.export.latency import milliseconds, processor
from yoloforge.export.onnx_file import graph_of, save_onnx
from yoloforge.inference.runtimes import load_runtime
from yoloforge.models.network import InferenceModel, Network, build_meta_model
from yoloforge.models.spec import ModelSpec
from yoloforge.training.devices import announced_gpus, best_device
from yoloforge.utils.files import digest, read_json, write_json

FORMAT = 1

_TIMING_S = 1.5


def latency_ms(spec: ModelSpec, device: LatencyDevice, path: Path) -> float:
    """`path` keeps every measurement, since a second one would differ and could move the winner."""
    try:
        kept = read_json(path)["ms"] if path.exists() else {}
        known = kept.setdefault(_machine(device), {})
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ParamsError(f"{path} is damaged; restore it, or delete it to measure anew") from None
    layers = digest(repr(build_meta_model(spec).fused()))
    key = f"{spec.name} at {spec.resolution} px, layers {layers}"
    if key not in known:
        known[key] = _measure(spec, device)
        write_json(path, {"format": FORMAT, "ms": kept})
    return known[key]


def _machine(device: LatencyDevice) -> str:
    if device == "cpu":
        return processor()
    if not (gpus := announced_gpus().usable):
        raise ParamsError("search.latency_on: is gpu, but this machine has none; set it to cpu")
    return f"{gpus[0].name}, PyTorch {torch.__version__}"


def _measure(spec: ModelSpec, device: LatencyDevice) -> float:
    network, images = Network(spec), torch.rand(2, 3, spec.resolution, spec.resolution)
    update_bn([images], network)  # or values would dwindle to denormals, which are slow
    fused, image = network.fused(), images[:1]
    if device == "gpu":
        model = InferenceModel(fused.to(best_device())).requires_grad_(False)
        image = image.to(best_device())
        return milliseconds(lambda: [output.cpu() for output in model(image)], _TIMING_S)
    with tempfile.TemporaryDirectory() as scratch:
        save_onnx(graph_of(fused), fused.spec, path := Path(scratch, "model.onnx"))
        runtime, _ = load_runtime(path)
    return milliseconds(lambda: runtime(image.numpy()), _TIMING_S)
