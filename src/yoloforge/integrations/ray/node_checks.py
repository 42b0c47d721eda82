"""What the nodes of a cluster are, found out by running a function on each."""

import secrets
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from yoloforge.errors import MachineError, listing
from yoloforge.integrations.ray.version import exact_version
from yoloforge.training.devices import Hardware
from yoloforge.utils import console
from yoloforge.utils.gpus import find_gpus

T = TypeVar("T")
RayNode = dict[str, Any]
"""An entry of `ray.nodes()`."""


def refuse_unfit_nodes(location: str, mark: str) -> None:
    """Each needs this yoloforge, and must be able to copy the file `mark` in the storage."""
    wanted = exact_version()

    def fault() -> str | None:
        """Ray sends it whole, so it runs where the package is missing or different."""
        try:
            from yoloforge.integrations.ray.version import exact_version
        except ImportError:
            return f"has no yoloforge; install {wanted}"
        if exact_version() != wanted:
            return f"has yoloforge {exact_version()}; install {wanted}, as this machine has"
        from yoloforge.integrations.ray.storage import Storage

        try:
            Storage(location).system.copy_file(mark, f"{mark}-{secrets.token_hex(4)}")
        except OSError as error:
            return f"cannot read and write cluster.storage ({error})"
        return None

    _refuse([f"{_address(node)} {found}" for node, found in _on_each(fault, "CPU") if found])


def gpus_are_usable() -> bool:
    """Whether the nodes' GPUs work. `ray start` lists those that do not, too."""
    answers = list(_on_each(find_gpus, "GPU"))
    faults = [
        f"{_address(node)}: {'; '.join(gpus.faults) or 'PyTorch sees fewer GPUs than Ray lists'}"
        for node, gpus in answers
        if gpus.faults or len(gpus.usable) < node["Resources"]["GPU"]
    ]
    if any(gpus.usable for _, gpus in answers):  # and Ray could not be kept off the others
        _refuse([f"{fault}; start it with `yoloforge node`" for fault in faults])
        return True
    if faults:
        console.warn(f"{faults[0]}; the cluster's CPUs are used instead")
    return False


def cluster_hardware(cores: int, *, with_gpus: bool) -> Hardware:
    """The GPUs of all nodes, or else whether all their processors have bfloat16."""
    nodes = [own for _, own in _on_each(Hardware.here, "GPU" if with_gpus else "CPU")]
    gpus = tuple(gpu for node in nodes for gpu in node.gpus if with_gpus)
    return Hardware(cores, gpus, all(node.has_bfloat16 for node in nodes))


def _on_each(function: Callable[[], T], resource: str) -> Iterator[tuple[RayNode, T]]:
    """Runs a function on each node that takes work and has this resource."""
    nodes = [n for n in ray.nodes() if n["Alive"] and {"CPU", resource} <= n["Resources"].keys()]
    task = ray.remote(num_cpus=0, max_retries=0, max_calls=1)(lambda: function())
    places = (NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes)
    answers = [task.options(scheduling_strategy=place).remote() for place in places]
    for node, answer in zip(nodes, answers, strict=True):
        try:
            yield node, ray.get(answer)
        except ray.exceptions.RayTaskError as error:
            _refuse([f"{_address(node)} cannot load yoloforge ({error.cause!r})"])
        except ray.exceptions.RayError:  # it has just died, and will take no part
            continue


def _address(node: RayNode) -> str:
    return node["NodeManagerAddress"]


def _refuse(faults: list[str]) -> None:
    if faults:
        raise MachineError(f"these nodes cannot take part:{listing(faults)}")
