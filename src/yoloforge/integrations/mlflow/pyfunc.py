"""The loader of a logged model, which carries a copy of it and of all that it imports."""

import base64
from collections.abc import Mapping
from typing import Any

from PIL import Image

from yoloforge.data.images import decode
from yoloforge.inference.detector import Detector


class Served:
    def __init__(self, path: str) -> None:
        self._detector = Detector.load(path)

    def predict(
        self, table: Any, params: Mapping[str, float] | None = None
    ) -> list[dict[str, Any]]:
        """Detect in the column `image`, which holds image files as bytes or in base64."""
        confidence = (params or {}).get("confidence")
        return [
            {
                "width": image.width,
                "height": image.height,
                "detections": self._detector(image, confidence).as_json(),
            }
            for image in map(_decoded, table["image"])
        ]


def _decoded(content: bytes) -> Image.Image:
    """Decode an image file, which is in base64 if it is ASCII.

    MLflow's server undoes base64 for only some of its request formats.
    """
    return decode(base64.b64decode(content) if content.isascii() else content)


_load_pyfunc = Served  # the name that MLflow looks for
