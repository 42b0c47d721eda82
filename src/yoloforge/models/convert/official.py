"""Checkpoints of the official YOLOv7, for training or for deployment.

The file's layers are matched with the network's in order, and their shapes tell which model it is.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from yoloforge.config.catalogue import PUBLISHED, Anchors
from yoloforge.errors import ModelError
from yoloforge.models.convert.safe_pickle import ModuleStub, read_inert
from yoloforge.models.convert.unfuse import as_conv_block
from yoloforge.models.families import yolov7
from yoloforge.models.layers import Conv
from yoloforge.models.network import Network, build_meta_model, build_network
from yoloforge.models.spec import ActivationName, ModelSpec
from yoloforge.models.weights import Weights

Tensors = dict[str, Tensor]

_ACTIVATIONS: dict[str, ActivationName] = {"SiLU": "silu", "LeakyReLU": "leaky"}
_NORM_FIELDS = ("weight", "bias", "running_mean", "running_var")
_MOST_MODULES = 10_000
"""The limit on the modules read from one file. The largest model has about 1,100."""


def read_official(path: Path) -> Weights:
    """Read an official YOLOv7 .pt file, without running anything in it."""
    model = _model_in(read_inert(path), path)
    try:
        return _convert(model, path)
    except (KeyError, ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise _unknown(path, f"it is laid out otherwise: {error}") from None


def _unknown(path: Path, why: str) -> ModelError:
    return ModelError(
        f"{path}: not one of the seven official YOLOv7 detectors ({why}). "
        "Use a file that the official trainer saved from one of their own configurations"
    )


def _model_in(checkpoint: Any, path: Path) -> ModuleStub:
    """Return the checkpoint's EMA model, or else its plain one."""
    entries = checkpoint if isinstance(checkpoint, dict) else {"model": checkpoint}
    model = entries.get("ema") or entries.get("model")
    if isinstance(model, ModuleStub):
        return model
    raise _unknown(path, "it has no model object, and so no class names or activation")


def _modules(model: ModuleStub) -> Iterator[tuple[str, ModuleStub]]:
    """Yield each module with the prefix of its tensors' names, in the order of declaration."""
    pending = [("", model)]
    for _ in range(_MOST_MODULES):
        if not pending:
            return
        prefix, module = pending.pop()
        yield prefix, module
        children = reversed((module.get("_modules") or {}).items())
        pending += [(f"{prefix}{name}.", child) for name, child in children if child is not None]
    raise ValueError("too many layers")


def _convert(model: ModuleStub, path: Path) -> Weights:
    modules = list(_modules(model))
    tensors = {
        prefix + name: tensor.float()
        for prefix, module in modules
        for kind in ("_parameters", "_buffers")
        for name, tensor in (module.get(kind) or {}).items()
        if tensor is not None
    }
    head_prefix = next((k.removesuffix("m.0.bias") for k in tensors if k.endswith(".m.0.bias")), "")
    if not head_prefix:
        raise _unknown(path, "it has no anchor head")
    head = {k.removeprefix(head_prefix): v for k, v in tensors.items() if k.startswith(head_prefix)}
    layers = list(_layers({k: v for k, v in tensors.items() if not k.startswith(head_prefix)}))

    spec = _identify(layers, head, is_rep=any("rbr_dense" in name for name in tensors), path=path)
    outputs_each = len(head["m.0.bias"]) // len(spec.anchors[0])
    spec = replace(
        spec, classes=_class_names(model, outputs_each - 5), activation=_activation(modules, path)
    )
    network = build_network(spec)
    for block, layer in zip(_blocks(network), layers, strict=True):
        is_fused = "conv.bias" in layer
        if is_fused:
            layer = as_conv_block(layer["conv.weight"], layer["conv.bias"], block.norm.eps)
        block.load_state_dict(block.state_dict() | layer)
    for branch, letter in ((network.lead, "m"), (network.aux, "m2")):
        outputs = branch.get_submodule("head.outputs").children() if branch else ()
        for level, output in enumerate(outputs):
            values = {field: head[f"{letter}.{level}.{field}"] for field in ("weight", "bias")}
            if not isinstance(output, nn.Conv2d):
                values = {f"conv.{field}": value for field, value in values.items()}
                values["shift"] = head[f"ia.{level}.implicit"].flatten()
                values["scale"] = head[f"im.{level}.implicit"].flatten()
            output.load_state_dict(values)
    return Weights(spec, network.state_dict())


