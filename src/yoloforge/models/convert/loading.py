"""The weights that a model starts from: those of any file that we read, or a backbone of timm's."""

from dataclasses import replace
from pathlib import Path

from yoloforge.config.schema import ModelParams
from yoloforge.errors import ModelError
from yoloforge.models.convert.darknet import ASSUMPTION, read_darknet
from yoloforge.models.convert.official import read_official
from yoloforge.models.convert.unfuse import unfuse
from yoloforge.models.weights import Weights
from yoloforge.utils import console

_READERS = {
    ".safetensors": Weights.load,
    ".pt": read_official,
    ".pth": read_official,
    ".weights": read_darknet,
    ".23": read_darknet,  # The backbone is published as darknet19_448.conv.23.
}


def read_weights(path: Path) -> Weights:
    """Read a weights file of any supported kind, and return it unfused, ready to train."""
    if not path.is_file():
        raise ModelError(f"{path}: no such file")
    if path.suffix.lower() not in _READERS:
        raise ModelError(
            f"{path}: weights are a .safetensors file of yoloforge's, an official YOLOv7 .pt "
            "or a Darknet YOLOv2 .weights"
        )
    weights = unfuse(_READERS[path.suffix.lower()](path))
    if broken := [name for name, t in weights.tensors.items() if not t.isfinite().all()]:
        raise ModelError(f"{path}: {broken[0]} is not finite; it is damaged, or training diverged")
    return weights


def starting_weights(model: ModelParams) -> Weights | None:
    """Return the weights of `model.weights`, or else of `model.backbone`, or else None."""
    if model.weights:
        weights = read_weights(Path(model.weights))
        if model.weights.lower().endswith(".weights") and weights.spec.classes:
            console.say(f"{ASSUMPTION} For your own, start from what `yoloforge import` makes.")
        return replace(weights, spec=replace(weights.spec, resolution=model.resolution))
    if model.backbone:
        # Importing timm takes seconds, so only a model that needs it does so.
        from yoloforge.models.convert.hub import download_backbone

        return download_backbone(model.backbone)
    return None
