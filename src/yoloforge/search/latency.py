"""How long an exported model takes for one image here, measured once and then remembered."""

import tempfile
from pathlib import Path

import torch
from torch.optim.swa_utils import update_bn

from yoloforge.config import LatencyDevice
from yoloforge.deploy.onnx_files import graph_of, save_onnx
from yoloforge.deploy.runtimes import load_runtime
from yoloforge.deploy.timing import milliseconds, processor
from yoloforge.errors import ParamsError
from yoloforge.files import digest, read_json, write_json
from yoloforge.models.card import Card
from yoloforge.models.network import Decoded, Network, outline
from yoloforge.training.devices import announced_gpus, best_device

FORMAT = 1

_TIMING_S = 1.5


def latency_ms(card: Card, device: LatencyDevice, path: Path) -> float:
    """`path` keeps every measurement, since a second one would differ and could move the winner."""
    try:
        kept = read_json(path)["ms"] if path.exists() else {}
        known = kept.setdefault(_machine(device), {})
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ParamsError(f"{path} is damaged; restore it, or delete it to measure anew") from None
    key = f"{card.name} at {card.resolution} px, layers {digest(repr(outline(card).fused()))}"
    if key not in known:
        known[key] = _measure(card, device)
        write_json(path, {"format": FORMAT, "ms": kept})
    return known[key]


def _machine(device: LatencyDevice) -> str:
    if device == "cpu":
        return processor()
    if not (gpus := announced_gpus().usable):
        raise ParamsError("search.latency_on: is gpu, but this machine has none; set it to cpu")
    return f"{gpus[0].name}, PyTorch {torch.__version__}"


def _measure(card: Card, device: LatencyDevice) -> float:
    network, images = Network(card), torch.rand(2, 3, card.resolution, card.resolution)
    update_bn([images], network)  # or values would dwindle to denormals, which are slow
    fused, image = network.fused(), images[:1]
    if device == "gpu":
        model = Decoded(fused.to(best_device())).requires_grad_(False)
        image = image.to(best_device())
        return milliseconds(lambda: [output.cpu() for output in model(image)], _TIMING_S)
    with tempfile.TemporaryDirectory() as scratch:
        save_onnx(graph_of(fused), fused.card, path := Path(scratch, "model.onnx"))
        runtime, _ = load_runtime(path)
    return milliseconds(lambda: runtime(image.numpy()), _TIMING_S)