def _layers(tensors: Tensors) -> Iterator[Tensors]:
    """Yield each convolution with its batch norm, or its bias, under the names of a `Conv`."""
    for name, kernel in tensors.items():
        if kernel.dim() != 4:
            continue
        conv = name.removesuffix("weight")
        if f"{conv}bias" in tensors:
            yield {"conv.weight": kernel, "conv.bias": tensors[f"{conv}bias"]}
        else:
            norm = re.sub(r"0\.$", "1.", re.sub(r"conv\.$", "bn.", conv))
            yield {"conv.weight": kernel} | {f"norm.{f}": tensors[norm + f] for f in _NORM_FIELDS}


def _blocks(network: Network) -> list[Conv]:
    return [module for module in network.modules() if isinstance(module, Conv)]


def _shapes(spec: ModelSpec) -> list[tuple[int, ...]]:
    return [tuple(block.conv.weight.shape) for block in _blocks(build_meta_model(spec))]


def _identify(layers: list[Tensors], head: Tensors, *, is_rep: bool, path: Path) -> ModelSpec:
    """Return the spec of the published model, at any width, whose kernels have these shapes."""
    shapes = [tuple(layer["conv.weight"].shape) for layer in layers]
    levels = sum(bool(re.fullmatch(r"m\.\d+\.bias", name)) for name in head)
    for name in yolov7.ARCHITECTURES:
        published = PUBLISHED[name]
        if len(published.strides) != levels:
            continue
        spec = ModelSpec(
            name=name,
            resolution=published.resolution,
            classes=("",),
            anchors=_anchors(head, published.strides),
            aux="m2.0.bias" in head,
            implicit="ia.0.implicit" in head,
            rep_conv="heads" if is_rep else "nowhere",
        )
        full_shapes = _shapes(spec)
        if len(full_shapes) != len(shapes):
            continue
        widest = min(shape[0] / full[0] for shape, full in zip(shapes, full_shapes, strict=True))
        for digits, offset in product((2, 3, 4), (0, 1)):  # Try the factors of fewest digits first.
            width = round(round(widest, digits) - offset / 10**digits, digits)
            scaled = replace(spec, width=width)
            if width > 0 and _shapes(scaled) == shapes:
                return scaled
    raise _unknown(path, f"none has its {len(shapes)} convolutions, at any width")


def _anchors(head: Tensors, strides: tuple[int, ...]) -> Anchors:
    """Return the head's anchors in pixels.

    A file may have them twice. The official decoder uses the copy in pixels, not the one in cells.
    """
    if "anchor_grid" in head:
        levels = list(head["anchor_grid"].reshape(len(strides), -1, 2))
    else:
        levels = [stride * cells for stride, cells in zip(strides, head["anchors"], strict=True)]
    return tuple(tuple(map(tuple, level.tolist())) for level in levels)


def _class_names(model: ModuleStub, count: int) -> tuple[str, ...]:
    names = model.get("names") or range(count)
    names = tuple(str(names[index]) for index in range(len(names)))
    if len(names) != count:
        raise ValueError(f"{len(names)} names for {count} classes")
    return names


def _activation(modules: list[tuple[str, ModuleStub]], path: Path) -> ActivationName | None:
    """Return the one activation that the modules use, or None if the file names none."""
    used = {
        (m.kind, m.get("negative_slope") or 0.1) for name, m in modules if name.endswith("act.")
    }
    if len(used) > 1 or any(kind not in _ACTIVATIONS or slope != 0.1 for kind, slope in used):
        raise _unknown(path, "its activation is neither SiLU nor LeakyReLU(0.1) throughout")
    return _ACTIVATIONS[used.pop()[0]] if used else None
