"""Waits for a cluster to have the nodes that a job needs, where it can get them."""

import time

from ray.util import placement_group, remove_placement_group

from yoloforge.integrations.ray import internals
from yoloforge.integrations.ray.resources import WorkerResources, worker_nodes
from yoloforge.utils import console

_POLL_S = 0.5
_AUTOSCALER_TIMEOUT_S = 20
"""How long an autoscaler gets to start a node, before it is taken to have none of that kind.

It looks at the requests every five seconds.
"""


def wait_for_nodes(workers: int) -> None:
    """Wait for one node that takes work, and for as many more as the cluster gives for `workers`.

    An autoscaler does not say which nodes it could start, so it is asked for GPUs, then for cores.
    """
    for resources in (WorkerResources(cpus=1, gpus=1), WorkerResources(cpus=1, gpus=0)):
        if not _has_room(resources, workers) and internals.has_autoscaler():
            _request_nodes(resources, workers)
        if any(node.gpus for node in worker_nodes()):
            break
    if not worker_nodes():
        console.warn("the cluster has no node that takes work; waiting for one to join")
    while not worker_nodes():
        time.sleep(_POLL_S)


def _request_nodes(resources: WorkerResources, workers: int) -> None:
    """Ask the autoscaler for room for the workers, and wait while it starts nodes.

    The request is a placement group, since `request_resources` would outlive this program.
    """
    bundle = {name: amount for name, amount in resources.bundle.items() if amount}
    request = placement_group([bundle] * workers)
    deadline = time.monotonic() + _AUTOSCALER_TIMEOUT_S
    title = f"Asking the cluster's autoscaler for {'GPUs' if resources.gpus else 'cores'}:"
    try:
        with console.ProgressBar(title, workers) as bar:
            while not _has_room(resources, workers) and time.monotonic() < deadline:
                note = ""
                if internals.has_pending_nodes():
                    note = "a node is starting"
                    deadline = time.monotonic() + _AUTOSCALER_TIMEOUT_S
                bar.show(resources.capacity(worker_nodes()), note)
                time.sleep(_POLL_S)
                if not internals.has_autoscaler():
                    break
    finally:
        remove_placement_group(request)


def _has_room(resources: WorkerResources, workers: int) -> bool:
    return resources.capacity(worker_nodes()) >= workers
