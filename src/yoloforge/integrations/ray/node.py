"""Runs a node of a cluster: `ray start`, with the settings of a private Ray and no API server."""

import io
import os
import signal
import time
from contextlib import redirect_stdout, suppress

import psutil
import ray
from ray.scripts.scripts import start

from yoloforge.errors import MachineError
from yoloforge.integrations.ray.reaper import reaper
from yoloforge.integrations.ray.runtime import OBJECT_STORE_BYTES, ray_settings, wait_for_head
from yoloforge.training.devices import announced_gpus
from yoloforge.utils import console
from yoloforge.utils.gpus import Gpus
from yoloforge.utils.processes import environment

_HEAD_START_TIMEOUT_S = 60
_STOP_TIMEOUT_S = 1
_POLL_S = 0.5


def run_node(head: str | None, ip: str | None, port: int, cpus: int | None) -> None:
    """Run a node until Ctrl-C or SIGTERM. It joins `head`, or without one is the head itself."""
    beyond_loopback = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
    with ray_settings(beyond_loopback), reaper() as marks:
        if os.environ["RAY_AUTH_MODE"] == "token" and not os.environ.get("RAY_AUTH_TOKEN"):
            raise MachineError(
                "set RAY_AUTH_TOKEN to one secret on every node, such as `openssl rand -hex 32` "
                "gives"
            )
        head = head and wait_for_head(head, _HEAD_START_TIMEOUT_S)
        gpus = Gpus() if cpus == 0 else announced_gpus()
        with environment(marks | gpus.environment):
            processes = _ray_start(_start_options(head, ip, port, cpus, len(gpus.usable)))
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # `ray_settings` restores it
        try:
            address = head or f"{ip or ray.util.get_node_ip_address()}:{port}"
            console.say(
                f"This node is up, and cluster.address is {address}. Press Ctrl-C to stop it."
            )
            _watch(processes)
        finally:
            _stop(processes)


def _start_options(
    head: str | None, ip: str | None, port: int, cpus: int | None, gpus: int
) -> list[str]:
    role = [f"--address={head}"] if head else ["--head", f"--port={port}", "--include-dashboard=0"]
    values = {
        "node-ip-address": ip,
        "object-store-memory": OBJECT_STORE_BYTES,
        "num-cpus": cpus,
        "num-gpus": gpus,
    }
    options = [f"--{name}={value}" for name, value in values.items() if value is not None]
    return [*role, *options, "--disable-usage-stats"]


def _ray_start(options: list[str]) -> list[psutil.Process]:
    """Run `ray start` without its page of advice, and return the processes that it started."""
    earlier = psutil.Process().children()
    try:
        with redirect_stdout(io.StringIO()):
            start.main(options, standalone_mode=False)
    except Exception as error:  # Ray raises plain `Exception`s, and click's
        raise MachineError(f"Ray could not start this node: {error}") from error
    return [process for process in psutil.Process().children() if process not in earlier]


def _watch(processes: list[psutil.Process]) -> None:
    """Raise as soon as one of the node's processes has ended."""
    while all(map(_is_alive, processes)):
        time.sleep(_POLL_S)
    raise MachineError("one of this node's Ray processes has ended; its logs are in /tmp/ray")


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _stop(processes: list[psutil.Process]) -> None:
    """Ask the raylet to leave the cluster, so that the head need not wait for it to time out."""
    for process in processes:
        with suppress(psutil.Error):
            if process.name() == "raylet":
                process.terminate()
                process.wait(_STOP_TIMEOUT_S)
