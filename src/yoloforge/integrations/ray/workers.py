"""Trains one job on Ray Train's workers, joined in one process group, whichever of them die."""

import os
import pickle
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import psutil
import ray.train
import ray.train.torch
import torch
from ray.train.collective import broadcast_from_rank_zero
from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.util.queue import Queue
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from torch import distributed
from torch._C._distributed_c10d import FileStore, Store, TCPStore

from yoloforge.errors import ModelError, YoloforgeError
from yoloforge.integrations.ray import failures
from yoloforge.integrations.ray.executors import Executor
from yoloforge.integrations.ray.resources import WorkerResources
from yoloforge.training.job import Job
from yoloforge.training.loop import Progress
from yoloforge.utils import console

T = TypeVar("T")

_POLL_S = 0.5


def train_on_workers(job: Job, executor: Executor) -> Iterator[Progress]:
    """Leaves the result in the job's checkpoints. After a restart, some steps come again.

    Ray Train's own retries would also repeat a failure that is bound to recur.
    """
    params, share = job.params, executor.share(job.params.workers)
    restarts = failures.Restarts((checkpoint := executor.collect(job)).steps)
    while not checkpoint.has_reached(params.epochs, params):
        error: BaseException | None = None
        try:
            yield from run_on_workers(executor.work(job), params.workers, share, executor)
        except (ray.train.TrainingFailedError, ray.exceptions.RayError) as failure:
            errors = list(getattr(failure, "worker_failures", {}).values()) or [failure]
            # The others then fail too, for want of their peer.
            error = max(errors, key=lambda e: (failures.would_repeat(e), failures.is_death(e)))
        finally:  # after Ctrl-C too, so that the run can go on without the cluster
            checkpoint = executor.collect(job)
        if isinstance(error, YoloforgeError):
            raise error
        if error and restarts.is_hopeless(error, checkpoint.steps):
            raise ModelError(f"training failed: {failures.reason(error)}")
        if error:
            fate = "has died" if failures.is_death(error) else f"failed ({failures.reason(error)})"
            console.warn(f"a worker {fate}; going on from the last checkpoint")
    executor.tidy(job)


def _join(size: int, device: torch.device, rendezvous_file: Path | None) -> None:
    """On one machine workers meet through a file, and otherwise at the address of rank 0's node.

    Left to itself, PyTorch would listen on every interface.
    """
    rank, address = ray.train.get_context().get_world_rank(), ray.util.get_node_ip_address()
    for interface, own in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in own):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    store: Store
    if rendezvous_file:
        store = FileStore(str(rendezvous_file), size)
    else:
        server = socket.create_server((address, 0)) if rank == 0 else None
        host, port = broadcast_from_rank_zero(server and server.getsockname())
        listening = server.detach() if server else None
        store = TCPStore(host, port, size, rank == 0, master_listen_fd=listening)
    backend = (
        "cpu:gloo,cuda:nccl" if device.type == "cuda" and torch.cuda.is_available() else "gloo"
    )
    distributed.init_process_group(backend, store=store, world_size=size, rank=rank)


class _Trainer(DataParallelTrainer):
    """Not TorchTrainer, for which Ray's controller would spend seconds on loading PyTorch."""

    def _create_default_callbacks(self) -> list[Any]:
        """Without Ray's API server, the cleaner only holds up the end of `fit` for 12 seconds.
        The other starts a process to share out Ray datasets, of which we have none."""
        callbacks = super()._create_default_callbacks()
        idle = PlacementGroupCleanerCallback, DatasetsCallback
        return [callback for callback in callbacks if not isinstance(callback, idle)]


def run_on_workers(
    work: Callable[[torch.device], Iterator[T]],
    workers: int,
    share: WorkerResources,
    executor: Executor,
) -> Iterator[T]:
    """Yields what the workers yield."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    queue = Queue(actor_options={"num_cpus": 0, "scheduling_strategy": here})

    def on_each_worker() -> None:
        share.claim_threads()
        device, unsent, sent_at = ray.train.torch.get_device(), [], 0.0
        items = work(device)  # which fetches the data, for as long as that takes
        if workers > 1:
            _join(workers, device, rendezvous_file)
        for item in items:
            unsent.append(pickle.dumps(item))  # or the queue would load PyTorch to read it
            if time.monotonic() - sent_at > _POLL_S:
                queue.put_nowait_batch(unsent)
                unsent, sent_at = [], time.monotonic()
        queue.put_nowait_batch(unsent)

    with executor.launch(share, workers) as (run_config, rendezvous_file):
        trainer = _Trainer(
            on_each_worker,
            scaling_config=ray.train.ScalingConfig(
                num_workers=workers, use_gpu=bool(share.gpus), resources_per_worker=share.resources
            ),
            run_config=ray.train.RunConfig(name="train", **run_config),
        )
        fitting, finished = _in_background(trainer.fit), False
        while not finished:
            time.sleep(_POLL_S)
            finished = fitting.done()
            with suppress(ray.exceptions.RayActorError):  # the workers fail with it, soon after
                yield from map(pickle.loads, queue.get_nowait_batch(queue.size()))
    queue.shutdown(force=True)
    fitting.result()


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
