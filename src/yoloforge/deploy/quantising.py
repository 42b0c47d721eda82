"""The ONNX file with its convolutions in 8 bits."""

import logging
import tempfile
from collections.abc import Iterable
from pathlib import Path

import onnx
from onnxruntime import quantization

from yoloforge import console
from yoloforge.config import ExportParams
from yoloforge.data.store import Split
from yoloforge.deploy.export import inputs
from yoloforge.deploy.measuring import MOST_IMAGES, Measurement, measure
from yoloforge.deploy.onnx_files import save_onnx
from yoloforge.deploy.onnx_graphs import heads_and_decoding
from yoloforge.deploy.runtimes import Array
from yoloforge.errors import ModelError
from yoloforge.files import replacing
from yoloforge.models.card import Card

_CALIBRATION_IMAGES = 128


def export_int8(
    graph: onnx.ModelProto,
    card: Card,
    in_float: Measurement,
    train: Split,
    val: Split,
    path: Path,
    params: ExportParams,
) -> Measurement:
    """Writes the file, unless it loses too much AP."""
    images = train.some_images(count := min(len(train), _CALIBRATION_IMAGES))
    batches = inputs(console.track(images, "Calibrating", count), card.input_size)
    with replacing(path) as draft:
        save_onnx(quantised(graph, batches), card, draft, nms=params.nms)
        in_int8 = measure(draft, val, val.spread(MOST_IMAGES))
        if (lost := (in_float.ap or 0) - (in_int8.ap or 0)) > params.int8_max_loss:
            raise ModelError(
                f"INT8 loses {lost:.2g} of val AP ({in_float.ap} to {in_int8.ap}), and the limit "
                f"is {params.int8_max_loss:g}; raise export.int8_max_loss, or set export.int8 to "
                "false"
            )
    return in_int8


class _Calibration(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, batches: Iterable[Array]) -> None:
        self._feeds = ({"images": batch} for batch in batches)

    def get_next(self) -> dict[str, Array] | None:
        return next(self._feeds, None)


def quantised(graph: onnx.ModelProto, batches: Iterable[Array]) -> onnx.ModelProto:
    """Each activation's range is that which it takes on `batches`."""
    logging.basicConfig(level=logging.ERROR)  # it gives advice through the root logger
    with tempfile.TemporaryDirectory() as scratch:
        onnx.save(graph, source := Path(scratch, "float.onnx"))
        quantization.quantize_static(
            source,
            result := Path(scratch, "int8.onnx"),
            _Calibration(batches),
            per_channel=True,
            reduce_range=True,  # or sums overflow on processors without VNNI
            activation_type=quantization.QuantType.QUInt8,
            # They mix boxes and scores, which no one scale suits.
            nodes_to_exclude=[node.name for node in heads_and_decoding(graph.graph)],
        )
        return onnx.load(result)
