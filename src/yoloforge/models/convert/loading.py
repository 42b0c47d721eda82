"""The weights that a model starts from: those of any file that we read, or a backbone of timm's."""

from dataclasses import replace
from pathlib import Path

from yoloforge.config.named_starts import NAMED_STARTS, no_such_weights
from yoloforge.config.schema import ModelParams
from yoloforge.errors import ModelError
from yoloforge.models.convert.darknet import ASSUMPTION, read_darknet
from yoloforge.models.convert.downloads import fetch
from yoloforge.models.convert.official import read_official
from yoloforge.models.convert.unfuse import unfuse
from yoloforge.models.convert.yolox import read_yolox
from yoloforge.models.weights import Weights
from yoloforge.utils import console

_READERS = {
    ".safetensors": Weights.load,
    ".onnx": read_yolox,
    ".pt": read_official,
    ".pth": read_official,
    ".weights": read_darknet,
    ".23": read_darknet,  # The backbone is published as darknet19_448.conv.23.
}


def read_weights(source: str | Path) -> Weights:
    """Read a named start or a weights file, and return it unfused, ready to train."""
    path = fetch(str(source)) if str(source) in NAMED_STARTS else Path(source).expanduser()
    if not path.is_file():
        raise ModelError(no_such_weights(path))
    if path.suffix.lower() not in _READERS:
        raise ModelError(
            f"{path}: weights are a .safetensors file of yoloforge's, an official YOLOv7 .pt, "
            "a YOLOX .onnx or a Darknet YOLOv2 .weights"
        )
    weights = unfuse(_READERS[path.suffix.lower()](path))
    if broken := [name for name, t in weights.tensors.items() if not t.isfinite().all()]:
        raise ModelError(f"{path}: {broken[0]} is not finite; it is damaged, or training diverged")
    return weights


def starting_weights(model: ModelParams) -> Weights | None:
    """Return the weights of `model.weights`, or else of `model.backbone`, or else None."""
    if model.weights:
        weights = read_weights(model.weights)
        if model.weights.lower().endswith(".weights") and weights.spec.classes:
            console.say(f"{ASSUMPTION} For your own, start from what `yoloforge import` makes.")
        return replace(weights, spec=replace(weights.spec, resolution=model.resolution))
    if model.backbone:
        # Importing timm takes seconds, so only a model that needs it does so.
        from yoloforge.models.convert.hub import download_backbone

        return download_backbone(model.backbone)
    return None
