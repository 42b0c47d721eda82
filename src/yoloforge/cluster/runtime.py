"""Starts a Ray of our own, which asks nobody anything and listens only on loopback."""

import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import joblib
import ray
import torch
from ray._private.node import Node

_SETTINGS = {
    "MALLOC_ARENA_MAX": "1",  # workers train in a thread, and `devices.prepare` tunes the main heap
    "RAY_AIR_NEW_OUTPUT": "0",  # the new output prints a banner even when told to be silent
    "RAY_AUTH_MODE": "token",  # or any user of this machine could run code through its ports
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # a process, for clouds that take machines back
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "TRAIN_ENABLE_SHARE_CUDA_VISIBLE_DEVICES": "1",  # NCCL is quickest where it sees every GPU
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
}
for _name, _value in _SETTINGS.items():
    os.environ.setdefault(_name, _value)

_TRIALS_AT_ONCE = 4
_OBJECT_STORE_BYTES = 128 * 2**20
"""Only settings and progress pass through Ray. Pixels are shared through the cache."""


@contextmanager
def local_ray(gpus: int | None = None) -> Iterator[None]:
    """`gpus` overrides the number that Ray is told of, which is otherwise what PyTorch can use."""
    # The API server asks cloud metadata addresses who we are, whatever the settings say.
    # Train and Tune do without it.
    with mock.patch.object(Node, "start_api_server"):
        ray.init(
            address="local",
            num_cpus=joblib.cpu_count(),  # heeds both a container's quota and `taskset`
            num_gpus=torch.cuda.device_count() if gpus is None else gpus,
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
        )
    try:
        yield
    finally:
        ray.shutdown()


@dataclass(frozen=True)
class Share:
    """What one of several processes that run side by side gets of the machine."""

    cpus: float
    gpus: float

    @classmethod
    def of(cls, processes: int) -> "Share":
        cpus, gpus = available()
        fraction = 100 * cpus // processes / 100  # where there are more processes than cores
        return cls(cpus=cpus // processes or fraction, gpus=min(1, gpus))

    @classmethod
    def of_trial(cls, per_gpu: int) -> "Share":
        """It follows from the machine alone, since a result depends on the number of threads."""
        cpus, gpus = available()
        if not gpus:
            return cls.of(min(cpus, _TRIALS_AT_ONCE))
        return cls(cls.of(gpus * per_gpu).cpus, gpus=10_000 // per_gpu / 10_000)  # Ray's precision

    @property
    def resources(self) -> dict[str, float]:
        return {"CPU": self.cpus, "GPU": self.gpus}

    def claim_threads(self) -> None:
        """Ray leaves each process with one thread."""
        torch.set_num_threads(max(1, int(self.cpus)))


def available() -> tuple[int, int]:
    """The cluster's CPUs and GPUs."""
    resources = ray.cluster_resources()
    return int(resources["CPU"]), int(resources.get("GPU", 0))
