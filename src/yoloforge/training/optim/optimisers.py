"""The optimisers, which work on one flat vector of weights.

With all weights in one vector, an update, an EMA or the undoing of a step is a few operations,
however many layers there are.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from itertools import groupby

import torch
from torch import Tensor, nn

from yoloforge.config.schema import OptimiserName, TrainParams
from yoloforge.models.layers import Conv

_ADAM_BETA, _ADAM_EPS = 0.99, 1e-12
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_ROUNDS = (2, 3)
"""Five steps in all. TF32's rounding would blow up in a longer round."""
_ALIGNMENT = 4
"""In floats. cuDNN reads 16 bytes at a time, and crashes on a tensor that starts between two."""


def _padded_size(tensor: Tensor) -> int:
    return _ALIGNMENT * math.ceil(tensor.numel() / _ALIGNMENT)


def _views(vector: Tensor, tensors: Sequence[Tensor]) -> Iterator[Tensor]:
    """Cuts a vector into aligned views with the shapes and memory layouts of `tensors`."""
    pieces = vector.split([_padded_size(tensor) for tensor in tensors])
    for tensor, piece in zip(tensors, pieces, strict=True):
        yield piece.as_strided(tensor.shape, tensor.stride())


def _move_into_vector(tensors: Sequence[Tensor]) -> Tensor:
    vector = tensors[0].new_zeros(sum(map(_padded_size, tensors)))
    for tensor, view in zip(tensors, _views(vector, tensors), strict=True):
        tensor.data = view.copy_(tensor.data)
    return vector


def _matrix_shape(kernel: Tensor) -> tuple[int, int]:
    return len(kernel), kernel[0].numel()


class FlatModel:
    """Moves a model's numbers into two vectors, of which its own tensors become views.

    Frozen parameters stay out.
    """

    def __init__(self, model: nn.Module) -> None:
        names: dict[Tensor, str] = {
            p: name for name, p in model.named_parameters() if p.requires_grad
        }
        kernels = [block.conv.weight for block in model.modules() if isinstance(block, Conv)]
        kernels = [kernel for kernel in kernels if kernel in names]
        kernels.sort(key=lambda kernel: (min(_matrix_shape(kernel)), _matrix_shape(kernel)))
        backbone = model.get_submodule("backbone").modules()  # which may be timm's
        layers = (layer for layer in backbone if isinstance(layer, nn.Conv2d | nn.Linear))
        decayed = dict.fromkeys(kernels + [x.weight for x in layers if x.weight in names])
        self.parameters = list(decayed | names)
        self.names = [names[parameter] for parameter in self.parameters]
        self.kernel_shapes = Counter(map(_matrix_shape, kernels))
        """How many `Conv` kernels have each shape. They open `weights`, in order of shorter side,
        and need no padding, as their widths are multiples of four."""
        self.decayed = slice(sum(map(_padded_size, decayed)))
        """The part of `weights` that holds all kernels but the output layers'."""
        self.weights = _move_into_vector(self.parameters)
        self.statistics = _move_into_vector([b for b in model.buffers() if b.is_floating_point()])


class Optimiser(ABC):
    """Weight decay applies to kernels only. `factors` scale the rate of the named tensors."""

    def __init__(self, model: FlatModel, params: TrainParams, factors: Mapping[str, float]) -> None:
        self._model, self._params = model, params
        self._sizes = [n * rows * columns for (rows, columns), n in model.kernel_shapes.items()]
        self._kernels, self._others = slice(sum(self._sizes)), slice(sum(self._sizes), None)
        self.gradient = torch.zeros_like(model.weights)
        views = _views(self.gradient, model.parameters)
        for parameter, view in zip(model.parameters, views, strict=True):
            parameter.grad = view
        self._factors = torch.ones_like(model.weights)
        for name, view in zip(model.names, _views(self._factors, model.parameters), strict=True):
            view.fill_(factors.get(name, 1))
        self.state = {"momentum": torch.zeros_like(model.weights)}

    def step(self, lr: Tensor, apply: Tensor) -> None:
        """Where the scalar `apply` is false, nothing changes, whatever the gradient holds."""
        on = apply.float()
        direction = self._direction(self.gradient.nan_to_num_().mul_(on), on)
        self._model.weights.addcmul_(direction.mul_(lr * on), self._factors, value=-1)

    @abstractmethod
    def _direction(self, gradient: Tensor, on: Tensor) -> Tensor:
        """Updates the state if `on` is 1. It may overwrite the gradient."""

    def _with_decay(self, vector: Tensor) -> Tensor:
        decayed = self._model.decayed
        vector[decayed].add_(self._model.weights[decayed], alpha=self._params.weight_decay)
        return vector

    def _nesterov(self, gradient: Tensor, on: Tensor) -> Tensor:
        """Takes the gradient into the running mean, and gives the mean one step further on."""
        mean = self.state["momentum"].lerp_(gradient, on * (1 - self._params.momentum))
        return gradient.lerp_(mean, self._params.momentum)


