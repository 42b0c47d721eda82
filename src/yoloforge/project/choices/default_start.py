"""The COCO-pretrained start that `init` gives a dataset, unless the user has shaped the model."""

from collections.abc import Collection

from yoloforge.errors import DownloadError
from yoloforge.models.convert.downloads import fetch, file_at_hand
from yoloforge.utils import console

_BY_SIZE = ("yolox-nano", "yolox-tiny", "yolox-s", "yolox-m")
"""The starts whose licence lets anybody use them, smallest first."""

_MODEL_SETTINGS = (
    *("model.", "anchors.", "pretrain.", "train.freeze", "train.loss.", "train.optimiser"),
    *("search.depth", "search.width", "search.compound_steps", "search.others", "search.max_"),
)
"""The beginnings of the settings that choose layers, or that mean something else for YOLOX."""
_FREE_SETTINGS = ("model.resolution", "model.aux")


def is_open(given: Collection[str]) -> bool:
    """Return whether the user's settings leave the choice of model to `init`."""
    return not any(key.startswith(_MODEL_SETTINGS) and key not in _FREE_SETTINGS for key in given)


def obtain(wanted: str) -> str | None:
    """Fetch a start and return its name, or else that of the best one at hand, or else None.

    A smaller one stands in first, and then the next larger. Any other would be too slow.
    """
    try:
        fetch(wanted)
    except DownloadError as error:
        place = _BY_SIZE.index(wanted)
        stand_ins = (*reversed(_BY_SIZE[:place]), *_BY_SIZE[place + 1 : place + 2])
        name = next(filter(file_at_hand, stand_ins), None)
        instead = name or "an ImageNet backbone, which learns more slowly"
        cause, remedy = error.args
        console.warn(f"{cause}. So this project starts from {instead}.\n{remedy}.")
        return name
    return wanted
