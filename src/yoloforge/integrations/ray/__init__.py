"""Runs training jobs on Ray Train and Ray Tune, on this machine or a cluster."""

import sys
from importlib import import_module

from yoloforge.utils.processes import environment


def _import_ray() -> None:
    """Import Ray, and undo what that does to `sys.excepthook` and the environment."""
    excepthook = sys.excepthook
    with environment({}):
        import_module("ray")
    sys.excepthook = excepthook


_import_ray()
