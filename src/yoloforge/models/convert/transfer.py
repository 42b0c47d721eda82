"""Carries all that fits from one network's weights into another, matching classes by name."""

import re
from dataclasses import dataclass

import torch
from torch import Tensor

from yoloforge.errors import few
from yoloforge.models.network import Network
from yoloforge.models.spec import ModelSpec
from yoloforge.models.weights import Weights

_BY_CLASS = re.compile(r"\.head\.outputs\..*(weight|bias|scale)$")
"""Tensors with a row for each output. Every anchor's rows end with the classes'."""


@dataclass(frozen=True)
class Transfer:
    whole: frozenset[str]
    """The tensors that have nothing new in them."""
    summary: str


def matching_classes(source: ModelSpec, target: ModelSpec) -> dict[int, int]:
    """For the target's classes that the source knows, their index in each."""
    if source.head != target.head:
        return {}

    def plain(name: str) -> str:
        return re.sub(r"[\s_-]+", "", name.casefold())

    loosely = {plain(name): index for index, name in enumerate(source.classes)}
    exactly = {name: index for index, name in enumerate(source.classes)}
    return {
        index: exactly.get(name, loosely[plain(name)])
        for index, name in enumerate(target.classes)
        if plain(name) in loosely
    }


@torch.no_grad()
def transfer(weights: Weights, network: Network) -> Transfer:
    source, target = weights.spec, network.spec
    classes, whole, partly = matching_classes(source, target), set[str](), set[str]()
    for name, tensor in network.state_dict().items():
        theirs = weights.tensors.get(name)
        if theirs is None or (".head." in name and source.head != target.head):
            continue
        if source.classes != target.classes and _BY_CLASS.search(name):
            _copy_rows(theirs, tensor, source, target, classes)
            (whole if len(classes) == len(target.classes) else partly).add(name)
        elif theirs.shape == tensor.shape:
            tensor.copy_(theirs)
            whole.add(name)
    return Transfer(frozenset(whole), _summary(network, whole | partly, classes))


def _copy_rows(
    theirs: Tensor, ours: Tensor, source: ModelSpec, target: ModelSpec, classes: dict[int, int]
) -> None:
    theirs = theirs.unflatten(0, (len(source.anchors[0]) if source.anchors else 1, -1))
    ours = ours.unflatten(0, (len(theirs), -1))
    shared = ours.shape[1] - len(target.classes)  # box and objectness
    ours[:, :shared] = theirs[:, :shared]
    for new, old in classes.items():
        ours[:, shared + new] = theirs[:, shared + old]


def _summary(network: Network, loaded: set[str], classes: dict[int, int]) -> str:
    names = dict(network.named_parameters()).keys()
    new = {"neck" if n.startswith("neck") else ".".join(n.split(".")[:2]) for n in names - loaded}
    text = f"Loaded {len(names & loaded)} of {len(names)} parameter tensors."
    if new:
        text += f" These start afresh: {few(sorted(new))}."
    if any(_BY_CLASS.search(name) for name in loaded):
        every = dict(enumerate(network.spec.classes))
        for title, group in (("kept", classes.keys()), ("new", every.keys() - classes.keys())):
            if group:
                text += (
                    f" Classes {title} ({len(group)}): {few([every[i] for i in sorted(group)])}."
                )
    return text
