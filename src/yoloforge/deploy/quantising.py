"""An ONNX graph with its convolutions in 8 bits."""

import logging
import tempfile
from collections.abc import Iterable
from pathlib import Path

import onnx
from onnxruntime import quantization

from yoloforge.deploy.runtimes import Array


class _Calibration(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, batches: Iterable[Array]) -> None:
        self._feeds = ({"images": batch} for batch in batches)

    def get_next(self) -> dict[str, Array] | None:
        return next(self._feeds, None)


def quantised(graph: onnx.ModelProto, batches: Iterable[Array]) -> onnx.ModelProto:
    """Each activation's range is that which it takes on `batches`."""
    logging.disable(logging.WARNING)  # it advises through the root logger
    try:
        with tempfile.TemporaryDirectory() as scratch:
            onnx.save(graph, source := Path(scratch, "float.onnx"))
            quantization.quantize_static(
                source,
                result := Path(scratch, "int8.onnx"),
                _Calibration(batches),
                per_channel=True,
                reduce_range=True,  # or sums overflow on processors without VNNI
                activation_type=quantization.QuantType.QUInt8,
                nodes_to_exclude=_heads_and_decoding(graph.graph),
            )
            return onnx.load(result)
    finally:
        logging.disable(logging.NOTSET)


def _heads_and_decoding(graph: onnx.GraphProto) -> list[str]:
    """The nodes that feed no convolution. They mix boxes and scores, which no one scale suits."""
    feeding: set[str] = set()
    last = []
    for node in reversed(graph.node):
        if is_last := feeding.isdisjoint(node.output):
            last.append(node.name)
        if node.op_type == "Conv" or not is_last:
            feeding.update(node.input)
    return last
