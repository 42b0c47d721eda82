"""Tells whether two images look alike, from a perceptual hash or from all their pixels."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

SIDE = 32
SIGNATURE_BYTES = 256

NEAR_COSINE = 0.8
"""The least cosine of near-identical images' signatures. A shift by 2% leaves about 0.95."""
DUPLICATE_COSINE = 0.97
"""The least cosine at which two images may be duplicates, and are compared pixel by pixel."""

_ORDERS = np.arange(1, 17)
"""The DCT's orders, without 0, which holds the horizons and black bars that many images share."""
_COSINES = np.cos(np.outer(_ORDERS, np.arange(SIDE) + 0.5) * np.pi / SIDE) * (2 / SIDE) ** 0.5
_WHITENING = np.hypot(_ORDERS, _ORDERS[:, None])
"""Weights that make every term count alike, since a photograph's fall as 1 / frequency."""
_BLANK = 0.25
"""The amplitude, in grey levels, below which the terms are rounding error."""

_TILE = 8
_MAX_SIDE = 1024
_LOST_DETAIL = 0.2
"""The share of a tile's variance that saving an image again may turn into error."""
_LOST_LEVELS = 3.0
"""The error, in grey levels, that saving an image again may add to any tile."""
_MAX_PIXEL_ERROR = 32
"""The error, in grey levels, that saving an image again may add to any one pixel."""
_WEIGHTS = np.array([1, 0.5, 0.5], np.float32)
"""The weights of Y, Cb and Cr, since JPEG keeps less of colour than of brightness."""


def signature(image: Image.Image) -> bytes:
    """Return an image's perceptual hash: the 16 x 16 coarsest terms of its DCT, as int8.

    A blank image's is all zeros.
    """
    grey = image.convert("L").resize((SIDE, SIDE), Image.Resampling.BILINEAR, reducing_gap=3)
    terms = _COSINES @ np.asarray(grey) @ _COSINES.T
    if np.square(terms).mean() < _BLANK**2:
        return bytes(SIGNATURE_BYTES)
    terms *= _WHITENING
    return (terms * (127 / np.abs(terms).max())).round().astype(np.int8).tobytes()


def is_same_picture(first: Image.Image, second: Image.Image) -> bool:
    """Return whether two images differ, in every small tile, only as re-saving or resizing does.

    A fixed camera's frames have one signature, but differ here wherever something moved.
    """
    sides = np.minimum(np.minimum(first.size, second.size) // 2, _MAX_SIDE)
    across, down = (sides // _TILE).clip(1).tolist()

    def tiles(image: Image.Image) -> NDArray[np.float32]:
        small = image.resize((across * _TILE, down * _TILE), Image.Resampling.BILINEAR)
        return np.asarray(small.convert("YCbCr")).reshape(down, _TILE, across, _TILE, 3) * _WEIGHTS

    a, b = tiles(first), tiles(second)
    errors = np.square(a - b).sum(-1)
    detail = (a.var((1, 3)) + b.var((1, 3))).sum(-1)
    tolerated = _LOST_DETAIL * detail + _LOST_LEVELS**2
    return bool((errors.mean((1, 3)) <= tolerated).all() and errors.max() <= _MAX_PIXEL_ERROR**2)
