"""Constant folding for a traced ONNX graph, which leaves only the batch size dynamic.

Tracing records every sum on a tensor's shape as nodes. OpenCV cannot run some of them, and
`with_dynamic_size` needs each Reshape's target to be a constant.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from yoloforge.utils.onnx_session import cpu_session

Values = dict[str, NDArray[Any]]


def fold_constants(model: onnx.ModelProto) -> None:
    """Replace, in place, each tensor that depends on neither the pixels nor the batch size.

    The graph is run on one image and on two, which tells what depends on the batch size.
    """
    graph = model.graph
    candidates = _independent_of_pixels(graph)
    reshapes = [n for n in graph.node if n.op_type == "Reshape" and n.output[0] not in candidates]
    measured = [node.output[0] for node in reshapes] + [output.name for output in graph.output]
    one, two = _evaluate(model, candidates, measured)

    constants = {name: one[name] for name in candidates if np.array_equal(one[name], two[name])}
    for node in reshapes:
        name = _shape_name(node.output[0])
        grows = one[name] != two[name]
        if grows.sum() <= 1:
            constants[name] = np.where(grows, -1, one[name])
            node.input[1] = name
    for output in graph.output:
        sizes = one[_shape_name(output.name)][1:].tolist()
        output.type.CopyFrom(
            helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, ["batch", *sizes])
        )
    _substitute(graph, constants)


def _shape_name(tensor: str) -> str:
    return f"{tensor}.shape"


def _inputs_of(node: onnx.NodeProto) -> Iterator[str]:
    """Yield the names that a node reads, with those that the branches of an If read."""
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _inputs_of(inner)


def _independent_of_pixels(graph: onnx.GraphProto) -> list[str]:
    """Return the nodes' outputs that depend on the input only through shapes, or not at all."""
    from_pixels = {graph.input[0].name}
    independent: list[str] = []
    for node in graph.node:
        if node.op_type == "Shape" or from_pixels.isdisjoint(_inputs_of(node)):
            independent += node.output
        else:
            from_pixels.update(node.output)
    return independent


def _evaluate(model: onnx.ModelProto, tensors: list[str], measured: list[str]) -> list[Values]:
    """Return the values of `tensors` and the shapes of `measured`, for batches of one and two."""
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    shapes = {_shape_name(name): name for name in measured}
    probe.graph.node.extend(helper.make_node("Shape", [of], [name]) for name, of in shapes.items())
    names = [*tensors, *shapes]
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)

    session = cpu_session(probe.SerializeToString(), optimised=False)
    (images,) = session.get_inputs()
    feeds = ({images.name: np.zeros((batch, *images.shape[1:]), np.float32)} for batch in (1, 2))
    return [dict(zip(names, session.run(names, feed), strict=True)) for feed in feeds]


def _substitute(graph: onnx.GraphProto, constants: Values) -> None:
    """Make initializers of the constants that are read, and delete all that is then unused."""
    needed = {output.name for output in graph.output}
    for position, node in reversed(list(enumerate(graph.node))):
        if needed.isdisjoint(name for name in node.output if name not in constants):
            del graph.node[position]
        else:
            needed.update(_inputs_of(node))
    needed -= {name for node in graph.node for name in node.output}
    for position, tensor in reversed(list(enumerate(graph.initializer))):
        if tensor.name not in needed:
            del graph.initializer[position]
    graph.initializer.extend(
        numpy_helper.from_array(value, name) for name, value in constants.items() if name in needed
    )
    del graph.value_info[:]
