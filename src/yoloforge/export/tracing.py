"""A PyTorch model as an ONNX graph, by the TorchScript exporter. Nothing else calls an exporter.

PyTorch's default exporter, through `torch.export`, takes many times as long for the same graph.
"""

import io
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from yoloforge.errors import ModelError
from yoloforge.structures.box_formats import Size

LAST_OPSET = 20
"""The newest opset that this exporter writes."""


def trace(model: nn.Module, input_size: Size, opset: int) -> onnx.ModelProto:
    """Return the graph from `images` of this size, in any number, to `boxes` and `scores`."""
    width, height = input_size
    file = io.BytesIO()
    try:
        # The exporter warns of each branch on a size, and of its own deprecation.
        with torch.no_grad(), warnings.catch_warnings(action="ignore"), _Exportable():
            torch.onnx.export(
                model,
                (torch.zeros(1, 3, height, width),),
                file,  # type: ignore[arg-type]
                input_names=["images"],
                output_names=["boxes", "scores"],
                dynamic_axes={"images": {0: "batch"}},
                opset_version=opset,
                dynamo=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise ModelError(f"ONNX cannot hold this model ({reason}); change model.backbone") from None
    return onnx.load_from_string(file.getvalue())


class _Exportable(TorchFunctionMode):
    """A mode that replaces the functions that the exporter lacks by equal ones that it has."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func == Tensor.mT.__get__:  # type: ignore[attr-defined]
            return args[0].transpose(-2, -1)
        if func is F.adaptive_avg_pool2d:
            func = _adaptive_avg_pool2d
        return func(*args, **kwargs or {})


def _adaptive_avg_pool2d(maps: Tensor, output_size: Any) -> Tensor:
    """Pool as PyTorch does, by two matrix products unless the output is one cell."""
    rows, columns = map(int, (output_size,) * 2 if isinstance(output_size, int) else output_size)
    if rows == columns == 1:
        return F.adaptive_avg_pool2d(maps, 1)
    height, width = map(int, maps.shape[-2:])
    return torch.tensor(_means(height, rows)) @ maps @ torch.tensor(_means(width, columns).T)


def _means(inputs: int, outputs: int) -> NDArray[np.float32]:
    """Return the matrix [output, input] that averages the span that each output covers."""
    edges = np.arange(outputs + 1)[:, None] * inputs / outputs
    positions = np.arange(inputs)
    is_covered = (positions + 1 > edges[:-1]) & (positions < edges[1:])
    return (is_covered / is_covered.sum(1, keepdims=True)).astype(np.float32)
