"""Where jobs are trained: on this machine, or on a cluster. The rest need not know which."""

import secrets
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import ray
import torch

from yoloforge.config.schema import ClusterParams
from yoloforge.errors import MachineError, ParamsError
from yoloforge.integrations.ray import node_checks
from yoloforge.integrations.ray.autoscaling import wait_for_nodes
from yoloforge.integrations.ray.resources import NodeSize, WorkerResources, working_nodes
from yoloforge.integrations.ray.runtime import joined_ray, local_ray
from yoloforge.integrations.ray.storage import Manifest, Storage
from yoloforge.integrations.ray.version import exact_version
from yoloforge.training.checkpoint import Checkpoint
from yoloforge.training.devices import Hardware
from yoloforge.training.job import Job
from yoloforge.training.loop import Progress, train
from yoloforge.utils import console

T = TypeVar("T")
Work = Callable[[torch.device], Iterator[Progress]]
"""What a worker runs."""


class Scratch(NamedTuple):
    run_config: dict[str, Any]
    """Ray's, which must have a folder that all workers see."""
    rendezvous_file: Path | None
    """Where the workers are on one machine."""


class Executor:
    """This machine, whose workers read the project's own files and write to its cache."""

    def __init__(self) -> None:
        self._nodes: list[NodeSize] = []

    def share(self, workers: int) -> WorkerResources:
        nodes = self._nodes_for(workers)
        if 0 < (gpus := sum(node.gpus for node in nodes)) < workers:
            raise ParamsError(
                f"train.workers is {workers}, but each needs a GPU and there are {gpus}"
            )
        return WorkerResources.of(workers, nodes)

    def trial_share(self, per_gpu: int) -> WorkerResources:
        return WorkerResources.of_trial(per_gpu, self._nodes_for(1))

    def _nodes_for(self, processes: int) -> list[NodeSize]:
        """The nodes as first found, so that losing one changes nobody's share."""
        self._nodes = self._nodes or self._find_nodes(processes)
        return self._nodes

    def _find_nodes(self, processes: int) -> list[NodeSize]:
        return working_nodes()

    def work(self, job: Job, until_epoch: int | None = None) -> Work:
        job.decode_images()  # here, where it can show its progress
        return partial(train, job, until_epoch=until_epoch)

    def collect(self, job: Job) -> Checkpoint:
        """The job's latest checkpoint, which is then in the project's cache."""
        return job.checkpoints.latest()

    def tidy(self, job: Job) -> None:
        """Once it is collected, and no worker has it."""

    @contextmanager
    def launch(self, share: WorkerResources, processes: int) -> Iterator[Scratch]:
        """Around each start of workers."""
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            yield Scratch({"storage_path": folder}, Path(folder, "meeting"))


class Cluster(Executor):
    """Its workers see only the storage."""

    def __init__(self, storage: Storage) -> None:
        super().__init__()
        self._storage = storage

    def _find_nodes(self, processes: int) -> list[NodeSize]:
        wait_for_nodes(processes)
        return working_nodes(with_gpus=node_checks.gpus_are_usable())

    def hardware(self, workers: int) -> Hardware:
        """What it has, once it has grown as far as it will for so many workers."""
        nodes = self._nodes_for(workers)
        with self.launch(WorkerResources(cpus=1, gpus=0), 1):
            cores = sum(node.cpus for node in nodes)
            return node_checks.cluster_hardware(cores, with_gpus=bool(nodes[0].gpus))

    def as_a_worker(self, function: Callable[[float], T], workers: int) -> T:
        """Runs a function where one of so many workers would, and gives it that worker's cores."""
        share = self.share(workers)
        task = ray.remote(num_cpus=share.cpus, num_gpus=share.gpus)(lambda: function(share.cpus))
        try:
            return ray.get(task.remote())
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None

    def share(self, workers: int) -> WorkerResources:
        if (share := super().share(workers)).cpus < 1:
            cpus = sum(node.cpus for node in self._nodes)
            raise ParamsError(
                f"train.workers is {workers}, but each needs a CPU and the cluster has {cpus}"
            )
        return share

    def work(self, job: Job, until_epoch: int | None = None) -> Work:
        manifest, checkpoint_store = self._storage.send(job), self._storage.checkpoint_store(job)
        if job.checkpoints.saved_steps() > checkpoint_store.saved_steps():
            checkpoint_store.put(job.checkpoints.latest())
        return partial(_on_node, self._storage, manifest, exact_version(), job, until_epoch)

    def collect(self, job: Job) -> Checkpoint:
        ours, checkpoint_store = job.checkpoints.latest(), self._storage.checkpoint_store(job)
        if (
            checkpoint_store.saved_steps() <= ours.steps
            or (theirs := checkpoint_store.latest()).steps <= ours.steps
        ):
            return ours
        job.checkpoints.put(theirs)
        return theirs

    def tidy(self, job: Job) -> None:
        self._storage.remove(self._storage.checkpoint_store(job).folder)

    @contextmanager
    def launch(self, share: WorkerResources, processes: int) -> Iterator[Scratch]:
        storage = self._storage
        folder = storage.root / "ray" / secrets.token_hex(8)
        try:
            storage.write(mark := folder / "mark", b"")
            node_checks.refuse_unfit_nodes(storage.location, str(mark))
            if share.places(working_nodes(with_gpus=bool(share.gpus))) < processes:
                console.warn("the cluster has lost a node; waiting for another to join")
            yield Scratch({"storage_path": str(folder), "storage_filesystem": storage.system}, None)
        finally:
            storage.remove(folder)


@contextmanager
def executor_for(params: ClusterParams) -> Iterator[Executor]:
    if params.address and params.storage:
        with cluster_at(params.address, params.storage) as cluster:
            yield cluster
    else:
        with local_ray():
            yield Executor()


@contextmanager
def cluster_at(address: str, location: str) -> Iterator[Cluster]:
    storage = Storage(location)
    try:
        storage.system.create_dir(str(storage.root))
    except OSError as error:
        raise MachineError(f"cluster.storage: cannot use {location} ({error})") from None
    with joined_ray(address):
        yield Cluster(storage)


def _on_node(
    storage: Storage,
    manifest: Manifest,
    version: str,
    job: Job,
    until_epoch: int | None,
    device: torch.device,
) -> Iterator[Progress]:
    if exact_version() != version:  # it joined after the check
        raise MachineError(f"{socket.gethostname()} has yoloforge {exact_version()}, not {version}")
    job = storage.fetch(job, manifest)
    return train(job, device, until_epoch, storage.checkpoint_store(job))
