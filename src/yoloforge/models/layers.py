"""The blocks that the networks are built from. Maps are [batch, channel, y, x].

Each block declares its layers in the order of the official files, which the importers rely on.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from yoloforge.models.spec import ActivationName


def scale_width(channels: int, factor: float) -> int:
    """Scale a number of channels, rounding up to a multiple of 8."""
    return math.ceil(round(channels * factor, 6) / 8) * 8


def scale_count(count: int, factor: float) -> int:
    """Scale a number of repeats, rounding halves up."""
    return math.floor(count * factor + 0.5)


class Fusable(nn.Module, ABC):
    """A block with a cheaper form for deployment."""

    @abstractmethod
    def fuse(self) -> nn.Module:
        """Return a module that computes what this one does in eval mode."""


@torch.no_grad()
def fuse_children(module: nn.Module) -> None:
    """Replace each `Fusable` within the module by its fused form."""
    for name, child in module.named_children():
        if isinstance(child, Fusable):
            setattr(module, name, child.fuse())
        else:
            fuse_children(child)


def conv_with(like: nn.Conv2d, weight: Tensor, bias: Tensor) -> nn.Conv2d:
    """Return a convolution of the same geometry as `like`, which holds these values."""
    size = like.kernel_size[0]
    conv = nn.Conv2d(
        like.in_channels,
        like.out_channels,
        size,
        like.stride[0],
        padding=size // 2,
        groups=like.groups,
        device="meta",
    )
    conv.weight = nn.Parameter(weight)
    conv.bias = nn.Parameter(bias)
    return conv


def gain_and_bias(norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    """Return the factor and the offset that batch norm applies to each channel in eval mode."""
    gain = norm.weight / (norm.get_buffer("running_var") + norm.eps).sqrt()
    return gain, norm.bias - gain * norm.get_buffer("running_mean")


class Conv(Fusable):
    """A convolution, batch norm and an activation. With `groups == inputs` it is depthwise."""

    def __init__(
        self,
        inputs: int,
        out: int,
        size: int,
        stride: int,
        eps: float,
        act: nn.Module,
        groups: int = 1,
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(
            inputs, out, size, stride, padding=size // 2, groups=groups, bias=False
        )
        self.norm = nn.BatchNorm2d(out, eps)
        self.act = act

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.norm(self.conv(x)))

    def kernel_and_bias(self) -> tuple[Tensor, Tensor]:
        """Return the weights of the one convolution that equals this one and its batch norm."""
        gain, bias = gain_and_bias(self.norm)
        return self.conv.weight * gain[:, None, None, None], bias

    def fuse(self) -> nn.Module:
        return nn.Sequential(conv_with(self.conv, *self.kernel_and_bias()), self.act)


class RepConv(Fusable):
    """A 3x3, a 1x1 and perhaps an identity branch, which fuse into one 3x3 (Ding et al., 2021)."""

    def __init__(self, inputs: int, out: int, eps: float, act: nn.Module, identity: bool) -> None:
        super().__init__()
        self.dense = Conv(inputs, out, 3, 1, eps, nn.Identity())
        self.point = Conv(inputs, out, 1, 1, eps, nn.Identity())
        self.identity = nn.BatchNorm2d(out, eps) if identity else None
        self.act = act

    def forward(self, x: Tensor) -> Tensor:
        branches = self.dense(x) + self.point(x)
        return self.act(branches if self.identity is None else branches + self.identity(x))

    def fuse(self) -> nn.Module:
        dense, dense_bias = self.dense.kernel_and_bias()
        point, point_bias = self.point.kernel_and_bias()
        if self.identity is not None:
            gain, bias = gain_and_bias(self.identity)
            point = point + gain.diag()[..., None, None]
            point_bias = point_bias + bias
        kernel = dense + F.pad(point, (1, 1, 1, 1))
        return nn.Sequential(conv_with(self.dense.conv, kernel, dense_bias + point_bias), self.act)


@dataclass(frozen=True)
class ConvFactory:
    """The maker of one network's convolution blocks, with its activation and batch norm."""

    activation: ActivationName
    norm_eps: float
    rep_conv: bool

    def conv(
        self,
        inputs: int,
        out: int,
        size: int,
        stride: int = 1,
        *,
        groups: int = 1,
        bypassed: bool = False,
    ) -> nn.Module:
        """Build a `Conv`, or a `RepConv` where the factory asks for one and the geometry allows.

        `bypassed` says that a concatenation already carries the layer's input past it. YOLOv7's
        planned re-parameterisation gives such a layer no identity branch.
        """
        act = nn.SiLU() if self.activation == "silu" else nn.LeakyReLU(0.1, inplace=True)
        if self.rep_conv and (size, stride, groups) == (3, 1, 1):
            return RepConv(inputs, out, self.norm_eps, act, inputs == out and not bypassed)
        return Conv(inputs, out, size, stride, self.norm_eps, act, groups)


