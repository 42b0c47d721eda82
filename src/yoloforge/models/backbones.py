"""An image classifier from timm, as a backbone."""

import difflib
from functools import cache
from typing import Any

import timm
import torch
from torch import Tensor, nn

from yoloforge.errors import ParamsError

_STRIDES = (8, 16, 32)


class TimmBackbone(nn.Module):
    """Images -> the maps at strides 8, 16 and 32. Only `download` uses the network."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, name: str, *, download: bool = False) -> None:
        super().__init__()
        model: Any = timm.create_model(
            name, pretrained=download, features_only=True, out_indices=feature_indices(name)
        )
        self.model = model
        self.widths: list[int] = model.feature_info.channels()
        for ours, theirs in (("mean", "mean"), ("deviation", "std")):
            values = torch.tensor(model.pretrained_cfg[theirs])[:, None, None]
            self.register_buffer(ours, values, persistent=False)

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.model((images - self.mean) / self.deviation)


@cache
def feature_indices(name: str) -> list[int]:
    """Which of the model's feature maps the neck takes."""
    # Listed names only: timm would follow others, such as `hf-hub:...`, wherever they point.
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
            found = [x.shape[1:] for x in model.eval()(torch.empty(1, 3, 64, 96))]
        sizes = zip(model.feature_info.channels(), _STRIDES, strict=True)
        if found == [(width, 64 // stride, 96 // stride) for width, stride in sizes]:
            return indices
    except (AssertionError, KeyError, RuntimeError):  # the ways in which timm's models object
        pass
    raise ParamsError(
        f"model.backbone: {name} does not give maps at exactly strides 8, 16 and 32 for any "
        "input size; choose a convolutional model that does, such as resnet18.a1_in1k"
    )
