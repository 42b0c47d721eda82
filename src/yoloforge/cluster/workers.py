"""Runs a generator on Ray Train's workers, joined in one process group."""

import os
import pickle
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

import ray.train
import ray.train.torch
import torch
from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.util.queue import Queue
from torch import distributed

from yoloforge.cluster.runtime import Share, available
from yoloforge.errors import ParamsError, YoloforgeError

T = TypeVar("T")

_POLL_S = 0.5


def _join(rendezvous: Path, size: int) -> None:
    """Workers meet through a file. The usual TCP store listens on every interface."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    backend, rank = (
        "nccl" if torch.cuda.is_available() else "gloo",
        ray.train.get_context().get_world_rank(),
    )
    distributed.init_process_group(backend, rendezvous.as_uri(), world_size=size, rank=rank)


class _Trainer(DataParallelTrainer):
    """Not TorchTrainer, for which Ray's controller would spend seconds on loading PyTorch."""

    def _create_default_callbacks(self) -> list[Any]:
        """Without Ray's API server, the cleaner only holds up the end of `fit` for 12 seconds.
        The other starts a process to share out Ray datasets, of which we have none."""
        callbacks = super()._create_default_callbacks()
        idle = PlacementGroupCleanerCallback, DatasetsCallback
        return [callback for callback in callbacks if not isinstance(callback, idle)]


def run_on_workers(work: Callable[[torch.device], Iterator[T]], workers: int) -> Iterator[T]:
    """Yields what the workers yield. Each gets a GPU if there are any, and a share of the cores."""
    if 0 < (gpus := available()[1]) < workers:
        raise ParamsError(f"train.workers is {workers}, but each needs a GPU and there are {gpus}")
    share, queue = Share.of(workers), Queue(actor_options={"num_cpus": 0})

    def on_each_worker() -> None:
        share.claim_threads()
        device, unsent, sent_at = ray.train.torch.get_device(), [], 0.0
        if workers > 1:
            _join(Path(scratch, "rendezvous"), workers)
        for item in work(device):
            unsent.append(pickle.dumps(item))  # or the queue would load PyTorch to read it
            if time.monotonic() - sent_at > _POLL_S:
                queue.put_nowait_batch(unsent)
                unsent, sent_at = [], time.monotonic()
        queue.put_nowait_batch(unsent)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        trainer = _Trainer(
            on_each_worker,
            scaling_config=ray.train.ScalingConfig(
                num_workers=workers, use_gpu=bool(share.gpus), resources_per_worker=share.resources
            ),
            run_config=ray.train.RunConfig(name="train", storage_path=scratch),
        )
        fitting, finished = _in_background(trainer.fit), False
        while not finished:
            time.sleep(_POLL_S)
            finished = fitting.done()
            yield from map(pickle.loads, queue.get_nowait_batch(queue.size()))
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
