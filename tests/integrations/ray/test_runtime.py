import faulthandler
import logging
import os
import resource
import signal
import sys
import time

import psutil
import pytest
import ray

from yoloforge.errors import MachineError
from yoloforge.integrations.ray.executors import Executor
from yoloforge.integrations.ray.runtime import local_ray, ray_settings
from yoloforge.integrations.ray.workers import run_on_workers


def process_settings():
    return {
        "environment": dict(os.environ),
        "sigterm": signal.getsignal(signal.SIGTERM),
        "sigint": signal.getsignal(signal.SIGINT),
        "excepthook": sys.excepthook,
        "faulthandler": faulthandler.is_enabled(),
        "open files": resource.getrlimit(resource.RLIMIT_NOFILE),
        "levels": [logging.getLogger(name).level for name in ("", "ray", "ray.tune")],
    }


@pytest.fixture
def interruptible():
    """Let SIGINT raise KeyboardInterrupt, even where the tests run as a background job."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_a_users_own_setting_wins(monkeypatch):
    monkeypatch.setenv("MALLOC_ARENA_MAX", "7")
    monkeypatch.delenv("RAY_AUTH_MODE", raising=False)
    with ray_settings():
        assert os.environ["MALLOC_ARENA_MAX"] == "7"
        assert os.environ["RAY_AUTH_MODE"] == "token"
    assert "RAY_AUTH_MODE" not in os.environ


@pytest.mark.usefixtures("interruptible")
def test_ctrl_c_lets_ray_finish_starting_and_then_shuts_it_down(monkeypatch):
    calls = []

    def interrupted_init(*_, **__):
        signal.raise_signal(signal.SIGINT)
        calls.append("init")

    monkeypatch.setattr(ray, "init", interrupted_init)
    monkeypatch.setattr(ray, "shutdown", lambda: calls.append("shutdown"))
    with pytest.raises(KeyboardInterrupt), local_ray(gpus=0):
        calls.append("block")
    assert calls == ["init", "shutdown"]


@pytest.mark.usefixtures("interruptible")
def test_a_dead_node_raises_and_ray_starts_again_and_no_setting_stays_changed():
    def endless(device):
        while True:
            yield
            time.sleep(0.1)

    before = process_settings()
    earlier = psutil.Process().children()
    with pytest.raises(MachineError, match="Ray node has died"), local_ray(gpus=0):
        first_token = os.environ["RAY_AUTH_TOKEN"]
        children = [child for child in psutil.Process().children() if child not in earlier]
        (raylet,) = (child for child in children if child.name() == "raylet")
        progress = run_on_workers(endless, 1, Executor().worker_resources(1), Executor())
        next(progress)
        descendants = raylet.children(recursive=True)
        raylet.kill()
        try:
            list(progress)
        except ray.exceptions.RayError:  # Ray may notice first, and the workers would restart
            time.sleep(60)
    assert process_settings() == before
    assert not ray.is_initialized()
    psutil.wait_procs(children + descendants, timeout=5)
    alive = [process for process in children + descendants if process.is_running()]
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []

    with local_ray(gpus=0):
        token = ray.get(ray.remote(lambda: os.environ["RAY_AUTH_TOKEN"]).remote())
        assert token != first_token
    assert process_settings() == before
