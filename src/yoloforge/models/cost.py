"""A model's parameters and FLOPs."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from yoloforge.models.network import Network, build_meta_model
from yoloforge.models.spec import ModelSpec


@dataclass(frozen=True)
class Cost:
    """The size and arithmetic of a model, or of one of its parts."""

    parameters: int
    """The number of parameters in training."""
    deploy_parameters: int
    """The number of parameters once the model is fused."""
    gflops: float
    """Twice the multiply-adds of the deployed model's weighted layers, for one image."""


def cost_of(model: ModelSpec | Network) -> Cost:
    """Return the cost of the whole model, counted as `cost_by_part` does."""
    return cost_by_part(model)["total"]


def cost_by_part(model: ModelSpec | Network) -> dict[str, Cost]:
    """Return the cost of each block, by its name in the network, and then of the "total".

    A spec is built on the meta device, so any size takes no memory. Give the network where there
    is one: the first arithmetic on that device imports PyTorch's compiler, which takes a second.
    """
    network = model if isinstance(model, Network) else build_meta_model(model)
    fused = network.fused()
    flops = _flops_by_layer(fused)
    fused_parts = dict(fused.named_modules())

    def measure(name: str) -> Cost:
        deployed = fused_parts.get(name, nn.Identity())
        return Cost(
            parameters=sum(p.numel() for p in network.get_submodule(name).parameters()),
            deploy_parameters=sum(p.numel() for p in deployed.parameters()),
            gflops=sum(flops.get(module, 0) for module in deployed.modules()) / 1e9,
        )

    return {name: measure(name) for name in parts_of(network)} | {"total": measure("")}


@torch.no_grad()
def _flops_by_layer(network: Network) -> dict[nn.Module, int]:
    """Count each weighted layer's FLOPs for one square image, by hooks that stay in the network.

    PyTorch's `FlopCounterMode` would import its compiler too.
    """
    spec = network.spec
    weight = next(network.parameters())
    # An empty batch has every shape and needs no arithmetic. Neither the meta device nor all of
    # timm's models take one.
    batch = 1 if weight.is_meta or spec.backbone else 0
    flops: dict[nn.Module, int] = {}

    def count(layer: nn.Module, _: object, output: Tensor) -> None:
        outputs = output.numel() if batch else output.shape[1:].numel()
        flops[layer] = 2 * outputs * layer.get_parameter("weight").shape[1:].numel()

    for module in network.modules():
        if isinstance(module, nn.Conv2d | nn.Linear):
            module.register_forward_hook(count)
    network(weight.new_zeros(batch, 3, spec.resolution, spec.resolution))
    return flops


def parts_of(network: Network) -> list[str]:
    """Return the names of the network's blocks, such as `backbone.stages.2`, in order."""

    def within(module: nn.Module, prefix: str) -> Iterator[str]:
        for name, part in module.named_children():
            is_whole_timm_model = f"{prefix}{name}" == "backbone.model"
            if not prefix or is_whole_timm_model or isinstance(part, nn.ModuleList):
                yield from within(part, f"{prefix}{name}.")
            elif list(part.parameters()):
                yield prefix + name

    return list(within(network, ""))
