"""The catalogue's published models and anchors, for code that imports them from here."""

from yoloforge.config.catalogue import PUBLISHED, Anchors, rescaled

__all__ = ["PUBLISHED", "Anchors", "rescaled"]
