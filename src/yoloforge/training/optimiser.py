"""Muon on convolution kernels and AdamW on the rest, over one flat vector of weights.

With all weights in one vector, an update, an EMA or the undoing of a step is a few operations,
however many layers there are.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from yoloforge.models.blocks import Conv

_MOMENTUM, _ADAM_BETA, _ADAM_EPS = 0.9, 0.99, 1e-12
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 5


def _views(vector: Tensor, tensors: Sequence[Tensor]) -> Iterator[Tensor]:
    """Cuts a vector into views with the shapes and memory layouts of `tensors`."""
    for tensor, piece in zip(tensors, vector.split([t.numel() for t in tensors]), strict=True):
        yield piece.as_strided(tensor.shape, tensor.stride())


def _move_into_vector(tensors: Sequence[Tensor]) -> Tensor:
    vector = tensors[0].new_empty(sum(tensor.numel() for tensor in tensors))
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
        kernels = sorted((kernel for kernel in kernels if kernel in names), key=_matrix_shape)
        is_kernel = set(kernels)
        self.parameters = kernels + [p for p in names if p not in is_kernel]
        self.names = [names[parameter] for parameter in self.parameters]
        self.kernel_shapes = Counter(map(_matrix_shape, kernels))
        """How many kernels have each shape. They open `weights`, in this order."""
        self.weights = _move_into_vector(self.parameters)
        self.statistics = _move_into_vector([b for b in model.buffers() if b.is_floating_point()])


def orthogonalise(matrices: Tensor) -> Tensor:
    """Brings the singular values of [n, rows, columns] near 1 (Jordan et al., 2024)."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    a, b, c = _NEWTON_SCHULZ
    x = matrices / (torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Optimiser:
    """Weight decay applies to the kernels only. `factors` scale the rate of the named tensors."""

    def __init__(self, model: FlatModel, weight_decay: float, factors: Mapping[str, float]) -> None:
        self.model, self.weight_decay = model, weight_decay
        self._sizes = [n * rows * columns for (rows, columns), n in model.kernel_shapes.items()]
        self._kernels, self._others = slice(sum(self._sizes)), slice(sum(self._sizes), None)
        self.gradient = torch.zeros_like(model.weights)
        views = _views(self.gradient, model.parameters)
        for parameter, view in zip(model.parameters, views, strict=True):
            parameter.grad = view
        self._factors = torch.ones_like(model.weights)
        for name, view in zip(model.names, _views(self._factors, model.parameters), strict=True):
            view.fill_(factors.get(name, 1))
        self.momentum = torch.zeros_like(model.weights)
        self.variance = torch.zeros_like(model.weights[self._others])
        self.updates = model.weights.new_zeros(())

    def step(self, lr: Tensor, apply: Tensor) -> None:
        """Where the scalar `apply` is false, nothing changes, whatever the gradient holds."""
        gradient, on = self.gradient.where(apply, 0), apply.float()
        self.updates += on
        self.momentum.lerp_(gradient, on * (1 - _MOMENTUM))
        self.variance.lerp_(gradient[self._others].square(), on * (1 - _ADAM_BETA))
        direction = torch.cat([*self._muon(gradient[self._kernels]), self._adam()])
        direction[self._kernels].add_(self.model.weights[self._kernels], alpha=self.weight_decay)
        self.model.weights.addcmul_(direction.mul_(lr * on), self._factors, value=-1)

    def _muon(self, gradient: Tensor) -> Iterator[Tensor]:
        nesterov = gradient.lerp(self.momentum[self._kernels], _MOMENTUM)
        for shape, group in zip(self.model.kernel_shapes, nesterov.split(self._sizes), strict=True):
            # The factor gives the update the size of AdamW's, so that one rate serves both.
            yield orthogonalise(group.view(-1, *shape)).flatten() * (0.2 * math.sqrt(max(shape)))

    def _adam(self) -> Tensor:
        updates = self.updates.clamp(min=1)
        mean = self.momentum[self._others] / (1 - _MOMENTUM**updates)
        return mean / ((self.variance / (1 - _ADAM_BETA**updates)).sqrt() + _ADAM_EPS)
