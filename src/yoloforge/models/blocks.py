"""The blocks of YOLOv7 (Wang, Bochkovskiy and Liao, 2022). Maps are [batch, channel, y, x]."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from yoloforge.models.families import ElanPlan

Activation = Callable[[], nn.Module]


class Foldable(nn.Module, ABC):
    """A block with a cheaper form for deployment."""

    @abstractmethod
    def folded(self) -> nn.Module:
        """A module that gives what this one gives in eval mode."""


def conv_with(like: nn.Conv2d, weight: Tensor, bias: Tensor) -> nn.Conv2d:
    """A convolution of the same geometry as `like`, holding these values."""
    size, stride = like.kernel_size[0], like.stride[0]
    conv = nn.Conv2d(like.in_channels, like.out_channels, size, stride, size // 2, device="meta")
    conv.weight, conv.bias = nn.Parameter(weight), nn.Parameter(bias)
    return conv


class Conv(Foldable):
    """Convolution, batch norm, activation."""

    def __init__(self, inputs: int, out: int, size: int, act: Activation, stride: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, out, size, stride, padding=size // 2, bias=False)
        self.norm = nn.BatchNorm2d(out, eps=1e-3)
        self.act = act()

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.norm(self.conv(x)))

    def kernel_and_bias(self) -> tuple[Tensor, Tensor]:
        """The convolution that equals this one followed by its batch norm."""
        mean, variance = self.norm.get_buffer("running_mean"), self.norm.get_buffer("running_var")
        gain = self.norm.weight / (variance + self.norm.eps).sqrt()
        return self.conv.weight * gain[:, None, None, None], self.norm.bias - gain * mean

    def folded(self) -> nn.Module:
        return nn.Sequential(conv_with(self.conv, *self.kernel_and_bias()), self.act)


class RepConv(Foldable):
    """A 3x3 and a 1x1 branch that fold into one 3x3.

    It has no identity branch: YOLOv7 uses it only where the width doubles.
    """

    def __init__(self, inputs: int, out: int, act: Activation) -> None:
        super().__init__()
        self.dense = Conv(inputs, out, 3, nn.Identity)
        self.point = Conv(inputs, out, 1, nn.Identity)
        self.act = act()

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.dense(x) + self.point(x))

    def folded(self) -> nn.Module:
        dense, dense_bias = self.dense.kernel_and_bias()
        point, point_bias = self.point.kernel_and_bias()
        kernel = dense + F.pad(point, (1, 1, 1, 1))
        return nn.Sequential(conv_with(self.dense.conv, kernel, dense_bias + point_bias), self.act)


class Elan(nn.Module):
    """A chain of 3x3 convolutions whose taps are joined with the chain's input and a bypass."""

    def __init__(self, inputs: int, plan: ElanPlan, act: Activation) -> None:
        super().__init__()
        self.tap_every = plan.tap_every
        self.bypass = Conv(inputs, plan.entry, 1, act)
        self.entry = Conv(inputs, plan.entry, 1, act)
        self.chain = nn.ModuleList(
            Conv(plan.chain if link else plan.entry, plan.chain, 3, act)
            for link in range(plan.length)
        )
        joined = 2 * plan.entry + plan.chain * plan.length // plan.tap_every
        self.merge = Conv(joined, plan.out, 1, act)

    def forward(self, x: Tensor) -> Tensor:
        links = [self.entry(x)]
        for conv in self.chain:
            links.append(conv(links[-1]))
        deepest_first = links[:: -self.tap_every]
        return self.merge(torch.cat([*deepest_first, self.bypass(x)], 1))


class PoolAndConv(nn.Module):
    """Halves the map in two ways, by strided convolution and by max-pool, and joins them."""

    def __init__(self, inputs: int, out: int, act: Activation) -> None:
        super().__init__()
        half = out // 2
        self.pooled = nn.Sequential(nn.MaxPool2d(2), Conv(inputs, half, 1, act))
        self.strided = nn.Sequential(Conv(inputs, half, 1, act), Conv(half, half, 3, act, stride=2))

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.strided(x), self.pooled(x)], 1)


def _pyramid(x: Tensor) -> list[Tensor]:
    """`x` and its max-pools of size 5, 9 and 13, each made from the one before."""
    maps = [x]
    for _ in range(3):
        maps.append(F.max_pool2d(maps[-1], 5, stride=1, padding=2))
    return maps


class TinySpp(nn.Module):
    """Spatial pyramid pooling beside a bypass, from 1x1 convolutions only."""

    def __init__(self, inputs: int, out: int, act: Activation) -> None:
        super().__init__()
        self.bypass = Conv(inputs, out, 1, act)
        self.before = Conv(inputs, out, 1, act)
        self.after = Conv(4 * out, out, 1, act)
        self.merge = Conv(2 * out, out, 1, act)

    def forward(self, x: Tensor) -> Tensor:
        pooled = self.after(torch.cat(_pyramid(self.before(x))[::-1], 1))
        return self.merge(torch.cat([pooled, self.bypass(x)], 1))


class CspSpp(nn.Module):
    """Spatial pyramid pooling beside a bypass, with 3x3 convolutions around it (SPPCSPC)."""

    def __init__(self, inputs: int, out: int, act: Activation) -> None:
        super().__init__()
        self.entry = Conv(inputs, out, 1, act)
        self.bypass = Conv(inputs, out, 1, act)
        self.before = nn.Sequential(Conv(out, out, 3, act), Conv(out, out, 1, act))
        self.after = nn.Sequential(Conv(4 * out, out, 1, act), Conv(out, out, 3, act))
        self.merge = Conv(2 * out, out, 1, act)

    def forward(self, x: Tensor) -> Tensor:
        pooled = self.after(torch.cat(_pyramid(self.before(self.entry(x))), 1))
        return self.merge(torch.cat([pooled, self.bypass(x)], 1))
