"""The COCO-pretrained detectors that `model.weights` can name, and where they are published."""

from pathlib import Path
from typing import NamedTuple


class Release(NamedTuple):
    """The place where a detector's makers publish its weights."""

    makers: str
    licence: str
    address: str


class NamedStart(NamedTuple):
    """One published file of weights."""

    release: Release
    file: str
    sha256: str

    @property
    def url(self) -> str:
        return f"{self.release.address}/{self.file}"


_YOLOX = Release(
    "Megvii",
    "Apache-2.0",
    "https://github.com/Megvii-BaseDetection/YOLOX/releases/download/0.1.1rc0",
)
_YOLOV7 = Release(
    "the authors of YOLOv7",
    "GPL-3.0",
    "https://github.com/WongKinYiu/yolov7/releases/download/v0.1",
)

NAMED_STARTS = {
    "yolox-nano": NamedStart(
        _YOLOX,
        "yolox_nano.onnx",
        "c789161ed43c8269fcd4e67c67eeeb4e80c622da2eb296a20bc6007bd18a0b7d",
    ),
    "yolox-tiny": NamedStart(
        _YOLOX,
        "yolox_tiny.onnx",
        "427cc366d34e27ff7a03e2899b5e3671425c262ea2291f88bb942bc1cc70b0f7",
    ),
    "yolox-s": NamedStart(
        _YOLOX, "yolox_s.onnx", "c5c2d13e59ae883e6af3b45daea64af4833a4951c92d116ec270d9ddbe998063"
    ),
    "yolox-m": NamedStart(
        _YOLOX, "yolox_m.onnx", "21ff6cfdeb53b013bac2249599e55f00bff3cfdfdab37ed7a4620818c1d15b3f"
    ),
    "yolov7-tiny": NamedStart(
        _YOLOV7,
        "yolov7-tiny.pt",
        "0fa1423606133c06362ec716029dade1169d5631e83195b75d8efa66d2ee0b77",
    ),
    "yolov7": NamedStart(
        _YOLOV7, "yolov7.pt", "d1ac3c74eb96a3eec77949c0f37a06bc272756606ff011d9353f7abff4e0c71d"
    ),
    "yolov7-x": NamedStart(
        _YOLOV7, "yolov7x.pt", "4873202bc3fa8b1d4c4865a37b7c61ce7b7b1cdbe6f31017c33be2bd11826e98"
    ),
    "yolov7-w6": NamedStart(
        _YOLOV7, "yolov7-w6.pt", "2be96abd35939335e5eb08bcde2685ae44c3fadd8af7d601734ba10c8737425c"
    ),
    "yolov7-e6": NamedStart(
        _YOLOV7, "yolov7-e6.pt", "ec340c38bacae4a99f586acb84d53e1f9c38b60835ccdf992222b033cb7d5ca3"
    ),
    "yolov7-d6": NamedStart(
        _YOLOV7, "yolov7-d6.pt", "154bb05fceb4f06f062a085a7f3d99d006cf5f1f53237c3a1bdbd66b0ba1a74c"
    ),
    "yolov7-e6e": NamedStart(
        _YOLOV7, "yolov7-e6e.pt", "b370120a414bf32b5d65fc808e5a32c8d9b3c63902d1bc41894fc9d86eccf9cb"
    ),
}
"""The starts, each under the name of its model in the catalogue."""


def no_such_weights(path: Path) -> str:
    """Return the message for a missing file, which may be a start's name mistyped."""
    is_like_a_name = not path.suffix or path.name.lower().startswith("yolo")
    names = f". The starts with names are {', '.join(NAMED_STARTS)}" if is_like_a_name else ""
    return f"{path}: no such file{names}"


def with_credit(source: str) -> str:
    """Return the name of some weights, followed for a named start by its makers and licence."""
    if source not in NAMED_STARTS:
        return source
    makers, licence, _ = NAMED_STARTS[source].release
    return f"{source}, trained on COCO by {makers} and licensed under {licence}"
