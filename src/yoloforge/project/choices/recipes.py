"""The papers' recipes, as settings for `yoloforge init --paper`.

Each family has its own. docs/training.md says where they depart from the releases.
"""

from typing import Any

from yoloforge.config.loading import flatten
from yoloforge.config.schema import ArchConfig
from yoloforge.errors import ParamsError
from yoloforge.models.families.registry import family_of


def published(model: ArchConfig, batch: int) -> dict[str, Any]:
    """Return the training settings of the model's paper, by dotted name.

    The learning rate and the weight decay hold for this batch size alone.
    """
    train = family_of(model).paper_recipe(model, batch)
    if train is None:
        raise ParamsError(f"--paper: there is no published recipe for {model.name}; leave it out")
    train["augment"] |= {"flip": 0.5, "first_size": 1.0, "plain_ending": 0.0}
    return dict(flatten({"optimiser": "sgd", **train}, "train."))
