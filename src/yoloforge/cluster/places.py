"""Where jobs are trained: on this machine, or on a cluster. The rest need not know which."""

import secrets
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import ray
import torch
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from yoloforge import console
from yoloforge.cluster.runtime import joined_ray, local_ray
from yoloforge.cluster.shares import Share, working_nodes
from yoloforge.cluster.storage import Manifest, Storage
from yoloforge.config import ClusterParams
from yoloforge.errors import MachineError, ParamsError, listing
from yoloforge.training.checkpoint import Checkpoint
from yoloforge.training.job import Job
from yoloforge.training.loop import Progress, train
from yoloforge.version import exact_version

Work = Callable[[torch.device], Iterator[Progress]]
"""What a worker runs."""


class Scratch(NamedTuple):
    run_config: dict[str, Any]
    """Ray's, which must have a folder that all workers see."""
    meeting_file: Path | None
    """Where the workers are on one machine."""


class Place:
    """This machine, whose workers read the project's own files and write to its cache."""

    def __init__(self) -> None:
        self.nodes = working_nodes()
        """As they were at the start, so that losing one changes nobody's share."""

    def share(self, workers: int) -> Share:
        if 0 < (gpus := sum(node.gpus for node in self.nodes)) < workers:
            raise ParamsError(
                f"train.workers is {workers}, but each needs a GPU and there are {gpus}"
            )
        return Share.of(workers, self.nodes)

    def work(self, job: Job, until_epoch: int | None = None) -> Work:
        job.decode_images()  # here, where it can show its progress
        return partial(train, job, until_epoch=until_epoch)

    def collect(self, job: Job) -> Checkpoint:
        """The job's latest checkpoint, which is then in the project's cache."""
        return job.checkpoints.latest()

    def tidy(self, job: Job) -> None:
        """Once it is collected, and no worker has it."""

    @contextmanager
    def launch(self, share: Share, processes: int) -> Iterator[Scratch]:
        """Around each start of workers."""
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            yield Scratch({"storage_path": folder}, Path(folder, "meeting"))


class Cluster(Place):
    """Its workers see only the storage."""

    def __init__(self, storage: Storage) -> None:
        super().__init__()
        self._storage = storage
        if not self.nodes:
            raise MachineError("cluster.address: the cluster has no node with a CPU; start one")

    def share(self, workers: int) -> Share:
        if (share := super().share(workers)).cpus < 1:
            cpus = sum(node.cpus for node in self.nodes)
            raise ParamsError(
                f"train.workers is {workers}, but each needs a CPU and the cluster has {cpus}"
            )
        return share

    def work(self, job: Job, until_epoch: int | None = None) -> Work:
        manifest, shelf = self._storage.send(job), self._storage.shelf(job)
        if job.checkpoints.saved_steps() > shelf.saved_steps():
            shelf.put(job.checkpoints.latest())
        return partial(_on_node, self._storage, manifest, exact_version(), job, until_epoch)

    def collect(self, job: Job) -> Checkpoint:
        ours, shelf = job.checkpoints.latest(), self._storage.shelf(job)
        if shelf.saved_steps() <= ours.steps or (theirs := shelf.latest()).steps <= ours.steps:
            return ours
        job.checkpoints.put(theirs)
        return theirs

    def tidy(self, job: Job) -> None:
        self._storage.remove(self._storage.shelf(job).folder)

    @contextmanager
    def launch(self, share: Share, processes: int) -> Iterator[Scratch]:
        storage = self._storage
        folder = storage.root / "ray" / secrets.token_hex(8)
        try:
            storage.write(mark := folder / "mark", b"")
            if faults := _faults_of_nodes(storage.location, str(mark)):
                raise MachineError(f"these nodes cannot take part:{listing(faults)}")
            if share.places(working_nodes()) < processes:
                console.warn("the cluster has lost a node; waiting for another to join")
            yield Scratch({"storage_path": str(folder), "storage_filesystem": storage.system}, None)
        finally:
            storage.remove(folder)


@contextmanager
def place_for(params: ClusterParams) -> Iterator[Place]:
    if not (params.address and params.storage):
        with local_ray():
            yield Place()
        return
    storage = Storage(params.storage)
    try:
        storage.system.create_dir(str(storage.root))
    except OSError as error:
        raise MachineError(f"cluster.storage: cannot use {params.storage} ({error})") from None
    with joined_ray(params.address):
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
    return train(job, device, until_epoch, storage.shelf(job))


def _faults_of_nodes(location: str, mark: str) -> list[str]:
    wanted = exact_version()

    def fault() -> str | None:
        """Ray sends it whole, so it runs where the package is missing or different."""
        try:
            from yoloforge.version import exact_version
        except ImportError:
            return f"has no yoloforge; install {wanted}"
        if exact_version() != wanted:
            return f"has yoloforge {exact_version()}; install {wanted}, as this machine has"
        from yoloforge.cluster.storage import Storage

        try:
            Storage(location).system.copy_file(mark, f"{mark}-{secrets.token_hex(4)}")
        except OSError as error:
            return f"cannot read and write cluster.storage ({error})"
        return None

    probe, faults = ray.remote(num_cpus=0, max_retries=0, max_calls=1)(fault), []
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    places = (NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes)
    answers = [probe.options(scheduling_strategy=place).remote() for place in places]
    for node, answer in zip(nodes, answers, strict=True):
        try:
            found = ray.get(answer)
        except ray.exceptions.RayTaskError as error:
            found = f"cannot load yoloforge ({error.cause!r})"
        except ray.exceptions.RayError:  # it has just died, and will take no part
            continue
        if found:
            faults.append(f"{node['NodeManagerAddress']} {found}")
    return faults
