"""Trains one job on Ray Train's workers, and restarts them from a checkpoint if one dies."""

import os
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import psutil
import ray.train
import ray.train.torch
import torch
from ray.train.collective import broadcast_from_rank_zero
from torch import distributed

from yoloforge.errors import ModelError, YoloforgeError
from yoloforge.integrations.ray import failures, internals
from yoloforge.integrations.ray.executors import Executor
from yoloforge.integrations.ray.resources import WorkerResources
from yoloforge.integrations.ray.serialization import loaded_without_gc
from yoloforge.training.job import Job
from yoloforge.training.loop import Progress
from yoloforge.utils import console

T = TypeVar("T")

_REPORT_INTERVAL_S = 0.5


def train_on_workers(job: Job, executor: Executor) -> Iterator[Progress]:
    """Train a job to its end, yield its progress, and leave the result in its checkpoints.

    After a restart, some steps are yielded again. Ray Train's own retries are not used, since they
    would also repeat a failure that is bound to recur.
    """
    params = job.params
    resources = executor.worker_resources(params.workers)
    checkpoint = executor.collect(job)
    restarts = failures.RestartPolicy(checkpoint.steps)
    while not checkpoint.has_reached(params.epochs, params):
        error: BaseException | None = None
        try:
            yield from run_on_workers(executor.prepare(job), params.workers, resources, executor)
        except (ray.train.TrainingFailedError, ray.exceptions.RayError) as failure:
            error = _root_cause(failure)
        finally:  # after Ctrl-C too, so that the run can go on without the cluster
            checkpoint = executor.collect(job)
        if error is None:
            continue
        if isinstance(error, YoloforgeError):
            raise error
        if restarts.should_give_up(error, checkpoint.steps):
            raise ModelError(f"training failed: {failures.describe(error)}")
        has_died = failures.is_process_death(error)
        fate = "has died" if has_died else f"failed ({failures.describe(error)})"
        console.warn(f"a worker {fate}; going on from the last checkpoint")
    executor.clean_up(job)


def _root_cause(failure: Exception) -> BaseException:
    """Return the error of the worker that failed first. The others then fail for want of a peer."""
    if not (isinstance(failure, ray.train.WorkerGroupError) and failure.worker_failures):
        return failure
    return max(
        failure.worker_failures.values(),
        key=lambda error: (failures.would_repeat(error), failures.is_process_death(error)),
    )


def run_on_workers(
    work: Callable[[torch.device], Iterator[T]],
    workers: int,
    resources: WorkerResources,
    executor: Executor,
) -> Iterator[T]:
    """Run `work` on each of several workers in one process group, and yield what they yield."""
    mailbox = internals.Mailbox(workers)

    def on_each_worker(_config: dict[str, Any]) -> None:
        resources.set_torch_threads()
        rank = ray.train.get_context().get_world_rank()
        on_gpu = resources.device_type == "cuda"
        device = ray.train.torch.get_device() if on_gpu else torch.device("cpu")
        items = work(device)  # downloads the data, which may outlast a process group's timeout
        if workers > 1:
            _init_process_group(rank, workers, device, rendezvous_file)
        for batch in _batched_by_time(items):
            mailbox.send(rank, batch)

    with executor.launch(resources, workers) as (run_config, rendezvous_file):
        trainer = internals.BackgroundTrainer(
            loaded_without_gc(on_each_worker),
            scaling_config=ray.train.ScalingConfig(
                num_workers=workers,
                use_gpu=bool(resources.gpus),
                resources_per_worker=resources.bundle,
            ),
            run_config=ray.train.RunConfig(name="train", **run_config),
            is_local=executor.is_local,
        )
        trainer.fit()
        try:
            has_ended = False
            while not has_ended:
                has_ended = trainer.wait(_REPORT_INTERVAL_S)
                yield from mailbox.receive()
            trainer.raise_if_failed()
        finally:
            if ray.is_initialized():  # a generator may be closed late, and a call would start Ray
                trainer.stop()
                mailbox.clear()


def _batched_by_time(items: Iterable[T]) -> Iterator[list[T]]:
    """Group items into lists, at most one for each `_REPORT_INTERVAL_S` but for the last."""
    batch: list[T] = []
    due_at = 0.0
    for item in items:
        batch.append(item)
        if time.monotonic() >= due_at:
            yield batch
            batch = []
            due_at = time.monotonic() + _REPORT_INTERVAL_S
    if batch:
        yield batch


def _init_process_group(
    rank: int, world_size: int, device: torch.device, rendezvous_file: Path | None
) -> None:
    """Join the other workers, through a file on one machine, or else at rank 0's node address.

    Left to itself, PyTorch would listen on every interface.
    """
    address = ray.util.get_node_ip_address()
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    store: Any
    if rendezvous_file:
        store = distributed.FileStore(str(rendezvous_file), world_size)  # type: ignore[attr-defined]
    else:
        server = socket.create_server((address, 0)) if rank == 0 else None
        host, port = broadcast_from_rank_zero(server and server.getsockname())
        listen_fd = server.detach() if server else None
        store = distributed.TCPStore(  # type: ignore[attr-defined]
            host, port, world_size, rank == 0, master_listen_fd=listen_fd
        )
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, store=store, world_size=world_size, rank=rank)
