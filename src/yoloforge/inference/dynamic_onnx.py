"""Dynamic input sizes for an exported graph, with neither the network nor PyTorch."""

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper

from yoloforge.models.slots import point_anchors, slot_places
from yoloforge.models.spec import ModelSpec


def heads_and_decoding(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Return the nodes that feed no convolution: each head's last layer, and the decoding."""
    feeds_a_conv: set[str] = set()
    last = []
    for node in reversed(graph.node):
        is_last = feeds_a_conv.isdisjoint(node.output)
        if is_last:
            last.append(node)
        if node.op_type == "Conv" or not is_last:
            feeds_a_conv.update(node.input)
    return last[::-1]


def with_dynamic_size(fixed: onnx.ModelProto, spec: ModelSpec) -> onnx.ModelProto:
    """Return a copy that gives boxes and scores for any input with sides up to the resolution.

    Convolutions take any size, so only the decoding is changed. PyTorch can export dynamic sizes
    itself, but OpenCV cannot run the result even at one size, and a file that was exported earlier
    has no network to export again.
    """
    model = onnx.utils.Extractor(fixed).extract_model(["images"], ["boxes", "scores"])
    graph = model.graph
    _free_reshapes(graph)
    _cut_slot_tables_to_the_input(graph, spec)
    height, width = graph.input[0].type.tensor_type.shape.dim[2:]
    height.dim_param = "height"
    width.dim_param = "width"
    for output in graph.output:
        output.type.tensor_type.shape.dim[1].dim_param = "slots"
    del graph.value_info[:]
    return model


def _free_reshapes(graph: onnx.GraphProto) -> None:
    """Let the heads' Reshape nodes take any number of cells.

    Cells lie on the last axis until a head transposes its map, and on the second after that.
    """
    nodes = heads_and_decoding(graph)
    transposed = {node.input[0] for node in nodes if node.op_type == "Transpose"}
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in (node for node in nodes if node.op_type == "Reshape"):
        constant = constants[node.input[1]]
        shape = numpy_helper.to_array(constant).copy()
        shape[0] = 0  # In a Reshape, 0 copies the input's size.
        shape[-1 if node.output[0] in transposed else 1] = -1
        constant.CopyFrom(numpy_helper.from_array(shape, constant.name))
        del node.attribute[:]  # With `allowzero`, that 0 would be a size.


def _cut_slot_tables_to_the_input(graph: onnx.GraphProto, spec: ModelSpec) -> None:
    """Replace each table of slots by the square's, less the rows that lie outside the input."""
    fixed = _slot_tables(spec, *spec.input_size)
    square = _slot_tables(spec, spec.resolution, spec.resolution)
    corners_xy = (square["cell"] * square["stride"]).astype(np.int64)
    cutting = onnx.parser.parse_graph("""
        cutting (images) => (kept_slots) <int64[1] first_axis = {0}> {
            input_height = Shape <start = 2, end = 3> (images)
            input_width = Shape <start = 3, end = 4> (images)
            is_in_rows = Less (cell_tops, input_height)
            is_in_columns = Less (cell_lefts, input_width)
            is_inside = And (is_in_rows, is_in_columns)
            inside = NonZero (is_inside)
            kept_slots = Squeeze (inside, first_axis)
        }
    """)
    for tensor in graph.initializer:
        values = numpy_helper.to_array(tensor)
        name = next((name for name in fixed if np.array_equal(fixed[name], values)), None)
        if name:
            whole = f"{tensor.name}.square"
            cutting.node.append(
                onnx.helper.make_node("Gather", [whole, "kept_slots"], [tensor.name])
            )
            tensor.CopyFrom(numpy_helper.from_array(square[name], whole))
    for name, values in zip(("cell_lefts", "cell_tops"), corners_xy.T, strict=True):
        graph.initializer.append(numpy_helper.from_array(values, name))
    graph.initializer.extend(cutting.initializer)
    for node in reversed(cutting.node):
        graph.node.insert(0, node)


def _slot_tables(spec: ModelSpec, width: int, height: int) -> dict[str, NDArray[np.float32]]:
    """Return the constants that decoding may hold. Constant folding turns cells into centres."""
    strides = spec.strides
    cell, stride, anchor = slot_places(
        spec.anchors or point_anchors(strides), strides, height, width
    )
    centre = (cell + np.float32(0.5)) * stride
    return {"cell": cell, "stride": stride, "anchor": anchor, "centre": centre}
