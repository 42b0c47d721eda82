"""From a folder of labelled images to a deployable object detector."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from yoloforge.errors import YoloforgeError
from yoloforge.release import __version__
from yoloforge.utils.libraries import configure_libraries

if TYPE_CHECKING:
    from yoloforge.api import check, evaluate, train
    from yoloforge.inference.detector import Detector

__all__ = ["Detector", "YoloforgeError", "__version__", "check", "evaluate", "train"]

_MODULES = {"Detector": "inference.detector", "check": "api", "evaluate": "api", "train": "api"}

configure_libraries()


def __getattr__(name: str) -> Any:
    """Load a public name on its first use, so that importing the package costs nothing."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
