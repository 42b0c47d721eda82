"""Joins a cluster, or starts a Ray that asks nobody anything and listens only on loopback."""

import logging
import os
import secrets
import select
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

import joblib
import ray
from ray._private.node import Node
from ray._private.services import find_node_ids

from yoloforge.errors import MachineError
from yoloforge.integrations.ray.reaper import reaped
from yoloforge.training.devices import announced_gpus
from yoloforge.utils.processes import end_when

_SETTINGS = {
    "MALLOC_ARENA_MAX": "1",  # workers train in a thread, and `devices.prepare` tunes the main heap
    "RAY_AIR_NEW_OUTPUT": "0",  # the new output prints a banner even when told to be silent
    "RAY_AUTH_MODE": "token",  # or any user of this machine could run code through its ports
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # a process, for clouds that take machines back
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_worker_niceness": "0",  # at Ray's 15, any other busy program starves the workers
    "TRAIN_ENABLE_SHARE_CUDA_VISIBLE_DEVICES": "1",  # NCCL is quickest where it sees every GPU
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
}
for _name, _value in _SETTINGS.items():
    os.environ.setdefault(_name, _value)

OBJECT_STORE_BYTES = 128 * 2**20
"""Only settings and progress pass through Ray. Pixels are shared through the cache."""
_ANSWER_S = 5


def without_api_server() -> AbstractContextManager[object]:
    """It asks cloud metadata addresses who we are, whatever the settings say.

    Train and Tune do without it.
    """
    return mock.patch.object(Node, "start_api_server")


@contextmanager
def local_ray(gpus: int | None = None) -> Iterator[None]:
    """`gpus` overrides the number of usable GPUs that Ray is told of."""
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    found = announced_gpus()
    with reaped():
        with mock.patch.dict(os.environ, found.environment):
            _start(
                "local",
                num_cpus=joblib.cpu_count(),  # heeds both a container's quota and `taskset`
                num_gpus=len(found.usable) if gpus is None else gpus,
                object_store_memory=OBJECT_STORE_BYTES,
                include_dashboard=False,
            )
        with _while_our_node_lives():
            yield


def wait_for_head(address: str, patience_s: float = 0) -> str:
    """With its host as a number. Ray would go on trying for a quarter of an hour."""
    (host, _, port), deadline = address.rpartition(":"), time.monotonic() + patience_s
    while True:
        try:
            found = socket.gethostbyname(host), int(port)
            socket.create_connection(found, _ANSWER_S).close()
        except (OSError, ValueError, OverflowError) as error:
            if time.monotonic() >= deadline or not isinstance(error, OSError):
                raise MachineError(
                    f"nothing answers at {address} ({error}); check the head's host:port"
                ) from None
            time.sleep(1)
        else:
            return "{}:{}".format(*found)


@contextmanager
def joined_ray(address: str) -> Iterator[None]:
    head = wait_for_head(address)
    if not find_node_ids():
        raise MachineError(
            "cluster.address: this machine is no node of the cluster; run on its head, or first "
            f"join with: yoloforge node --join {address} --cpus 0"
        )
    try:
        _start(head)
    except ray.exceptions.AuthenticationError:
        raise MachineError(
            f"Ray at {address} wants its token; set RAY_AUTH_TOKEN to the head's secret"
        ) from None
    except (RuntimeError, ConnectionError, ray.exceptions.RayError) as error:
        raise MachineError(f"cluster.address: Ray at {address} refuses: {error}") from None
    with _while_our_node_lives():
        yield


def _start(address: str, **settings: Any) -> None:
    """Ray would print pages of a dead node's log. What matters of it reaches us as an error."""
    with without_api_server(), mock.patch("ray._private.worker.listen_error_messages"):
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **settings)


@contextmanager
def _while_our_node_lives() -> Iterator[None]:
    """Ends the program if its own node dies, since Ray would leave it waiting for ever.

    The node never writes to a connection that has not registered, so all that can come is its end.
    """
    own_id, leaving = ray.get_runtime_context().get_node_id(), threading.Event()
    (node,) = (node for node in ray.nodes() if node["NodeID"] == own_id)
    raylet = socket.socket(socket.AF_UNIX)
    raylet.connect(node["RayletSocketName"])
    complaint = "this machine's Ray node has died; run again to go on"
    watcher = end_when(lambda: select.select([raylet], [], [], 0)[0], complaint, unless=leaving)
    try:
        yield
    finally:
        leaving.set()
        watcher.join()
        raylet.close()
        ray.shutdown()
