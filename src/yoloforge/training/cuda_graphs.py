"""Replays the step as a CUDA graph, which launches its thousands of kernels in one call."""

import warnings
from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

from yoloforge.config.schema import TrainParams
from yoloforge.training.devices import OnFallback, deterministic_where_possible
from yoloforge.training.loader.sampler import AugmentDraw
from yoloforge.utils.gpus import first_sentence

WARM_UP_STEPS = 2
"""The number of eager steps at each input size before its graph is captured.

Libraries choose kernels and compile in these steps, which they cannot do during a capture.
"""

StepFunction = Callable[[AugmentDraw, Tensor, int], None]


def graphed_where_possible(
    step: StepFunction, params: TrainParams, device: torch.device, on_fallback: OnFallback
) -> StepFunction:
    """Return `step` with the determinism and CUDA graphs that `train.speed` asks for.

    Where the network rules either out, the step falls back and tells `on_fallback` why.
    """
    step = deterministic_where_possible(step, on_fallback)
    is_possible = device.type == "cuda" and params.workers == 1
    return GraphedStep(step, on_fallback) if is_possible and params.speed.cuda_graphs else step


class GraphedStep:
    """A training step that is captured once for each input size, and then replayed.

    The step keeps its state in tensors that it writes in place, and returns nothing. So no graph
    leaves anything in their shared pool of memory, and they can be replayed in any order.

    That pool serves only captures, and its blocks cannot grow. So the graphs are dropped before a
    warm-up, and before a capture larger than theirs, and memory stays that of the largest size.
    """

    def __init__(self, step: StepFunction, on_fallback: OnFallback) -> None:
        self._step = step
        self._on_fallback = on_fallback
        self._stream = torch.cuda.Stream()
        self._memory_pool = torch.cuda.graph_pool_handle()
        self._static_inputs: list[Tensor] = []
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        self._calls: Counter[int] = Counter()
        self._can_capture = True

    def __call__(self, draw: AugmentDraw, schedule_values: Tensor, side: int) -> None:
        inputs = (schedule_values, *draw)
        if not self._static_inputs:
            self._static_inputs = [torch.empty_like(tensor) for tensor in inputs]
        for static, tensor in zip(self._static_inputs, inputs, strict=True):
            static.copy_(tensor)
        self._calls[side] += 1
        if self._can_capture and self._calls[side] <= WARM_UP_STEPS:
            self._warm_up(side)
            return
        if self._can_capture and side not in self._graphs:
            self._capture(side)
        if self._can_capture:
            self._graphs[side].replay()
        else:
            self._run_step(side)

    def _run_step(self, side: int) -> None:
        schedule_values, *draw = self._static_inputs
        self._step(AugmentDraw(*draw), schedule_values, side)

    def _warm_up(self, side: int) -> None:
        """Take an eager step on the stream that is to be captured.

        The last warm-up step also checks for host syncs. A capture would find them too, but may
        leave the allocator in disorder when it fails.
        """
        self._drop_graphs()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            if self._calls[side] < WARM_UP_STEPS:
                self._run_step(side)
            elif _syncs_with_host(lambda: self._run_step(side)):
                self._fall_back_to_eager("the network passes values between the GPU and the host")
        torch.cuda.current_stream().wait_stream(self._stream)

    def _capture(self, side: int) -> None:
        """Record the step as a graph, without running it."""
        if side > max(self._graphs, default=side):
            self._drop_graphs()
        graph = torch.cuda.CUDAGraph()
        try:
            # The loader's threads pin memory meanwhile, which the default mode would forbid.
            # The outer block restores the current stream, which a failed capture does not.
            with (
                torch.cuda.stream(self._stream),
                torch.cuda.graph(graph, self._memory_pool, self._stream, "thread_local"),
            ):
                self._run_step(side)
        except RuntimeError as error:
            self._fall_back_to_eager(first_sentence(error))
        else:
            self._graphs[side] = graph

    def _fall_back_to_eager(self, reason: str) -> None:
        self._can_capture = False
        self._graphs = {}
        self._on_fallback(f"training goes without CUDA graphs, and so more slowly: {reason}")

    def _drop_graphs(self) -> None:
        torch.cuda.synchronize()
        self._graphs = {}
        self._memory_pool = torch.cuda.graph_pool_handle()
        torch.cuda.empty_cache()


def _syncs_with_host(work: Callable[[], None]) -> bool:
    """Run `work`, and return whether it made the GPU synchronise with the host."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return any("called a synchronizing CUDA operation" in str(each.message) for each in caught)
