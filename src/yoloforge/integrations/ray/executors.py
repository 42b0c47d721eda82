"""The two executors of training jobs, this machine and a cluster, behind one interface."""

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
from yoloforge.integrations.ray.resources import NodeSize, WorkerResources, worker_nodes
from yoloforge.integrations.ray.runtime import joined_ray, local_ray
from yoloforge.integrations.ray.storage import Manifest, Storage
from yoloforge.integrations.ray.version import exact_version
from yoloforge.training.checkpoint import Checkpoint
from yoloforge.training.devices import Hardware
from yoloforge.training.job import Job
from yoloforge.training.loop import Progress, train
from yoloforge.utils import console

T = TypeVar("T")
TrainingFunction = Callable[[torch.device], Iterator[Progress]]
"""The function that a worker or a trial runs."""


class LaunchConfig(NamedTuple):
    """The temporary files of one start of workers or trials."""

    run_config: dict[str, Any]
    """Arguments of Ray's `RunConfig`, which name a folder that all workers see."""
    rendezvous_file: Path | None
    """The file through which the workers find each other, if they are all on this machine."""


class Executor:
    """Runs jobs on this machine, whose workers read the project's files and write to its cache."""

    is_local = True
    """Whether Ray was started by this process, and so has its environment."""

    def __init__(self) -> None:
        self._nodes: list[NodeSize] = []

    def worker_resources(self, workers: int) -> WorkerResources:
        """Return what each of so many workers gets, or raise if they cannot all fit."""
        nodes = self._nodes_for(workers)
        gpus = sum(node.gpus for node in nodes)
        if 0 < gpus < workers:
            raise ParamsError(
                f"train.workers is {workers}, but each needs a GPU and there are {gpus}"
            )
        return WorkerResources.for_workers(workers, nodes)

    def trial_resources(self, per_gpu: int) -> WorkerResources:
        """Return what each trial gets, where `per_gpu` of them share a GPU."""
        return WorkerResources.for_trials(per_gpu, self._nodes_for(1))

    def _nodes_for(self, workers: int) -> list[NodeSize]:
        """Return the nodes as first found, so that losing one changes no worker's resources."""
        self._nodes = self._nodes or self._find_nodes(workers)
        return self._nodes

    def _find_nodes(self, workers: int) -> list[NodeSize]:
        return worker_nodes()

    def prepare(self, job: Job, until_epoch: int | None = None) -> TrainingFunction:
        """Put a job's data where the workers can read it, and return the function that trains."""
        job.decode_images()  # only the driver can show the progress of decoding
        return partial(train, job, until_epoch=until_epoch)

    def collect(self, job: Job) -> Checkpoint:
        """Bring the job's latest checkpoint into the project's cache, and return it."""
        return job.checkpoints.latest()

    def clean_up(self, job: Job) -> None:
        """Delete a job's remote checkpoints, once they are collected and its workers have ended."""

    @contextmanager
    def launch(self, resources: WorkerResources, workers: int) -> Iterator[LaunchConfig]:
        """Provide the temporary files for one start of workers or trials."""
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            yield LaunchConfig({"storage_path": folder}, Path(folder, "rendezvous"))


class Cluster(Executor):
    """Runs jobs on a cluster, whose workers see only the storage."""

    is_local = False

    def __init__(self, storage: Storage) -> None:
        super().__init__()
        self._storage = storage

    def _find_nodes(self, workers: int) -> list[NodeSize]:
        wait_for_nodes(workers)
        return worker_nodes(with_gpus=node_checks.gpus_are_usable())

    def hardware(self, workers: int) -> Hardware:
        """Return the cluster's hardware, once it has grown as far as it will for these workers."""
        nodes = self._nodes_for(workers)
        with self.launch(WorkerResources(cpus=1, gpus=0), 1):
            cores = sum(node.cpus for node in nodes)
            return node_checks.cluster_hardware(cores, with_gpus=bool(nodes[0].gpus))

    def as_a_worker(self, function: Callable[[float], T], workers: int) -> T:
        """Run a function where one of so many workers would, and pass it that worker's cores."""
        resources = self.worker_resources(workers)
        as_task = ray.remote(num_cpus=resources.cpus, num_gpus=resources.gpus)
        task = as_task(lambda: function(resources.cpus))
        try:
            return ray.get(task.remote())
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None

    def worker_resources(self, workers: int) -> WorkerResources:
        resources = super().worker_resources(workers)
        if resources.cpus < 1:
            cpus = sum(node.cpus for node in self._nodes)
            raise ParamsError(
                f"train.workers is {workers}, but each needs a CPU and the cluster has {cpus}"
            )
        return resources

    def prepare(self, job: Job, until_epoch: int | None = None) -> TrainingFunction:
        manifest = self._storage.upload(job)
        remote_store = self._storage.checkpoint_store(job)
        if job.checkpoints.saved_steps() > remote_store.saved_steps():
            remote_store.put(job.checkpoints.latest())
        return partial(_train_on_node, self._storage, manifest, exact_version(), job, until_epoch)

    def collect(self, job: Job) -> Checkpoint:
        local = job.checkpoints.latest()
        remote_store = self._storage.checkpoint_store(job)
        if remote_store.saved_steps() <= local.steps:
            return local
        remote = remote_store.latest()
        if remote.steps <= local.steps:  # the storage's newest file was damaged
            return local
        job.checkpoints.put(remote)
        return remote

    def clean_up(self, job: Job) -> None:
        self._storage.remove(self._storage.checkpoint_store(job).folder)

    @contextmanager
    def launch(self, resources: WorkerResources, workers: int) -> Iterator[LaunchConfig]:
        """Check every node, and provide a temporary folder in the storage."""
        storage = self._storage
        folder = storage.root / "ray" / secrets.token_hex(8)
        probe_file = folder / "probe"
        try:
            storage.write(probe_file, b"")
            node_checks.refuse_unfit_nodes(storage.location, str(probe_file))
            if resources.capacity(worker_nodes(with_gpus=bool(resources.gpus))) < workers:
                console.warn("the cluster has lost a node; waiting for another to join")
            run_config = {"storage_path": str(folder), "storage_filesystem": storage.filesystem}
            yield LaunchConfig(run_config, rendezvous_file=None)
        finally:
            storage.remove(folder)


@contextmanager
def executor_for(params: ClusterParams) -> Iterator[Executor]:
    """Yield the cluster that the settings name, or else a private Ray on this machine."""
    if params.address and params.storage:
        with cluster_at(params.address, params.storage) as cluster:
            yield cluster
    else:
        with local_ray():
            yield Executor()


@contextmanager
def cluster_at(address: str, location: str) -> Iterator[Cluster]:
    """Join the cluster whose head is at `address` and whose storage is at `location`."""
    storage = Storage(location)
    try:
        storage.filesystem.create_dir(str(storage.root))
    except OSError as error:
        raise MachineError(f"cluster.storage: cannot use {location} ({error})") from None
    with joined_ray(address):
        yield Cluster(storage)


def _train_on_node(
    storage: Storage,
    manifest: Manifest,
    version: str,
    job: Job,
    until_epoch: int | None,
    device: torch.device,
) -> Iterator[Progress]:
    """Download a job's files to this node, and return its training, which saves to the storage."""
    if exact_version() != version:  # this node joined after the others were checked
        raise MachineError(f"{socket.gethostname()} has yoloforge {exact_version()}, not {version}")
    job = storage.download(job, manifest)
    return train(job, device, until_epoch, storage.checkpoint_store(job))
