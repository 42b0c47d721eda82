"""A node of a cluster: `ray start`, with the settings of our own Ray."""

import os
from unittest import mock

import ray
from ray.autoscaler._private.cli_logger import cli_logger
from ray.scripts.scripts import start

from yoloforge.errors import MachineError
from yoloforge.integrations.ray.reaper import reaped
from yoloforge.integrations.ray.runtime import OBJECT_STORE_BYTES, wait_for_head, without_api_server
from yoloforge.training.devices import announced_gpus
from yoloforge.utils import console
from yoloforge.utils.gpus import Gpus

_HEAD_STARTS_S = 60


def run_node(head: str | None, ip: str | None, port: int, cpus: int | None) -> None:
    """Until it is stopped. With no head to join, it is the head."""
    if os.environ["RAY_AUTH_MODE"] == "token" and not os.environ.get("RAY_AUTH_TOKEN"):
        raise MachineError(
            "set RAY_AUTH_TOKEN to one secret on every node, such as `openssl rand -hex 32` gives"
        )
    head = head and wait_for_head(head, _HEAD_STARTS_S)
    role = [f"--address={head}"] if head else ["--head", f"--port={port}", "--include-dashboard=0"]
    sizes = {"node-ip-address": ip, "object-store-memory": OBJECT_STORE_BYTES}
    gpus = Gpus() if cpus == 0 else announced_gpus()
    sizes |= {"num-cpus": cpus, "num-gpus": len(gpus.usable)}
    os.environ.update(gpus.environment)
    options = [f"--{name}={value}" for name, value in sizes.items() if value is not None]

    def tell(message: str, _level_str: str = "INFO", **_: object) -> None:
        """In place of Ray's page of advice."""
        if _level_str in ("ERR", "PANIC"):
            console.complain(message)
        elif "--block" in message:
            whole = head or f"{ip or ray.util.get_node_ip_address()}:{port}"
            console.say(
                f"This node is up, and cluster.address is {whole}. Press Ctrl-C to stop it."
            )

    with reaped(), without_api_server(), mock.patch.object(cli_logger, "_print", tell):
        start.main([*role, *options, "--block", "--disable-usage-stats"])
