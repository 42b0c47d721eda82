"""The transfer of all that fits from one network's weights into another."""

import re
from dataclasses import dataclass

import torch
from torch import Tensor

from yoloforge.config.catalogue import head_of
from yoloforge.data.records import loosely
from yoloforge.errors import few
from yoloforge.models.network import Network
from yoloforge.models.spec import ModelSpec
from yoloforge.models.weights import Weights

_BY_CLASS = re.compile(r"\.head\.outputs\..*(weight|bias|scale)$")
"""The names of tensors with a row for each output. Every anchor's rows end with the classes'."""


@dataclass(frozen=True)
class Transfer:
    """What a transfer loaded."""

    whole: frozenset[str]
    """The names of the tensors that have nothing new in them."""
    summary: str
    """A message for the user."""


def matching_classes(source: ModelSpec, target: ModelSpec) -> dict[int, int]:
    """Map the index of each target class that the source knows by name to its index there."""
    if head_of(source) != head_of(target):
        return {}
    by_loose_name = {loosely(name): index for index, name in enumerate(source.classes)}
    by_name = {name: index for index, name in enumerate(source.classes)}
    return {
        index: by_name.get(name, by_loose_name[loosely(name)])
        for index, name in enumerate(target.classes)
        if loosely(name) in by_loose_name
    }


@torch.no_grad()
def transfer(weights: Weights, network: Network) -> Transfer:
    """Copy into the network each tensor that fits, and the output rows of matching classes."""
    source = weights.spec
    target = network.spec
    has_same_head = head_of(source) == head_of(target)
    classes = matching_classes(source, target)
    whole: set[str] = set()
    partly: set[str] = set()
    for name, tensor in network.state_dict().items():
        pretrained = weights.tensors.get(name)
        if pretrained is None or (".head." in name and not has_same_head):
            continue
        if source.classes != target.classes and _BY_CLASS.search(name):
            _copy_rows(pretrained, tensor, source, target, classes)
            (whole if len(classes) == len(target.classes) else partly).add(name)
        elif pretrained.shape == tensor.shape:
            tensor.copy_(pretrained)
            whole.add(name)
    return Transfer(frozenset(whole), _summary(network, whole | partly, classes))


def _copy_rows(
    pretrained: Tensor,
    tensor: Tensor,
    source: ModelSpec,
    target: ModelSpec,
    classes: dict[int, int],
) -> None:
    """Copy each anchor's rows for the box, for objectness and for the matching classes.

    A new class's weights are zero, since trained features are too large for random ones.
    """
    anchor_count = len(source.anchors[0]) if source.anchors else 1
    source_rows = pretrained.unflatten(0, (anchor_count, -1))
    target_rows = tensor.unflatten(0, (anchor_count, -1))
    first_class = target_rows.shape[1] - len(target.classes)
    target_rows[:, :first_class] = source_rows[:, :first_class]
    if tensor.dim() > 1:
        target_rows[:, first_class:] = 0
    for new, old in classes.items():
        target_rows[:, first_class + new] = source_rows[:, first_class + old]


def _summary(network: Network, loaded: set[str], classes: dict[int, int]) -> str:
    names = dict(network.named_parameters()).keys()
    new = {"neck" if n.startswith("neck") else ".".join(n.split(".")[:2]) for n in names - loaded}
    text = f"Loaded {len(names & loaded)} of {len(names)} parameter tensors."
    if new:
        text += f" These start afresh: {few(sorted(new))}."
    if any(_BY_CLASS.search(name) for name in loaded):
        kept = [name for index, name in enumerate(network.spec.classes) if index in classes]
        added = [name for index, name in enumerate(network.spec.classes) if index not in classes]
        for title, group in (("kept", kept), ("new", added)):
            if group:
                text += f" Classes {title} ({len(group)}): {few(group)}."
    return text
