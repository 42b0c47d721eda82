"""Replays the step as a CUDA graph, which launches its thousands of kernels in one call."""

import warnings
from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

from yoloforge.config.schema import TrainParams
from yoloforge.training.devices import Tell, deterministic_where_possible
from yoloforge.training.loader.sampler import AugmentDraw
from yoloforge.utils.gpus import first_sentence

WARM_UP_STEPS = 2
"""At each size. Libraries choose kernels and compile in these, which a capture cannot hold."""

StepFunction = Callable[[AugmentDraw, Tensor, int], None]


def graphed_where_possible(
    step: StepFunction, params: TrainParams, device: torch.device, tell: Tell
) -> StepFunction:
    """The step, as `train.speed` asks as far as the network allows. `tell` hears of the rest."""
    step = deterministic_where_possible(step, tell)
    is_possible = device.type == "cuda" and params.workers == 1
    return GraphedStep(step, tell) if is_possible and params.speed.cuda_graphs else step


class GraphedStep:
    """Does what `step` does, with one graph for each input size.

    The step keeps its state in tensors that it writes in place, and returns nothing. So no graph
    leaves anything in their shared pool of memory, and they can be replayed in any order.

    That pool serves only captures, and its blocks cannot grow. So the graphs are dropped before a
    warm-up, and before a capture larger than theirs, and memory stays that of the largest size.
    """

    def __init__(self, step: StepFunction, tell: Tell) -> None:
        self._step, self._tell = step, tell
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()
        self._inputs: list[Tensor] = []
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        self._calls: Counter[int] = Counter()
        self._can_capture = True

    def __call__(self, draw: AugmentDraw, rates: Tensor, side: int) -> None:
        self._inputs = self._inputs or [torch.empty_like(tensor) for tensor in (rates, *draw)]
        for fixed, new in zip(self._inputs, (rates, *draw), strict=True):
            fixed.copy_(new)
        self._calls[side] += 1
        if self._can_capture and self._calls[side] <= WARM_UP_STEPS:
            self._warm_up(side)
            return
        if self._can_capture and side not in self._graphs:
            self._capture(side)
        if self._can_capture:
            self._graphs[side].replay()
        else:
            self._take(side)

    def _take(self, side: int) -> None:
        self._step(AugmentDraw(*self._inputs[1:]), self._inputs[0], side)

    def _warm_up(self, side: int) -> None:
        """A real step, on the stream that is to be captured. The last must not wait for the host.

        A capture would find that out too, but may leave the allocator in disorder when it fails.
        """
        self._drop_graphs()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            if self._calls[side] < WARM_UP_STEPS:
                self._take(side)
            elif _waits_for_the_host(lambda: self._take(side)):
                self._give_up("the network passes values between the GPU and the host")
        torch.cuda.current_stream().wait_stream(self._stream)

    def _capture(self, side: int) -> None:
        """Records the step, which does not take it."""
        if side > max(self._graphs, default=side):
            self._drop_graphs()
        graph = torch.cuda.CUDAGraph()
        try:
            # The feed's threads pin memory meanwhile, which the default mode would forbid. The
            # outer block puts the stream back, which a capture that fails does not.
            with (
                torch.cuda.stream(self._stream),
                torch.cuda.graph(graph, self._pool, self._stream, "thread_local"),
            ):
                self._take(side)
        except RuntimeError as error:
            self._give_up(first_sentence(error))
        else:
            self._graphs[side] = graph

    def _give_up(self, reason: str) -> None:
        self._can_capture, self._graphs = False, {}
        self._tell(f"training goes without CUDA graphs, and so more slowly: {reason}")

    def _drop_graphs(self) -> None:
        torch.cuda.synchronize()
        self._graphs, self._pool = {}, torch.cuda.graph_pool_handle()
        torch.cuda.empty_cache()


def _waits_for_the_host(work: Callable[[], None]) -> bool:
    with warnings.catch_warnings(record=True, action="always") as heard:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return any("called a synchronizing CUDA operation" in str(each.message) for each in heard)
