"""Divides the cores and GPUs of a cluster's nodes among workers or trials.

The division follows from the nodes' sizes, and not from what is free, since a result depends on
the number of threads.
"""

from dataclasses import dataclass
from typing import NamedTuple

import ray
import torch

_CPU_TRIALS_PER_NODE = 4
_GPU_PRECISION = 10_000
"""The number of parts into which Ray can divide a GPU."""


class NodeSize(NamedTuple):
    cpus: int
    gpus: int


@dataclass(frozen=True)
class WorkerResources:
    """The cores and GPUs that one worker or one trial gets."""

    cpus: float
    gpus: float

    @classmethod
    def for_workers(cls, workers: int, nodes: list[NodeSize]) -> "WorkerResources":
        """Return the most whole cores with which all workers fit, and a GPU if there are any.

        Where there are more workers than cores, each gets a fraction of one.
        """
        most_cpus = max(node.cpus for node in nodes)
        gpus = min(1, nodes[0].gpus)
        for cpus in range(most_cpus, 0, -1):
            if cls(cpus, gpus).capacity(nodes) >= workers:
                return cls(cpus, gpus)
        return cls(_core_fraction(most_cpus, workers), gpus)

    @classmethod
    def for_trials(cls, per_gpu: int, nodes: list[NodeSize]) -> "WorkerResources":
        """Return what lets every node run `per_gpu` trials on each GPU, or up to four on CPUs."""

        def on_node(node: NodeSize) -> WorkerResources:
            trials = node.gpus * per_gpu or min(node.cpus, _CPU_TRIALS_PER_NODE)
            gpus = _GPU_PRECISION // per_gpu / _GPU_PRECISION if node.gpus else 0
            return cls(node.cpus // trials or _core_fraction(node.cpus, trials), gpus)

        return min(map(on_node, nodes), key=lambda resources: resources.cpus)

    def capacity(self, nodes: list[NodeSize]) -> int:
        """Return how many workers with these resources the nodes hold."""
        needs = self.cpus, self.gpus
        return sum(
            min(int(has / need + 1e-9) for has, need in zip(node, needs, strict=True) if need)
            for node in nodes
        )

    @property
    def bundle(self) -> dict[str, float]:
        """The resources under Ray's names."""
        return {"CPU": self.cpus, "GPU": self.gpus}

    @property
    def device_type(self) -> str:
        """The type of device to train on. Only GPUs that run a kernel are ever assigned."""
        return "cuda" if self.gpus else "cpu"

    def set_torch_threads(self) -> None:
        """Give PyTorch a thread for each core, where Ray would leave it one in all."""
        torch.set_num_threads(max(1, int(self.cpus)))


def _core_fraction(cpus: int, workers: int) -> float:
    """Return each worker's part of the cores, rounded down to a hundredth."""
    return 100 * cpus // workers / 100


def worker_nodes(*, with_gpus: bool = True) -> list[NodeSize]:
    """Return the sizes of the live nodes that take work. Where some have GPUs, only those do."""
    offers = (node["Resources"] for node in ray.nodes() if node["Alive"])
    nodes = [
        NodeSize(int(offer["CPU"]), int(offer.get("GPU", 0)) if with_gpus else 0)
        for offer in offers
        if offer.get("CPU")
    ]
    return [node for node in nodes if node.gpus] or nodes
