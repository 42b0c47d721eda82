"""Whether two images look alike, from a short signature or from all their pixels."""

import numpy as np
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
    across, down = (
        max(1, min(a // 2, b // 2, _MOST_SIDE) // _TILE)
        for a, b in zip(first.size, second.size, strict=True)
    )
    a, b = (
        np.asarray(image.resize((across * _TILE, down * _TILE), Image.Resampling.BILINEAR))
        .astype(np.float32)
        .reshape(down, _TILE, across, _TILE, 3)
        @ np.array([[0.299, -0.08, 0.25], [0.587, -0.17, -0.21], [0.114, 0.25, -0.04]], np.float32)
        for image in (first, second)  # to luma, and chroma at half weight, as JPEG keeps less of it
    )
    error = np.square(a - b).mean((1, 3)).sum(-1)
    detail = (a.var((1, 3)) + b.var((1, 3))).sum(-1)
    return bool((error <= _LOST_DETAIL * detail + _LOST_LEVELS**2).all())
