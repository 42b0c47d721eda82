"""From a folder of labelled images to a deployable object detector."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from yoloforge.release import __version__
from yoloforge.utils.libraries import configure_libraries

if TYPE_CHECKING:
    from yoloforge.inference.detector import Detector

__all__ = ["Detector", "__version__"]

configure_libraries()


def __getattr__(name: str) -> Any:
    """Loads `Detector` on first use, so that importing the package costs nothing."""
    if name == "Detector":
        return import_module("yoloforge.inference.detector").Detector
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
