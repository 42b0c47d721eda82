"""Pretrained backbones from Hugging Face."""

from functools import cache

import timm
import torch
from huggingface_hub import try_to_load_from_cache

from yoloforge.errors import DownloadError, ModelError
from yoloforge.models.backbones import TimmBackbone, feature_indices
from yoloforge.models.spec import ModelSpec
from yoloforge.models.weights import Weights
from yoloforge.utils import console


@cache
def download_backbone(name: str) -> Weights:
    """Return a timm backbone's pretrained weights, from Hugging Face or this machine's cache."""
    feature_indices(name)  # This raises for a wrong name, which is no failed download.
    console.say(f"Fetching {name} from Hugging Face, unless it is in this machine's cache.")
    try:
        with torch.random.fork_rng(devices=[]):
            # Only the whole classifier loads strictly. A backbone would pass over missing weights.
            timm.create_model(name, pretrained=True)
            backbone = TimmBackbone(name, download=True)
    except Exception as error:  # The hub's errors and its HTTP client's share no narrower base.
        cause = str(error).partition("\n")[0]
        if _is_in_cache(name):
            raise ModelError(
                f"the backbone {name} was downloaded, but does not load ({cause}); delete it from "
                "Hugging Face's cache, or upgrade timm"
            ) from error
        raise DownloadError(
            f"could not download the backbone {name} ({cause})",
            "Connect to huggingface.co, or train from scratch: set model.backbone to null in "
            "params.yaml",
        ) from None
    return Weights.of_backbone(ModelSpec(backbone=name, classes=(), anchors=()), backbone)


def _is_in_cache(name: str) -> bool:
    repository = getattr(timm.get_pretrained_cfg(name), "hf_hub_id", None)
    return isinstance(repository and try_to_load_from_cache(repository, "model.safetensors"), str)
