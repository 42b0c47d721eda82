"""Synchronised batch norm, whose statistics are over the images of all workers.

PyTorch's SyncBatchNorm runs only on GPUs, and would replace timm's layers, which also activate.
This module instead intercepts `F.batch_norm`, which all of them call.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from yoloforge.models.heads import Logits


def with_sync_batchnorm(network: Callable[[Tensor], Logits]) -> Callable[[Tensor], Logits]:
    """Return a forward function in which every training batch norm is synchronised."""

    def forward(images: Tensor) -> Logits:
        with _SyncBatchNorm():
            return network(images)

    return forward


class _SyncBatchNorm(TorchFunctionMode):
    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_training = func is F.batch_norm and kwargs["training"]
        return (_batch_norm if is_training else func)(*args, **(kwargs or {}))


class _AllReduceMean(torch.autograd.Function):
    """A differentiable all-reduce to the mean."""

    @staticmethod
    def forward(_: Any, values: Tensor) -> Tensor:
        mean = values / distributed.get_world_size()
        distributed.all_reduce(mean)
        return mean

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> Tensor:
        return _AllReduceMean.apply(gradient.contiguous())


def _batch_norm(
    x: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    *,
    weight: Tensor,
    bias: Tensor,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    """Apply `F.batch_norm` in training mode, with the statistics of all workers.

    Every worker must have as many images. Float64 keeps the variance from cancelling.
    """
    variance, mean = torch.stack(torch.var_mean(x.float(), (0, 2, 3), correction=0)).double()
    global_mean, mean_square = _AllReduceMean.apply(torch.stack([mean, variance + mean**2]))
    mean = global_mean.float()
    variance = (mean_square - global_mean**2).clamp(min=0).float()
    count = x[:, 0].numel() * distributed.get_world_size()
    running_mean.data.lerp_(mean.detach(), momentum)
    running_var.data.lerp_(variance.detach() * count / (count - 1), momentum)
    scale = weight * (variance + eps).rsqrt()
    return torch.addcmul((bias - mean * scale)[:, None, None], x, scale[:, None, None]).to(x.dtype)
