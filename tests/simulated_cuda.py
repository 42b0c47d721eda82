"""CUDA graphs on a CPU, with the rules that the real ones have.

A capture records operations and changes nothing. A replay repeats them on the same tensors, and
runs no Python of the step. A value that passes to or from the host is a warning in the debug
mode, and an error in a capture.
"""

import warnings
import weakref
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_READ_BACK = torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


class _Watch(TorchDispatchMode):
    """A context that reports host syncs, and records every operation into `graph`, if given."""

    def __init__(self, on_sync, graph=None):
        super().__init__()
        self.on_sync = on_sync
        self.graph = graph
        self.before = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        inputs = tensors_in(args, kwargs)
        for storage in (tensor.untyped_storage() for tensor in inputs if self.graph):
            if storage.device.type == "cpu" and storage not in self.before:
                self.before[storage] = storage.clone()
        result = function(*args, **kwargs)
        devices = {tensor.device for tensor in inputs + tensors_in(result) if tensor.dim()}
        if function in _READ_BACK or len(devices) > 1:
            self.on_sync()
        if self.graph:
            self.graph.operations.append((function, args, kwargs, tensors_in(result)))
        return result


class Graph:
    """The stand-in for `torch.cuda.CUDAGraph`."""

    def __init__(self):
        self.operations = []
        self.buffer = None

    @torch.no_grad()
    def replay(self):
        for function, args, kwargs, results in self.operations:
            for kept, new in zip(results, tensors_in(function(*args, **kwargs)), strict=True):
                if kept.untyped_storage() is not new.untyped_storage():
                    kept.copy_(new)


class SimulatedCuda:
    """Stand-ins for the streams and graphs of `torch.cuda`, in place for one test."""

    def __init__(self, monkeypatch):
        self.graphs = weakref.WeakSet()
        self.capturing = None
        self._debugging = None
        stream = SimpleNamespace(wait_stream=lambda _: None)
        replacements = {
            "Stream": lambda: stream,
            "current_stream": lambda: stream,
            "stream": nullcontext,
            "synchronize": lambda: None,
            "empty_cache": lambda: None,
            "graph_pool_handle": list,
            "CUDAGraph": Graph,
            "graph": self._capture,
            "set_sync_debug_mode": self._set_debug_mode,
        }
        for name, replacement in replacements.items():
            monkeypatch.setattr(torch.cuda, name, replacement)

    @contextmanager
    def _capture(self, graph, pool, *_):
        def refuse():
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")

        graph.pool = pool
        self.capturing = graph
        watch = _Watch(refuse, graph)
        self.graphs.add(graph)
        try:
            with watch:
                yield
        finally:
            self.capturing = None
            for storage, before in watch.before.items():
                storage.copy_(before)

    def _set_debug_mode(self, mode):
        if mode == "warn":
            words = "called a synchronizing CUDA operation"
            self._debugging = _Watch(lambda: warnings.warn(words, stacklevel=1)).__enter__()
        else:
            self._debugging.__exit__(None, None, None)
