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
from yoloforge.models.parameter_groups import ParameterGroups, default_parameter_groups

_ADAM_BETA = 0.99
_ADAM_EPS = 1e-12
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_ROUNDS = (2, 3)
"""The Newton-Schulz steps in each round. TF32's rounding would blow up in a longer round."""
_ALIGNMENT = 4
"""The alignment of each tensor within a vector, in floats.

cuDNN reads 16 bytes at a time, and crashes on a tensor that starts between two such reads.
"""


def _padded_size(tensor: Tensor) -> int:
    return _ALIGNMENT * math.ceil(tensor.numel() / _ALIGNMENT)


def _views(vector: Tensor, tensors: Sequence[Tensor]) -> Iterator[Tensor]:
    """Cut a vector into aligned views with the shapes and memory layouts of `tensors`."""
    pieces = vector.split([_padded_size(tensor) for tensor in tensors])
    for tensor, piece in zip(tensors, pieces, strict=True):
        yield piece.as_strided(tensor.shape, tensor.stride())


def _move_into_vector(tensors: Sequence[Tensor]) -> Tensor:
    """Copy the tensors into one new vector, and make each a view of it."""
    vector = tensors[0].new_zeros(sum(map(_padded_size, tensors)))
    for tensor, view in zip(tensors, _views(vector, tensors), strict=True):
        tensor.data = view.copy_(tensor.data)
    return vector


def _matrix_shape(kernel: Tensor) -> tuple[int, int]:
    return len(kernel), kernel[0].numel()


class FlatModel:
    """A model's weights and statistics as two vectors, of which its own tensors become views.

    Frozen parameters stay out. `groups` are those of the model's family, or else the default ones.
    """

    def __init__(self, model: nn.Module, groups: ParameterGroups | None = None) -> None:
        groups = groups or default_parameter_groups(model)
        names: dict[Tensor, str] = {
            p: name for name, p in model.named_parameters() if p.requires_grad
        }
        kernels = [kernel for kernel in groups.orthogonalised if kernel in names]
        kernels.sort(key=lambda kernel: (min(_matrix_shape(kernel)), _matrix_shape(kernel)))
        if padded := [names[kernel] for kernel in kernels if kernel.numel() % _ALIGNMENT]:
            raise ValueError(f"{padded[0]}: Muon needs a size that is a multiple of {_ALIGNMENT}")
        decayed = dict.fromkeys(kernels + [weight for weight in groups.decayed if weight in names])
        self.parameters = list(decayed | names)
        self.names = [names[parameter] for parameter in self.parameters]
        self.kernel_shapes = Counter(map(_matrix_shape, kernels))
        """How many of the kernels that Muon orthogonalises have each shape, as matrices.

        They open `weights`, in order of their shorter side, with no padding between them.
        """
        self.decayed = slice(sum(map(_padded_size, decayed)))
        """The part of `weights` that weight decay reaches."""
        self.weights = _move_into_vector(self.parameters)
        self.statistics = _move_into_vector([b for b in model.buffers() if b.is_floating_point()])


class Optimiser(ABC):
    """An optimiser of a `FlatModel`. `factors` scale the learning rate of the named tensors."""

    def __init__(self, model: FlatModel, params: TrainParams, factors: Mapping[str, float]) -> None:
        self._model = model
        self._params = params
        self._sizes = [n * rows * columns for (rows, columns), n in model.kernel_shapes.items()]
        self._kernels = slice(sum(self._sizes))
        self._others = slice(sum(self._sizes), None)
        self.gradient = torch.zeros_like(model.weights)
        views = _views(self.gradient, model.parameters)
        for parameter, view in zip(model.parameters, views, strict=True):
            parameter.grad = view
        self._factors = torch.ones_like(model.weights)
        for name, view in zip(model.names, _views(self._factors, model.parameters), strict=True):
            view.fill_(factors.get(name, 1))
        self.state = {"momentum": torch.zeros_like(model.weights)}

    def step(self, lr: Tensor, apply: Tensor) -> None:
        """Update the weights from `gradient`, if the scalar `apply` is true.

        If it is false, nothing changes, whatever the gradient holds.
        """
        enabled = apply.float()
        direction = self._direction(self.gradient.nan_to_num_().mul_(enabled), enabled)
        self._model.weights.addcmul_(direction.mul_(lr * enabled), self._factors, value=-1)

    @abstractmethod
    def _direction(self, gradient: Tensor, enabled: Tensor) -> Tensor:
        """Return the update per unit of learning rate. It may overwrite the gradient.

        The optimiser's state advances only if `enabled` is 1.
        """

    def _with_decay(self, vector: Tensor) -> Tensor:
        decayed = self._model.decayed
        vector[decayed].add_(self._model.weights[decayed], alpha=self._params.weight_decay)
        return vector

    def _nesterov(self, gradient: Tensor, enabled: Tensor) -> Tensor:
        """Take the gradient into the running mean, and return the mean one step further on."""
        mean = self.state["momentum"].lerp_(gradient, enabled * (1 - self._params.momentum))
        return gradient.lerp_(mean, self._params.momentum)


class Sgd(Optimiser):
    """SGD with Nesterov momentum, as the papers train."""

    def _direction(self, gradient: Tensor, enabled: Tensor) -> Tensor:
        return self._nesterov(self._with_decay(gradient), enabled) / (1 - self._params.momentum)


class Muon(Optimiser):
    """Orthogonalised momentum for dense kernels (Jordan et al., 2024), and AdamW for the rest."""

    def __init__(self, model: FlatModel, params: TrainParams, factors: Mapping[str, float]) -> None:
        super().__init__(model, params, factors)
        self.state["variance"] = torch.zeros_like(model.weights[self._others])
        self.state["updates"] = model.weights.new_zeros(())

    def _direction(self, gradient: Tensor, enabled: Tensor) -> Tensor:
        updates = self.state["updates"].add_(enabled).clamp(min=1)
        squares = gradient[self._others].square()
        variance = self.state["variance"].lerp_(squares, enabled * (1 - _ADAM_BETA))
        pieces = self._nesterov(gradient, enabled)[self._kernels].split(self._sizes)
        mean = self.state["momentum"][self._others] / (1 - self._params.momentum**updates)
        adam = mean / ((variance / (1 - _ADAM_BETA**updates)).sqrt() + _ADAM_EPS)

        shapes = zip(pieces, self._model.kernel_shapes, strict=True)
        stacks = (piece.view(-1, *shape) for piece, shape in shapes)
        muon = [
            # The factor gives the update the size of Adam's, so one learning rate serves both.
            stack.flatten().mul_(0.2 * math.sqrt(max(stack.shape[1:])))
            for _, alike in groupby(stacks, lambda stack: min(stack.shape[1:]))
            for stack in orthogonalise(list(alike))
        ]
        return self._with_decay(torch.cat([*muon, adam]))


OPTIMISERS: dict[OptimiserName, type[Optimiser]] = {"muon": Muon, "sgd": Sgd}


def orthogonalise(stacks: Sequence[Tensor]) -> list[Tensor]:
    """Bring singular values near 1. The stacks, [n, rows, columns], share their shorter side.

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
    """Return the matrix by which so many Newton-Schulz steps multiply X, given X X^T."""
    a, b, c = _NEWTON_SCHULZ
    factors: list[Tensor] = []
    for _ in range(steps):
        gram = factors[-1] @ gram @ factors[-1] if factors else gram
        factors.append(gram.baddbmm(gram, gram, beta=b, alpha=c))
        factors[-1].diagonal(dim1=1, dim2=2).add_(a)
    return reduce(torch.bmm, factors)
