"""Backbones from Hugging Face: the only thing that yoloforge downloads."""

from functools import cache

from yoloforge import console
from yoloforge.errors import ModelError
from yoloforge.models.card import Card
from yoloforge.models.storage import Weights
from yoloforge.models.timm_backbone import TimmBackbone, feature_indices


@cache
def download_backbone(name: str) -> Weights:
    feature_indices(name)  # so that a wrong name is not taken for a missing network
    console.say(f"Fetching {name} from Hugging Face, unless it is in this machine's cache.")
    try:
        backbone = TimmBackbone(name, download=True)
    except Exception as error:  # the hub's and its HTTP client's have no narrower base in common
        cause = str(error).partition("\n")[0]
        raise ModelError(
            f"could not download the backbone {name} ({cause})\nConnect to huggingface.co, or "
            "train from scratch: set model.backbone to null in params.yaml"
        ) from None
    return Weights.of_backbone(Card(backbone=name, classes=(), anchors=()), backbone)
