"""What each of several processes that run side by side gets of the cluster's nodes.

It follows from the nodes' sizes, and not from what is free, since a result depends on the number
of threads.
"""

from dataclasses import dataclass
from typing import NamedTuple

import ray
import torch

_TRIALS_AT_ONCE = 4


class NodeSize(NamedTuple):
    cpus: int
    gpus: int


@dataclass(frozen=True)
class WorkerResources:
    cpus: float
    gpus: float

    @classmethod
    def of(cls, processes: int, nodes: list[NodeSize]) -> "WorkerResources":
        """The most whole cores with which they all fit, and a GPU if there are any."""
        most, gpus = max(node.cpus for node in nodes), min(1, nodes[0].gpus)
        shares = (cls(cpus, gpus) for cpus in range(most, 0, -1))
        crowded = cls(100 * most // processes / 100, gpus)
        return next((share for share in shares if share.places(nodes) >= processes), crowded)

    @classmethod
    def of_trial(cls, per_gpu: int, nodes: list[NodeSize]) -> "WorkerResources":
        def on(node: NodeSize) -> WorkerResources:
            trials = node.gpus * per_gpu or min(node.cpus, _TRIALS_AT_ONCE)
            gpus = 10_000 // per_gpu / 10_000 if node.gpus else 0  # Ray's precision
            return cls(node.cpus // trials or 100 * node.cpus // trials / 100, gpus)

        return min(map(on, nodes), key=lambda share: share.cpus)

    def places(self, nodes: list[NodeSize]) -> int:
        """How many such shares these nodes hold."""
        wanted = self.cpus, self.gpus
        return sum(
            min(int(has / needs + 1e-9) for has, needs in zip(node, wanted, strict=True) if needs)
            for node in nodes
        )

    @property
    def resources(self) -> dict[str, float]:
        return {"CPU": self.cpus, "GPU": self.gpus}

    def claim_threads(self) -> None:
        """Ray leaves each process with one thread."""
        torch.set_num_threads(max(1, int(self.cpus)))


def working_nodes(*, with_gpus: bool = True) -> list[NodeSize]:
    """Where some have GPUs, only those count."""
    resources = (node["Resources"] for node in ray.nodes() if node["Alive"])
    nodes = [
        NodeSize(int(own["CPU"]), int(own.get("GPU", 0)) if with_gpus else 0)
        for own in resources
        if own.get("CPU")
    ]
    return [node for node in nodes if node.gpus] or nodes
