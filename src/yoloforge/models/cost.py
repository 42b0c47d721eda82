"""A model's size and arithmetic, counted without allocating it."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from yoloforge.models.card import Card
from yoloforge.models.network import Network


@dataclass(frozen=True)
class Cost:
    parameters: int
    deploy_parameters: int
    gflops: float
    """Twice the multiply-adds of the deployed model's convolutions, for one image."""


def cost_by_part(card: Card) -> dict[str, Cost]:
    """The cost of each block, by its name in the network, and then of the "total"."""
    with torch.device("meta"):
        network = Network(card)
    fused = network.fused()
    flops: dict[nn.Module, int] = {}

    def count(conv: nn.Module, _: object, output: Tensor) -> None:
        flops[conv] = 2 * output.numel() * conv.get_parameter("weight")[0].numel()

    for module in fused.modules():
        if isinstance(module, nn.Conv2d):
            module.register_forward_hook(count)
    fused(torch.empty(1, 3, card.resolution, card.resolution, device="meta"))

    def measure(name: str) -> Cost:
        deployed = dict(fused.named_modules()).get(name, nn.Identity())
        return Cost(
            parameters=sum(p.numel() for p in network.get_submodule(name).parameters()),
            deploy_parameters=sum(p.numel() for p in deployed.parameters()),
            gflops=sum(flops.get(module, 0) for module in deployed.modules()) / 1e9,
        )

    names = []
    for section_name, section in network.named_children():
        for part_name, part in section.named_children():
            name = f"{section_name}.{part_name}"
            is_list = isinstance(part, nn.ModuleList)
            names += [f"{name}.{i}" for i, _ in part.named_children()] if is_list else [name]
    return {name: measure(name) for name in names} | {"total": measure("")}


def cost_of(card: Card) -> Cost:
    return cost_by_part(card)["total"]