class Sgd(Optimiser):
    """With Nesterov momentum, as the papers train."""

    def _direction(self, gradient: Tensor, on: Tensor) -> Tensor:
        return self._nesterov(self._with_decay(gradient), on) / (1 - self._params.momentum)


class Muon(Optimiser):
    """Orthogonalised momentum for `Conv` kernels (Jordan et al., 2024), and AdamW for the rest."""

    def __init__(self, model: FlatModel, params: TrainParams, factors: Mapping[str, float]) -> None:
        super().__init__(model, params, factors)
        self.state["variance"] = torch.zeros_like(model.weights[self._others])
        self.state["updates"] = model.weights.new_zeros(())

    def _direction(self, gradient: Tensor, on: Tensor) -> Tensor:
        updates = self.state["updates"].add_(on).clamp(min=1)
        squares = gradient[self._others].square()
        variance = self.state["variance"].lerp_(squares, on * (1 - _ADAM_BETA))
        pieces = self._nesterov(gradient, on)[self._kernels].split(self._sizes)
        mean = self.state["momentum"][self._others] / (1 - self._params.momentum**updates)
        adam = mean / ((variance / (1 - _ADAM_BETA**updates)).sqrt() + _ADAM_EPS)

        shapes = zip(pieces, self._model.kernel_shapes, strict=True)
        stacks = (piece.view(-1, *shape) for piece, shape in shapes)
        muon = [
            # The factor gives the update the size of Adam's, so that one rate serves both.
            stack.flatten().mul_(0.2 * math.sqrt(max(stack.shape[1:])))
            for _, alike in groupby(stacks, lambda stack: min(stack.shape[1:]))
            for stack in orthogonalise(list(alike))
        ]
        return self._with_decay(torch.cat([*muon, adam]))


OPTIMISERS: dict[OptimiserName, type[Optimiser]] = {"muon": Muon, "sgd": Sgd}


def orthogonalise(stacks: Sequence[Tensor]) -> list[Tensor]:
    """Brings singular values near 1. The stacks, [n, rows, columns], share their shorter side.

    A Newton-Schulz step multiplies X by a polynomial in X X^T. So several can be taken on that
    small square alone, and for all the stacks at once. Rounding gives the square negative
    eigenvalues, which each step multiplies by twelve, so each round makes it anew from X.
    """
    is_tall = [x.shape[1] > x.shape[2] for x in stacks]
    wide = [x.mT if tall else x for x, tall in zip(stacks, is_tall, strict=True)]
    for number, steps in enumerate(_NEWTON_SCHULZ_ROUNDS):
        gram = torch.cat([x @ x.mT for x in wide])
        if number == 0:
            squared_norm = gram.diagonal(dim1=1, dim2=2).sum(1)[:, None, None] + 1e-24
            product = _newton_schulz(gram / squared_norm, steps) * squared_norm.rsqrt()
        else:
            product = _newton_schulz(gram, steps)
        products = product.split([len(x) for x in wide])
        wide = [p.mT @ x for x, p in zip(wide, products, strict=True)]
    return [x.mT if tall else x for x, tall in zip(wide, is_tall, strict=True)]


def _newton_schulz(gram: Tensor, steps: int) -> Tensor:
    """The matrix by which so many steps multiply X, given X X^T."""
    a, b, c = _NEWTON_SCHULZ
    factors: list[Tensor] = []
    for _ in range(steps):
        gram = factors[-1] @ gram @ factors[-1] if factors else gram
        factors.append(gram.baddbmm(gram, gram, beta=b, alpha=c))
        factors[-1].diagonal(dim1=1, dim2=2).add_(a)
    return reduce(torch.bmm, factors)
