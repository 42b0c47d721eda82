"""YOLOX's ONNX files, whose convolutions are read into our own network.

No name or order in the file is relied on. Both networks are walked back from their output, which
meets their convolutions in the same order. An import then proves itself, by giving the file's own
outputs for one image.
"""

import math
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from yoloforge.config.catalogue import PUBLISHED
from yoloforge.errors import ModelError
from yoloforge.models.convert.class_names import COCO
from yoloforge.models.decoders import OBJECTNESS
from yoloforge.models.families.yolox import ARCHITECTURES
from yoloforge.models.network import Network, build_network
from yoloforge.models.slots import point_anchors, slot_places
from yoloforge.models.spec import ModelSpec
from yoloforge.models.weights import Weights
from yoloforge.utils.onnx_session import cpu_session

Node = TypeVar("Node", bound=Hashable)

TOLERANCE = 0.001
"""The most by which any output of an import may differ from the file's."""
_MAX_SIDE = 4096


def read_yolox(path: Path) -> Weights:
    """Read a YOLOX of a published size, with any number of classes, from its ONNX file."""
    try:
        model = onnx.load(path, load_external_data=False)
        pixels = _probe_image(model.graph)
        expected, *values = _run(model, pixels, _conv_inputs(model.graph))
    except Exception as error:  # Protobuf's and ONNX Runtime's errors share no narrower base.
        raise _refusal(path, str(error).partition("\n")[0]) from None
    network = _network_with([torch.tensor(value) for value in values], max(pixels.shape[2:]))
    if network is None:
        raise _refusal(path, f"its layers are not those of {', '.join(ARCHITECTURES)}")
    _fold_input_convention(network)

    outputs = _as_published(network, pixels)
    if outputs.shape != expected.shape:
        raise _refusal(path, f"its output has shape {expected.shape}, and not {outputs.shape}")
    readings = expected, _undecoded(expected, network.spec, *pixels.shape[2:])
    difference = np.nanmin([np.abs(outputs - reading).max() for reading in readings])
    if not difference <= TOLERANCE:
        raise _refusal(path, f"our network's outputs differ from its own by {difference:.3g}")
    return Weights(network.spec, network.state_dict())


def _refusal(path: Path, cause: str) -> ModelError:
    return ModelError(
        f"{path}: not a YOLOX that can be imported ({cause}). For a model of yoloforge's, give "
        "its .safetensors file"
    )


def _probe_image(graph: onnx.GraphProto) -> NDArray[np.float32]:
    """Return an input for the graph: coloured tiles, as BGR from 0 to 255."""
    axes = graph.input[0].type.tensor_type.shape.dim
    *_, height, width = (axis.dim_value or 416 for axis in axes)
    if max(height, width) > _MAX_SIDE:
        raise ValueError(f"its input is over {_MAX_SIDE} px")
    tiles = np.random.default_rng(0).uniform(0, 255, (1, 3, height // 16, width // 16))
    return tiles.repeat(16, 2).repeat(16, 3).astype(np.float32)


def _post_order(last: Node, inputs_of: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """Return `last` and all that it is computed from, each after its inputs, taken in order."""
    order = []
    seen = {last}
    path = [(last, iter(inputs_of(last)))]
    while path:
        node, inputs = path[-1]
        unseen = next((each for each in inputs if each not in seen), None)
        if unseen is None:
            order.append(node)
            path.pop()
        else:
            seen.add(unseen)
            path.append((unseen, iter(inputs_of(unseen))))
    return order


def _conv_inputs(graph: onnx.GraphProto) -> list[str]:
    """Return the names of each convolution's kernel and bias, in the order of the data's flow."""
    made_by = {name: node for node in graph.node for name in node.output}
    names = _post_order(graph.output[0].name, lambda n: made_by[n].input if n in made_by else ())
    nodes = (made_by[name] for name in names if name in made_by)
    return [name for node in nodes if node.op_type == "Conv" for name in node.input[1:]]


def _run(model: onnx.ModelProto, pixels: NDArray[np.float32], names: list[str]) -> list[Any]:
    """Return the graph's output, and then the values with these names, however it makes them."""
    graph = model.graph
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names))
    session = cpu_session(model.SerializeToString(), optimised=False)
    return session.run([graph.output[0].name, *names], {graph.input[0].name: pixels})


def _parameters_in_order(network: Network) -> list[nn.Parameter]:
    """Return a fused network's kernels and biases, in the order of the data's flow."""
    with torch.enable_grad():
        last: Any = network(torch.zeros(1, 3, 64, 64)).lead.grad_fn
    nodes = _post_order(last, lambda node: (f for f, _ in node.next_functions if f is not None))
    return [node.variable for node in nodes if hasattr(node, "variable")]


@torch.no_grad()
def _network_with(values: list[Tensor], resolution: int) -> Network | None:
    """Return the fused network that holds these kernels and biases, or None if there is none."""
    names = {arch.stem: name for name, arch in ARCHITECTURES.items()}
    if not values or len(values[0]) not in names:
        return None
    name = names[len(values[0])]
    count = len(values[-1])
    classes = COCO if count == len(COCO) else tuple(map(str, range(count)))
    stride = PUBLISHED[name].strides[-1]
    side = stride * math.ceil(resolution / stride)
    spec = ModelSpec(name=name, resolution=side, classes=classes, anchors=(), fused=True)
    network = build_network(spec).eval()
    parameters = _parameters_in_order(network)
    if [parameter.shape for parameter in parameters] != [value.shape for value in values]:
        return None
    for parameter, value in zip(parameters, values, strict=True):
        parameter.copy_(value)
    return network


@torch.no_grad()
def _fold_input_convention(network: Network) -> None:
    """Change the first kernel, which reads BGR from 0 to 255, to read RGB from 0 to 1."""
    kernel = next(network.backbone.parameters())
    kernel.copy_(255 * kernel.unflatten(1, (4, 3)).flip(2).flatten(1, 2))


@torch.no_grad()
def _as_published(network: Network, pixels: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the network's outputs for the file's kind of input, in the form of the file's."""
    outputs = network(torch.from_numpy(pixels).flip(1) / 255).lead
    outputs[..., OBJECTNESS:].sigmoid_()
    return outputs.numpy()


def _undecoded(
    outputs: NDArray[np.float32], spec: ModelSpec, height: int, width: int
) -> NDArray[np.float32]:
    """Return the raw outputs of a file that decodes each box to its centre and size, as some do."""
    cell_xy, stride, _ = slot_places(point_anchors(spec.strides), spec.strides, height, width)
    centre_xy, size_wh, scores = np.split(outputs, [2, OBJECTNESS], -1)
    with np.errstate(all="ignore"):  # A file that does not decode has negative "sizes".
        return np.concatenate([centre_xy / stride - cell_xy, np.log(size_wh / stride), scores], -1)
