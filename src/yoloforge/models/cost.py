"""A model's size and arithmetic, counted without allocating it."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from yoloforge.models.network import Network, build_meta_model
from yoloforge.models.spec import ModelSpec


@dataclass(frozen=True)
class Cost:
    parameters: int
    deploy_parameters: int
    gflops: float
    """Twice the multiply-adds of the deployed model's weighted layers, for one image."""


def cost_by_part(spec: ModelSpec) -> dict[str, Cost]:
    """The cost of each block, by its name in the network, and then of the "total"."""
    network = build_meta_model(spec)
    fused = network.fused()
    flops: dict[nn.Module, int] = {}

    def count(conv: nn.Module, _: object, output: Tensor) -> None:
        flops[conv] = 2 * output.numel() * conv.get_parameter("weight")[0].numel()

    for module in fused.modules():
        if isinstance(module, nn.Conv2d | nn.Linear):
            module.register_forward_hook(count)
    fused(torch.empty(1, 3, spec.resolution, spec.resolution, device="meta"))

    def measure(name: str) -> Cost:
        deployed = dict(fused.named_modules()).get(name, nn.Identity())
        return Cost(
            parameters=sum(p.numel() for p in network.get_submodule(name).parameters()),
            deploy_parameters=sum(p.numel() for p in deployed.parameters()),
            gflops=sum(flops.get(module, 0) for module in deployed.modules()) / 1e9,
        )

    return {name: measure(name) for name in parts_of(network)} | {"total": measure("")}


def parts_of(network: Network) -> list[str]:
    """The names of its blocks, such as `backbone.stages.2`, in order."""

    def within(module: nn.Module, prefix: str) -> Iterator[str]:
        for name, part in module.named_children():
            is_whole_timm_model = f"{prefix}{name}" == "backbone.model"
            if not prefix or is_whole_timm_model or isinstance(part, nn.ModuleList):
                yield from within(part, f"{prefix}{name}.")
            elif list(part.parameters()):
                yield prefix + name

    return list(within(network, ""))


def cost_of(spec: ModelSpec) -> Cost:
    return cost_by_part(spec)["total"]
