"""Joins a cluster, or starts a private Ray that contacts nobody and listens only on loopback."""

import faulthandler
import logging
import os
import resource
import secrets
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import joblib
import psutil
import ray

from yoloforge.errors import MachineError
from yoloforge.integrations.ray import internals
from yoloforge.integrations.ray.reaper import reaper
from yoloforge.training.devices import announced_gpus
from yoloforge.utils.processes import end_when, environment

_SETTINGS = {
    "MALLOC_ARENA_MAX": "1",  # workers train in a thread, and `devices.prepare` tunes the main heap
    "RAY_AIR_NEW_OUTPUT": "0",  # the new output prints a banner even when told to be silent
    "RAY_AUTH_MODE": "token",  # without it, any user of this machine could run code through Ray
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite the name, selects loopback on Linux too
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # a process, for clouds that take machines back
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",  # the end of a run goes unnoticed for this long
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",  # at Ray's 15, any other busy program starves the workers
    "TRAIN_ENABLE_SHARE_CUDA_VISIBLE_DEVICES": "1",  # NCCL is quickest where it sees every GPU
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
}
_MAX_IDLE_PROCESSES = 4
"""Ray starts one idle process for each core, or none. Each takes over 100 MB."""
_LOCAL_SETTINGS = {
    # The idle processes that Ray starts then import this while Train's controller does.
    "RAY_preload_python_modules": "ray.train",
    "RAY_num_workers_soft_limit": str(_MAX_IDLE_PROCESSES),  # keeps them once the cores are booked
    # Only the API server reads metrics and task events.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
}
_NO_IDLE_PROCESSES = {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
_QUIET_LOGGERS = {
    "ray": logging.ERROR,
    "ray.tune": logging.CRITICAL,  # Tune logs a traceback for each failed trial
}

OBJECT_STORE_BYTES = 128 * 2**20
"""The size of Ray's object store, which holds only settings. Pixels go through the cache."""
_CONNECT_TIMEOUT_S = 5
_UNWIND_TIMEOUT_S = 10
_NODE_DIED = "this machine's Ray node has died; run again to go on"


@contextmanager
def ray_settings(defaults: Mapping[str, str] | None = None) -> Iterator[None]:
    """Configure Ray for a block, without its API server, and then restore this process's settings.

    `defaults` are further environment variables. A variable that the user has set keeps its value.
    """
    variables = {**_SETTINGS, **(defaults or {})}
    unset = {name: value for name, value in variables.items() if name not in os.environ}
    try:
        with (
            environment(unset),
            _process_settings_restored(),
            internals.environment_reread(),
            internals.without_api_server(),
        ):
            yield
    finally:
        internals.forget_credentials()


@contextmanager
def _process_settings_restored() -> Iterator[None]:
    """Undo, after the block, what starting Ray changes in this process besides its environment."""
    with ExitStack() as restore:
        restore.callback(setattr, sys, "excepthook", sys.excepthook)
        open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        restore.callback(resource.setrlimit, resource.RLIMIT_NOFILE, open_files)
        if not faulthandler.is_enabled():
            restore.callback(faulthandler.disable)
        on_sigterm = signal.getsignal(signal.SIGTERM)
        if on_sigterm is not None and _is_main_thread():
            restore.callback(signal.signal, signal.SIGTERM, on_sigterm)
        for logger in map(logging.getLogger, _QUIET_LOGGERS):
            restore.callback(logger.setLevel, logger.level)
        yield


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def local_ray(gpus: int | None = None) -> Iterator[None]:
    """Run a private Ray on this machine for a block.

    `gpus` overrides the number of usable GPUs that Ray is told of.
    """
    _require_no_ray()
    local_gpus = announced_gpus()
    cpus = joblib.cpu_count()  # heeds both a container's quota and `taskset`
    settings = _LOCAL_SETTINGS | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
    if cpus > _MAX_IDLE_PROCESSES:
        settings |= _NO_IDLE_PROCESSES
    with ray_settings(settings), reaper() as marks:
        with environment(marks | local_gpus.environment), internals.without_monitors():
            _init(
                "local",
                num_cpus=cpus,
                num_gpus=len(local_gpus.usable) if gpus is None else gpus,
                object_store_memory=OBJECT_STORE_BYTES,
                include_dashboard=False,
            )
        with _connection():
            yield


@contextmanager
def joined_ray(address: str) -> Iterator[None]:
    """Connect to the cluster whose head is at `address` for a block."""
    _require_no_ray()
    head = wait_for_head(address)
    if not any(process.info["name"] == "raylet" for process in psutil.process_iter(["name"])):
        raise MachineError(
            "cluster.address: this machine is no node of the cluster; run on its head, or first "
            f"join with: yoloforge node --join {address} --cpus 0"
        )
    with ray_settings():
        try:
            _init(head)
        except ray.exceptions.AuthenticationError:
            raise MachineError(
                f"Ray at {address} wants its token; set RAY_AUTH_TOKEN to the head's secret"
            ) from None
        except (RuntimeError, ConnectionError, ray.exceptions.RayError) as error:
            raise MachineError(f"cluster.address: Ray at {address} refuses: {error}") from None
        with _connection():
            yield


def wait_for_head(address: str, timeout_s: float = 0) -> str:
    """Return `address` with its host resolved, once the head accepts a connection.

    Ray itself would retry an unreachable address for 15 minutes.
    """
    host, _, port = address.rpartition(":")
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            ip = socket.gethostbyname(host)
            socket.create_connection((ip, int(port)), _CONNECT_TIMEOUT_S).close()
        except (OSError, ValueError, OverflowError) as error:
            if time.monotonic() >= deadline or not isinstance(error, OSError):
                raise MachineError(
                    f"nothing answers at {address} ({error}); check the head's host:port"
                ) from None
            time.sleep(1)
        else:
            return f"{ip}:{int(port)}"


def _require_no_ray() -> None:
    if ray.is_initialized():
        raise MachineError("this process is connected to a Ray already; call ray.shutdown() first")


def _init(address: str, **options: Any) -> None:
    """Start or join Ray, and leave nothing half connected if that fails or is interrupted."""
    try:
        with _first_interrupt_deferred():
            ray.init(address, log_to_driver=False, logging_level=_QUIET_LOGGERS["ray"], **options)
    except BaseException:
        ray.shutdown()
        raise
    for name, level in _QUIET_LOGGERS.items():
        logging.getLogger(name).setLevel(level)


@contextmanager
def _first_interrupt_deferred() -> Iterator[None]:
    """Hold one Ctrl-C back until the block has ended. A second takes effect at once.

    An interrupted `ray.init` can leave state that makes the next one abort the process.
    """
    handler = signal.getsignal(signal.SIGINT)
    if not (_is_main_thread() and callable(handler)):
        yield
        return
    interrupted = threading.Event()

    def defer(*_: object) -> None:
        interrupted.set()
        signal.signal(signal.SIGINT, handler)

    signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if interrupted.is_set():
        signal.raise_signal(signal.SIGINT)


@contextmanager
def _connection() -> Iterator[None]:
    """Shut Ray down after the block, and end the block with an error if this machine's node dies.

    Ray would leave the block waiting for ever, so it is interrupted as if by Ctrl-C. Only if that
    has no effect is the program ended.
    """
    died = threading.Event()
    left = threading.Event()
    can_interrupt = _is_main_thread()

    def is_stuck() -> bool:
        # The raylet never writes to a connection that has not registered, so this is its end.
        if not select.select([raylet], [], [], 0)[0] or left.is_set():
            return False
        died.set()
        if can_interrupt:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        return not left.wait(_UNWIND_TIMEOUT_S)

    with ExitStack() as cleanup:
        cleanup.callback(ray.shutdown)
        raylet = cleanup.enter_context(socket.socket(socket.AF_UNIX))
        raylet.connect(_raylet_socket_path())
        watcher = end_when(is_stuck, _NODE_DIED, unless=left)
        cleanup.callback(watcher.join)
        cleanup.callback(left.set)
        try:
            yield
        except KeyboardInterrupt:
            if died.is_set():
                raise MachineError(_NODE_DIED) from None
            raise


def _raylet_socket_path() -> str:
    node_id = ray.get_runtime_context().get_node_id()
    (node,) = (node for node in ray.nodes() if node["NodeID"] == node_id)
    return node["RayletSocketName"]
