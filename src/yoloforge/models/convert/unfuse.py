"""Batch norm put back into a fused model, so that it trains again, with its outputs unchanged."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn

from yoloforge.models.layers import Conv, gain_and_bias
from yoloforge.models.network import Network, build_meta_model
from yoloforge.models.weights import Weights

_LEAST_FILTER_NORM = 1.5
_LEAST_FILTER_RMS = 0.13


def as_conv_block(kernel: Tensor, bias: Tensor, eps: float) -> dict[str, Tensor]:
    """Return the state of a `Conv` whose batch norm has seen no data, and only adds the bias."""
    return {
        "conv.weight": kernel,
        "norm.weight": torch.full_like(bias, 1 + eps).sqrt(),
        "norm.bias": bias,
        "norm.running_mean": torch.zeros_like(bias),
        "norm.running_var": torch.ones_like(bias),
        "norm.num_batches_tracked": torch.tensor(0),
    }


def unfuse(weights: Weights) -> Weights:
    """Return the weights with a blank batch norm in each fused `Conv`.

    RepConv's branches and the implicit vectors cannot be told apart again, so they stay fused.
    """
    if not weights.spec.fused:
        return weights
    spec = replace(weights.spec, fused=False, rep_conv="nowhere", implicit=False)
    tensors = dict(weights.tensors)
    for name, block in build_meta_model(spec).named_modules():
        if isinstance(block, Conv):
            kernel, bias = (tensors.pop(f"{name}.0.{field}") for field in ("weight", "bias"))
            state = as_conv_block(kernel, bias, block.norm.eps)
            tensors |= {f"{name}.{key}": value for key, value in state.items()}
    return Weights(spec, tensors)


def _is_blank(norm: nn.BatchNorm2d) -> bool:
    return bool(norm.get_buffer("running_var").eq(1).all())


def has_blank_norms(weights: Weights) -> bool:
    """Return whether some batch norm has the statistics of no data."""
    return any(k.endswith("running_var") and v.eq(1).all() for k, v in weights.tensors.items())


@torch.no_grad()
def measure_blank_norms(network: Network, images: Tensor) -> None:
    """Give each blank batch norm the statistics of `images`, without changing its output.

    Training normalises by each batch's statistics. With those of no data in their place, its
    first step would rescale every channel, and the model would be lost.
    """
    for block in network.modules():
        if isinstance(block, Conv) and _is_blank(block.norm):
            _even_out_filters(block)

    def measure(norm: nn.BatchNorm2d, inputs: tuple[Tensor]) -> None:
        gain, bias = gain_and_bias(norm)
        variance, mean = torch.var_mean(inputs[0], (0, 2, 3), correction=0)
        norm.get_buffer("running_var").copy_(variance)
        norm.get_buffer("running_mean").copy_(mean)
        norm.weight.copy_(gain * (variance + norm.eps).sqrt())
        norm.bias.copy_(bias + gain * mean)

    blank = [m for m in network.modules() if isinstance(m, nn.BatchNorm2d) and _is_blank(m)]
    hooks = [norm.register_forward_pre_hook(measure) for norm in blank]
    network.eval()(images)
    for hook in hooks:
        hook.remove()


def _even_out_filters(block: Conv) -> None:
    """Give a block's filters one length, and make up for that in its blank batch norm.

    Fusing leaves their lengths hundreds of times apart, and the optimiser's steps have one size.
    """
    kernel = block.conv.weight
    wanted = max(_LEAST_FILTER_NORM, _LEAST_FILTER_RMS * math.sqrt(kernel[0].numel()))
    shrinkage = kernel.flatten(1).norm(dim=1).clamp(min=1e-6) / wanted
    kernel.div_(shrinkage[:, None, None, None])
    block.norm.weight.mul_(shrinkage)
