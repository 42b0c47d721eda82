"""Whether two images look alike, from a short signature or from all their pixels."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

SIDE = 32
SIGNATURE_BYTES = 256

NEAR = 0.8
"""The least cosine of near-identical images' signatures. A shift by 2% leaves about 0.95."""
MAYBE_COPIES = 0.97

_ORDERS = np.arange(1, 17)
"""Order 0 is left out: it holds the horizons and black bars that unrelated images share."""
_COSINES = np.cos(np.outer(_ORDERS, np.arange(SIDE) + 0.5) * np.pi / SIDE) * (2 / SIDE) ** 0.5
_WHITENING = np.hypot(_ORDERS, _ORDERS[:, None])
"""Amplitudes in photographs fall as 1 / frequency, so this makes every term count alike."""
_BLANK = 0.25
"""Grey levels. Below this the terms are rounding error."""

_TILE, _MOST_SIDE = 8, 1024
_LOST_DETAIL, _LOST_LEVELS = 0.2, 3.0
"""What saving an image again may cost a tile: a share of its variance, and grey levels."""
_MOST_LEVELS = 32
"""And what it may cost any one pixel."""
_WEIGHTS = np.array([1, 0.5, 0.5], np.float32)
"""JPEG keeps less of colour than of brightness."""


def signature(image: Image.Image) -> bytes:
    """The 16 x 16 coarsest terms of its cosine transform, as int8. All 0 for a blank image."""
    grey = image.convert("L").resize((SIDE, SIDE), Image.Resampling.BILINEAR, reducing_gap=3)
    terms = _COSINES @ np.asarray(grey) @ _COSINES.T
    if np.square(terms).mean() < _BLANK**2:
        return bytes(SIGNATURE_BYTES)
    terms *= _WHITENING
    return (terms * (127 / np.abs(terms).max())).round().astype(np.int8).tobytes()


def is_same_picture(first: Image.Image, second: Image.Image) -> bool:
    """Whether they differ by no more than compressing or resizing does, in every small tile.

    A fixed camera's frames have one signature, but differ here wherever something moved.
    """
    sides = np.minimum(np.minimum(first.size, second.size) // 2, _MOST_SIDE)
    across, down = (sides // _TILE).clip(1).tolist()

    def tiles(image: Image.Image) -> NDArray[np.float32]:
        small = image.resize((across * _TILE, down * _TILE), Image.Resampling.BILINEAR)
        return np.asarray(small.convert("YCbCr")).reshape(down, _TILE, across, _TILE, 3) * _WEIGHTS

    a, b = tiles(first), tiles(second)
    errors, detail = np.square(a - b).sum(-1), (a.var((1, 3)) + b.var((1, 3))).sum(-1)
    tolerated = _LOST_DETAIL * detail + _LOST_LEVELS**2
    return bool((errors.mean((1, 3)) <= tolerated).all() and errors.max() <= _MOST_LEVELS**2)
