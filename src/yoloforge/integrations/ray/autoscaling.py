"""Waits for a cluster to have the nodes that a job needs, where it can get them."""

import time

import ray
from ray._private.ray_constants import DEBUG_AUTOSCALING_STATUS
from ray.autoscaler._private.commands import debug_status
from ray.experimental.internal_kv import _internal_kv_get
from ray.util import placement_group, remove_placement_group

from yoloforge.integrations.ray.resources import WorkerResources, working_nodes
from yoloforge.utils import console

_POLL_S = 0.5
_ANSWER_S = 20
"""An autoscaler looks every five seconds. One that has started nothing by now has no such node."""


def wait_for_nodes(processes: int) -> None:
    """Returns once the cluster has a node that takes work, and all that it will give of the rest.

    An autoscaler does not say which nodes it could start, so it is asked for GPUs, then for cores.
    """
    for share in (WorkerResources(cpus=1, gpus=1), WorkerResources(cpus=1, gpus=0)):
        if not _has_room(share, processes) and _may_grow():
            _ask_for(share, processes)
        if any(node.gpus for node in working_nodes()):
            break
    if not working_nodes():
        console.warn("the cluster has no node that takes work; waiting for one to join")
    while not working_nodes():
        time.sleep(_POLL_S)


def _ask_for(share: WorkerResources, processes: int) -> None:
    """Asks for nodes by a placement group, as `request_resources` would outlive this program."""
    bundle = {name: amount for name, amount in share.resources.items() if amount}
    request, asked_at = placement_group([bundle] * processes), time.monotonic()
    title = f"Asking the cluster's autoscaler for {'GPUs' if share.gpus else 'cores'}:"
    try:
        with console.ProgressBar(title, processes) as bar:
            while not _has_room(share, processes) and time.monotonic() - asked_at < _ANSWER_S:
                if is_starting := _is_starting_nodes():
                    asked_at = time.monotonic()
                bar.show(share.places(working_nodes()), "a node is starting" * is_starting)
                time.sleep(_POLL_S)
                if not _may_grow():
                    break
    finally:
        remove_placement_group(request)


def _has_room(share: WorkerResources, processes: int) -> bool:
    return share.places(working_nodes()) >= processes


def _may_grow() -> bool:
    """Without an autoscaler, Ray's status names each node's type after the node's id."""
    status = _status()
    return not any(f"node_{node['NodeID']}" in status for node in ray.nodes())


def _is_starting_nodes() -> bool:
    status = _status()
    return "Pending:" in status and "(no pending nodes)" not in status


def _status() -> str:
    """What `ray status` prints, which is the same for both of Ray's autoscalers."""
    report = _internal_kv_get(DEBUG_AUTOSCALING_STATUS)
    return debug_status(report, b"", address=ray.get_runtime_context().gcs_address)
