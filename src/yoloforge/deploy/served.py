"""What MLflow loads for a logged model. A copy of it, and of all that it imports, travels along."""

from collections.abc import Mapping
from typing import Any

from yoloforge.data.images import decode
from yoloforge.deploy.detector import Detector


class Served:
    def __init__(self, path: str) -> None:
        self._detector = Detector.load(path)

    def predict(
        self, table: Any, params: Mapping[str, float] | None = None
    ) -> list[dict[str, Any]]:
        """The column `image` holds the bytes of image files."""
        confidence = (params or {}).get("confidence")
        return [
            {
                "width": image.width,
                "height": image.height,
                "detections": self._detector(image, confidence).as_json(),
            }
            for image in map(decode, table["image"])
        ]


_load_pyfunc = Served  # the name that MLflow looks for
