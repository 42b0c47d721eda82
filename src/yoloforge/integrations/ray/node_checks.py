"""Checks the nodes of a cluster, by running a function on each."""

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


def refuse_unfit_nodes(location: str, probe_file: str) -> None:
    """Raise unless every node has this yoloforge, and can copy `probe_file` in the storage."""
    wanted = exact_version()

    def find_fault() -> str | None:
        """Return what is wrong with this node, if anything.

        Ray sends a nested function whole, so it runs where the package is missing or different.
        """
        try:
            from yoloforge.integrations.ray.version import exact_version
        except ImportError:
            return f"has no yoloforge; install {wanted}"
        if exact_version() != wanted:
            return f"has yoloforge {exact_version()}; install {wanted}, as this machine has"
        from yoloforge.integrations.ray.storage import Storage

        copy = f"{probe_file}-{secrets.token_hex(4)}"
        try:
            Storage(location).filesystem.copy_file(probe_file, copy)
        except OSError as error:
            return f"cannot read and write cluster.storage ({error})"
        return None

    answers = _run_on_each_node(find_fault, "CPU")
    _refuse([f"{_address(node)} {fault}" for node, fault in answers if fault])


def gpus_are_usable() -> bool:
    """Return whether the nodes' GPUs work, and raise if only some do.

    `ray start` also lists GPUs that do not work, and Ray could not be kept from assigning those.
    """
    answers = list(_run_on_each_node(find_gpus, "GPU"))
    faults = [
        f"{_address(node)}: {'; '.join(gpus.faults) or 'PyTorch sees fewer GPUs than Ray lists'}"
        for node, gpus in answers
        if gpus.faults or len(gpus.usable) < node["Resources"]["GPU"]
    ]
    if any(gpus.usable for _, gpus in answers):
        _refuse([f"{fault}; start it with `yoloforge node`" for fault in faults])
        return True
    if faults:
        console.warn(f"{faults[0]}; the cluster's CPUs are used instead")
    return False


def cluster_hardware(cores: int, *, with_gpus: bool) -> Hardware:
    """Return the hardware of all nodes together: their GPUs, or without any their processors."""
    nodes = [
        hardware for _, hardware in _run_on_each_node(Hardware.here, "GPU" if with_gpus else "CPU")
    ]
    gpus = tuple(gpu for node in nodes for gpu in node.gpus if with_gpus)
    return Hardware(cores, gpus, all(node.has_bfloat16 for node in nodes))


def _run_on_each_node(function: Callable[[], T], resource: str) -> Iterator[tuple[RayNode, T]]:
    """Run a function on each node that takes work and has `resource`, and yield the results."""
    nodes = [n for n in ray.nodes() if n["Alive"] and {"CPU", resource} <= n["Resources"].keys()]
    task = ray.remote(num_cpus=0, max_retries=0, max_calls=1)(lambda: function())
    strategies = (NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes)
    answers = [task.options(scheduling_strategy=strategy).remote() for strategy in strategies]
    for node, answer in zip(nodes, answers, strict=True):
        try:
            yield node, ray.get(answer)
        except ray.exceptions.RayTaskError as error:
            _refuse([f"{_address(node)} cannot load yoloforge ({error.cause!r})"])
        except ray.exceptions.RayError:  # the node has just died, and will take no part
            continue


def _address(node: RayNode) -> str:
    return node["NodeManagerAddress"]


def _refuse(faults: list[str]) -> None:
    if faults:
        raise MachineError(f"these nodes cannot take part:{listing(faults)}")
