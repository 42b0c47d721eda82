"""Runs a generator on Ray Train's workers, joined in one process group."""

import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import ray.train
import ray.train.torch
import torch
from ray.train.backend import Backend
from ray.train.torch import TorchConfig, TorchTrainer
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.util.queue import Queue
from torch import distributed

from yoloforge.cluster.runtime import Share, available
from yoloforge.errors import ParamsError, YoloforgeError

T = TypeVar("T")

_POLL_S = 0.5


@dataclass
class _FileRendezvous(TorchConfig):
    """Workers meet through a file. The usual TCP store listens on every interface."""

    path: str = ""

    @property
    def backend_cls(self) -> type[Backend]:
        return _FileBackend


class _FileBackend(Backend):
    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        size, path = len(worker_group), backend_config.path
        if size > 1:
            ray.get(
                [worker_group.execute_single_async(r, _join, path, r, size) for r in range(size)]
            )


def _join(path: str, rank: int, size: int) -> None:
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    distributed.init_process_group(backend, Path(path).as_uri(), world_size=size, rank=rank)


class _Trainer(TorchTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        """Without Ray's API server, the cleaner only holds up the end of `fit` for 12 seconds."""
        callbacks = super()._create_default_callbacks()  # type: ignore[misc]
        return [c for c in callbacks if not isinstance(c, PlacementGroupCleanerCallback)]


def run_on_workers(work: Callable[[torch.device], Iterator[T]], workers: int) -> Iterator[T]:
    """Yields what the workers yield. Each gets a GPU if there are any, and a share of the cores."""
    if 0 < (gpus := available()[1]) < workers:
        raise ParamsError(f"train.workers is {workers}, but each needs a GPU and there are {gpus}")
    share, queue = Share.of(workers), Queue(actor_options={"num_cpus": 0})

    def on_each_worker() -> None:
        share.claim_threads()
        unsent, sent_at = [], 0.0
        for item in work(ray.train.torch.get_device()):
            unsent.append(item)
            if time.monotonic() - sent_at > _POLL_S:
                queue.put_nowait_batch(unsent)
                unsent, sent_at = [], time.monotonic()
        queue.put_nowait_batch(unsent)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        trainer = _Trainer(
            on_each_worker,
            torch_config=_FileRendezvous(path=f"{scratch}/rendezvous"),
            scaling_config=ray.train.ScalingConfig(
                num_workers=workers, use_gpu=bool(share.gpus), resources_per_worker=share.resources
            ),
            run_config=ray.train.RunConfig(name="train", storage_path=scratch),
        )
        fitting, finished = _in_background(trainer.fit), False
        while not finished:
            time.sleep(_POLL_S)
            finished = fitting.done()
            yield from queue.get_nowait_batch(queue.size())
    queue.shutdown()
    try:
        fitting.result()
    except ray.train.WorkerGroupError as error:
        for failure in error.worker_failures.values():
            if isinstance(failure, YoloforgeError):
                raise failure from None
        raise


def _in_background(function: Callable[[], object]) -> Future[object]:
    """In a daemon thread, so that Ctrl-C does not wait for it as it would for an executor."""
    future: Future[object] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
