"""The ONNX file with its convolutions in 8 bits."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

import onnx
from onnxruntime import quantization

from yoloforge.config.schema import ExportParams
from yoloforge.data.shards import Split
from yoloforge.errors import ModelError
from yoloforge.export.exporter import inputs
from yoloforge.export.measurement import MOST_IMAGES, Measurement, measure_onnx
from yoloforge.export.onnx_file import save_onnx
from yoloforge.inference.dynamic_onnx import heads_and_decoding
from yoloforge.inference.runtimes import Array
from yoloforge.models.spec import ModelSpec
from yoloforge.utils import console
from yoloforge.utils.files import atomic_write

_CALIBRATION_IMAGES = 128


def export_int8(
    graph: onnx.ModelProto,
    spec: ModelSpec,
    in_float: Measurement,
    train: Split,
    val: Split,
    path: Path,
    params: ExportParams,
) -> tuple[Measurement, float]:
    """Write the INT8 file unless it loses too much AP, and return its measurement and that loss."""
    count = min(len(train), _CALIBRATION_IMAGES)
    images = train.some_images(count)
    batches = inputs(console.track(images, "Calibrating", count), spec.input_size)
    with atomic_write(path) as draft:
        save_onnx(quantised(graph, batches), spec, draft, nms=params.nms)
        in_int8 = measure_onnx(draft, val, val.spaced_indices(MOST_IMAGES))
        lost = round((in_float.ap or 0) - (in_int8.ap or 0), 6)
        if lost > params.int8_max_loss:
            raise ModelError(
                f"INT8 loses {lost:.2g} of val AP ({in_float.ap} to {in_int8.ap}), and the limit "
                f"is {params.int8_max_loss:g}; raise export.int8_max_loss, or set export.int8 to "
                "false"
            )
    return in_int8, lost


class _Calibration(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, batches: Iterable[Array]) -> None:
        self._feeds = ({"images": batch} for batch in batches)

    def get_next(self) -> dict[str, Array] | None:
        return next(self._feeds, None)


def quantised(graph: onnx.ModelProto, batches: Iterable[Array]) -> onnx.ModelProto:
    """Return a graph in INT8, with each activation's range calibrated on `batches`."""
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "float.onnx")
        result = Path(scratch, "int8.onnx")
        onnx.save(graph, source)
        quantization.quantize_static(
            source,
            result,
            _Calibration(batches),
            per_channel=True,
            reduce_range=True,  # Sums of full 8-bit weights overflow on processors without VNNI.
            activation_type=quantization.QuantType.QUInt8,
            # These nodes mix boxes and scores, which no one scale suits.
            nodes_to_exclude=[node.name for node in heads_and_decoding(graph.graph)],
        )
        return onnx.load(result)
