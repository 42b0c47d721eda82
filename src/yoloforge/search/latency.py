"""How long an exported model takes for one image here, measured once and then remembered."""

import tempfile
from pathlib import Path

import torch
from torch.optim.swa_utils import update_bn

from yoloforge.config.schema import LatencyDevice
from yoloforge.errors import ParamsError
from yoloforge.export.latency import milliseconds, processor, runtime_ms
from yoloforge.export.onnx_file import graph_of, save_onnx
from yoloforge.inference.runtimes import load_runtime
from yoloforge.models.network import InferenceModel, Network, build_meta_model
from yoloforge.models.spec import ModelSpec
from yoloforge.training.devices import announced_gpus, best_device
from yoloforge.utils.files import digest, read_json, write_json

FORMAT = 1

_TIMING_S = 1.5


def latency_ms(spec: ModelSpec, device: LatencyDevice, path: Path) -> float:
    """Return a model's latency on this machine, measuring it only if `path` does not have it yet.

    A second measurement would differ, and could change the search's winner.
    """
    try:
        by_machine = read_json(path)["ms"] if path.exists() else {}
        known = by_machine.setdefault(_machine(device), {})
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ParamsError(f"{path} is damaged; restore it, or delete it to measure anew") from None
    layers = digest(repr(build_meta_model(spec).fused()))
    key = f"{spec.name} at {spec.resolution} px, layers {layers}"
    if key not in known:
        known[key] = _measure(spec, device)
        write_json(path, {"format": FORMAT, "ms": by_machine})
    return known[key]


def _machine(device: LatencyDevice) -> str:
    """Describe the hardware and runtime, by which latencies are filed."""
    if device == "cpu":
        return processor()
    gpus = announced_gpus().usable
    if not gpus:
        raise ParamsError("search.latency_on: is gpu, but this machine has none; set it to cpu")
    return f"{gpus[0].name}, PyTorch {torch.__version__}"


def _measure(spec: ModelSpec, device: LatencyDevice) -> float:
    """Time a random network of this spec: in PyTorch on a GPU, or as ONNX on the CPU."""
    network = Network(spec)
    images = torch.rand(2, 3, spec.resolution, spec.resolution)
    update_bn([images], network)  # With fresh statistics, values dwindle to slow denormals.
    fused = network.fused()
    if device == "gpu":
        model = InferenceModel(fused.to(best_device())).requires_grad_(False)
        image = images[:1].to(best_device())
        return milliseconds(lambda: [output.cpu() for output in model(image)], _TIMING_S)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "model.onnx")
        save_onnx(graph_of(fused), fused.spec, path)
        runtime, _ = load_runtime(path)
    return runtime_ms(runtime, spec.input_size, _TIMING_S)
