"""An image classifier from timm, as a backbone."""

import difflib
from functools import cache
from typing import Any

import timm
import torch
from torch import Tensor

from yoloforge.errors import ParamsError
from yoloforge.models.families.base import BaseBackbone

_STRIDES = (8, 16, 32)


class TimmBackbone(BaseBackbone):
    """A timm model that gives the maps at strides 8, 16 and 32.

    Its weights are random, and nothing is fetched, unless `download` is set.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, name: str, *, download: bool = False) -> None:
        super().__init__()
        model: Any = timm.create_model(
            name, pretrained=download, features_only=True, out_indices=feature_indices(name)
        )
        self.model = model
        self.widths = model.feature_info.channels()
        for buffer, key in (("mean", "mean"), ("deviation", "std")):
            values = torch.tensor(model.pretrained_cfg[key])[:, None, None]
            self.register_buffer(buffer, values, persistent=False)

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.model((images - self.mean) / self.deviation)


@cache
def feature_indices(name: str) -> list[int]:
    """Return which of the timm model's feature maps the neck takes, or raise if it has none."""
    # Only listed names pass. timm would follow others, such as `hf-hub:...`, wherever they point.
    known = timm.list_pretrained()
    if name not in known and not any(tagged.startswith(f"{name}.") for tagged in known):
        guess = difflib.get_close_matches(name.removeprefix("timm/").lower(), known, n=1)
        advice = f"did you mean {guess[0]}?" if guess else "see timm.list_pretrained()"
        raise ParamsError(f"model.backbone: timm has no pretrained model {name!r}; {advice}")
    try:
        with torch.device("meta"):
            model: Any = timm.create_model(name, features_only=True)
            last_at = {info["reduction"]: i for i, info in enumerate(model.feature_info.info)}
            indices = [last_at[stride] for stride in _STRIDES]
            model = timm.create_model(name, features_only=True, out_indices=indices)
            shapes = [x.shape[1:] for x in model.eval()(torch.empty(1, 3, 64, 96))]
        sizes = zip(model.feature_info.channels(), _STRIDES, strict=True)
        if shapes == [(width, 64 // stride, 96 // stride) for width, stride in sizes]:
            return indices
    except (AssertionError, KeyError, RuntimeError):  # timm's models refuse in all these ways.
        pass
    raise ParamsError(
        f"model.backbone: {name} does not give maps at exactly strides 8, 16 and 32 for any "
        "input size; choose a convolutional model that does, such as resnet18.a1_in1k"
    )
