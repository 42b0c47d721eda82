"""Replays the step as a CUDA graph, which launches its thousands of kernels in one call."""

from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

from yoloforge.config import TrainParams
from yoloforge.training.sampling import Draw

WARM_UP_STEPS = 2
"""At each size. Libraries choose kernels and compile in these, which a capture cannot hold."""

StepFunction = Callable[[Draw, Tensor, int], None]


def replayed_where_possible(
    step: StepFunction, params: TrainParams, device: torch.device
) -> StepFunction:
    is_possible = device.type == "cuda" and params.workers == 1
    return Replayed(step) if is_possible and params.speed.cuda_graphs else step


class Replayed:
    """Does what `step` does, with one graph for each input size.

    The step keeps its state in tensors that it writes in place, and returns nothing. So no graph
    leaves anything in their shared memory, and they can be replayed in any order. That memory's
    blocks cannot grow, so a size larger than any before it drops the graphs, to be captured anew.
    """

    def __init__(self, step: StepFunction) -> None:
        self._step, self._stream = step, torch.cuda.Stream()
        self._memory = torch.cuda.graph_pool_handle()
        self._inputs: list[Tensor] = []
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        self._calls: Counter[int] = Counter()

    def __call__(self, draw: Draw, rates: Tensor, side: int) -> None:
        self._inputs = self._inputs or [torch.empty_like(tensor) for tensor in (rates, *draw)]
        for fixed, new in zip(self._inputs, (rates, *draw), strict=True):
            fixed.copy_(new)
        arguments = Draw(*self._inputs[1:]), self._inputs[0], side

        if side > max(self._calls, default=side):
            torch.cuda.synchronize()
            self._graphs, self._memory = {}, torch.cuda.graph_pool_handle()
            torch.cuda.empty_cache()
        self._calls[side] += 1
        if self._calls[side] <= WARM_UP_STEPS:  # real steps, on the stream that is to be captured
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                self._step(*arguments)
            torch.cuda.current_stream().wait_stream(self._stream)
            return
        if side not in self._graphs:
            graph = self._graphs[side] = torch.cuda.CUDAGraph()
            # The feed's threads pin memory meanwhile, which the default mode would forbid.
            with torch.cuda.graph(graph, self._memory, self._stream, "thread_local"):
                self._step(*arguments)
        self._graphs[side].replay()