@dataclass(frozen=True)
class ElanDef:
    """The sizes of one ELAN block."""

    entry: int
    """The width of the two 1x1 convolutions that open the block."""
    chain: int
    """The width of the chain of 3x3 convolutions."""
    length: int
    """The number of convolutions in the chain."""
    tap_every: int
    """How many convolutions apart the outputs are that get concatenated."""
    out: int

    @property
    def joined(self) -> int:
        """The width of the concatenation."""
        return 2 * self.entry + self.chain * self.length // self.tap_every

    def scaled(self, depth: float, inner: float, outer: float) -> "ElanDef":
        """Scale the number of taps by `depth`, the inner widths, and the output's width."""
        return ElanDef(
            entry=scale_width(self.entry, inner),
            chain=scale_width(self.chain, inner),
            length=max(1, scale_count(self.length // self.tap_every, depth)) * self.tap_every,
            tap_every=self.tap_every,
            out=scale_width(self.out, outer),
        )


class Elan(nn.Module):
    """A chain of 3x3 convolutions whose taps are joined with the chain's input and a bypass."""

    def __init__(self, inputs: int, sizes: ElanDef, convs: ConvFactory) -> None:
        super().__init__()
        self.tap_every = sizes.tap_every
        self.bypass = convs.conv(inputs, sizes.entry, 1)
        self.entry = convs.conv(inputs, sizes.entry, 1)
        self.chain = nn.ModuleList(
            convs.conv(sizes.chain if link else sizes.entry, sizes.chain, 3, bypassed=True)
            for link in range(sizes.length)
        )
        self.merge = convs.conv(sizes.joined, sizes.out, 1)

    def forward(self, x: Tensor) -> Tensor:
        links = [self.entry(x)]
        for conv in self.chain:
            links.append(conv(links[-1]))
        deepest_first = links[:: -self.tap_every]
        return self.merge(torch.cat([*deepest_first, self.bypass(x)], 1))


class ExtendedElan(nn.Module):
    """E-ELAN with two groups, written out as the sum of two ELANs."""

    def __init__(self, inputs: int, sizes: ElanDef, convs: ConvFactory) -> None:
        super().__init__()
        self.first = Elan(inputs, sizes, convs)
        self.second = Elan(inputs, sizes, convs)

    def forward(self, x: Tensor) -> Tensor:
        return self.first(x) + self.second(x)


class MPConv(nn.Module):
    """A downsampling block that concatenates a strided convolution and a max-pool."""

    def __init__(self, inputs: int, out: int, convs: ConvFactory) -> None:
        super().__init__()
        half = out // 2
        self.pooled = nn.Sequential(nn.MaxPool2d(2), convs.conv(inputs, half, 1))
        self.strided = nn.Sequential(convs.conv(inputs, half, 1), convs.conv(half, half, 3, 2))

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.strided(x), self.pooled(x)], 1)


class DownC(nn.Module):
    """A downsampling block like `MPConv`, whose strided side starts as wide as its input."""

    def __init__(self, inputs: int, out: int, convs: ConvFactory) -> None:
        super().__init__()
        self.strided = nn.Sequential(
            convs.conv(inputs, inputs, 1), convs.conv(inputs, out // 2, 3, 2)
        )
        self.pooled = nn.Sequential(nn.MaxPool2d(2), convs.conv(inputs, out // 2, 1))

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.strided(x), self.pooled(x)], 1)


class SpaceToDepth(nn.Module):
    """A layer that moves each 2x2 patch into the channels, by column, unlike `pixel_unshuffle`."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x[..., row::2, column::2] for column in (0, 1) for row in (0, 1)], 1)


def max_pyramid(x: Tensor) -> list[Tensor]:
    """Return `x` and its max-pools of size 5, 9 and 13, each made from the one before."""
    maps = [x]
    for _ in range(3):
        maps.append(F.max_pool2d(maps[-1], 5, stride=1, padding=2))
    return maps


class TinySpp(nn.Module):
    """Spatial pyramid pooling beside a bypass, from 1x1 convolutions only."""

    def __init__(self, inputs: int, out: int, convs: ConvFactory) -> None:
        super().__init__()
        self.bypass = convs.conv(inputs, out, 1)
        self.before = convs.conv(inputs, out, 1)
        self.after = convs.conv(4 * out, out, 1)
        self.merge = convs.conv(2 * out, out, 1)

    def forward(self, x: Tensor) -> Tensor:
        pooled = self.after(torch.cat(max_pyramid(self.before(x))[::-1], 1))
        return self.merge(torch.cat([pooled, self.bypass(x)], 1))


class SPPCSPC(nn.Module):
    """Spatial pyramid pooling beside a bypass, with 3x3 convolutions around it."""

    def __init__(self, inputs: int, out: int, convs: ConvFactory) -> None:
        super().__init__()
        self.entry = convs.conv(inputs, out, 1)
        self.bypass = convs.conv(inputs, out, 1)
        self.before = nn.Sequential(convs.conv(out, out, 3), convs.conv(out, out, 1))
        self.after = nn.Sequential(convs.conv(4 * out, out, 1), convs.conv(out, out, 3))
        self.merge = convs.conv(2 * out, out, 1)

    def forward(self, x: Tensor) -> Tensor:
        pooled = self.after(torch.cat(max_pyramid(self.before(self.entry(x))), 1))
        return self.merge(torch.cat([pooled, self.bypass(x)], 1))
