"""Tests with Ray's own autoscaler, whose nodes are all on this machine. Its head takes no work."""

import os
import secrets
import signal
import subprocess
import sys

import psutil
import pytest
import ray
from support import easy_dataset, write, yoloforge

from yoloforge.config.loading import load_params
from yoloforge.errors import MachineError
from yoloforge.integrations.ray.runtime import OBJECT_STORE_BYTES, joined_ray, wait_for_head
from yoloforge.utils.processes import environment
from yoloforge.utils.servers import free_port

HEAD = """
import sys
from yoloforge.integrations.ray.reaper import reaper
from yoloforge.integrations.ray.runtime import ray_settings
from yoloforge.utils.processes import environment
from ray.scripts.scripts import start

with ray_settings(), reaper() as marks, environment(marks):
    start.main(["--head", "--block", "--num-cpus=0", "--include-dashboard=0", *sys.argv[1:]])
"""
DRIVER = """
import signal, sys, time, psutil
from yoloforge.errors import MachineError
from yoloforge.integrations.ray.runtime import joined_ray, ray

def init(*arguments, plain=ray.init, **options):
    plain(*arguments, **options)
    psutil.process_iter = lambda *_: []  # as where the node's process goes by another name

ray.init = init
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
try:
    with joined_ray(sys.argv[1]):
        print("joined", flush=True)
        time.sleep(60)
except MachineError as error:
    sys.exit(f"raised: {error}")
"""


def autoscaling_config(address):
    worker = {"CPU": 3, "GPU": 1, "object_store_memory": OBJECT_STORE_BYTES}
    return {
        "cluster_name": "test",
        "max_workers": 1,
        "provider": {
            "type": "fake_multinode",
            "gcs_address": address,
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "large": {"resources": worker, "node_config": {}, "min_workers": 0, "max_workers": 1},
        },
        "head_node_type": "ray.head.default",
        "upscaling_speed": 1,
        "idle_timeout_minutes": 5,
        "auth": {},
        "docker": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        "file_mounts_sync_continuously": False,
        **{f"{kind}_commands": [] for kind in ("initialization", "setup")},
        **{
            f"{role}_{kind}_commands": []
            for role in ("head", "worker")
            for kind in ("setup", "start_ray")
        },
    }


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    port = free_port()
    address = f"127.0.0.1:{port}"
    config = write(tmp_path_factory.mktemp("head") / "cluster.yaml", autoscaling_config(address))
    options = (
        f"--port={port}",
        f"--autoscaling-config={config}",
        f"--object-store-memory={OBJECT_STORE_BYTES}",
    )
    variables = {
        "RAY_FAKE_CLUSTER": "1",
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        "CUDA_VISIBLE_DEVICES": "9",
    }
    command = [sys.executable, "-uc", HEAD, *options]
    with (
        environment({"RAY_AUTH_TOKEN": secrets.token_hex(32)}),
        subprocess.Popen(
            command, env=os.environ | variables, stdout=subprocess.PIPE, text=True
        ) as process,
    ):
        try:
            assert any("--block" in line for line in process.stdout)
            yield wait_for_head(address), psutil.Process(process.pid)
        finally:
            process.kill()


def test_a_wrong_token_is_refused_and_leaves_nothing_connected(head):
    address, _ = head
    with (
        environment({"RAY_AUTH_TOKEN": "wrong"}),
        pytest.raises(MachineError, match="wants its token"),
        joined_ray(address),
    ):
        pass
    assert not ray.is_initialized()


def test_init_waits_for_a_node_and_fits_the_settings_to_what_it_can_use(head, tmp_path):
    data = easy_dataset(tmp_path / "data", {"train": 12, "val": 2, "test": 2})
    cluster = f"--set=cluster={{address: '{head[0]}', storage: {tmp_path / 'storage'}}}"
    output = yoloforge(
        "init", tmp_path / "project", "--data", data, cluster, "--set=model.backbone=null"
    )
    train = load_params(tmp_path / "project/params.yaml").train
    assert (train.workers, train.batch) == (3, 12)
    assert "minutes on the cluster" in output.stdout
    assert "the cluster's CPUs are used instead" in output.stderr


def test_a_run_raises_when_its_node_dies_though_it_cannot_see_that_process(head):
    address, process = head
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", DRIVER, address], **pipes) as driver:
        try:
            assert driver.stdout.readline() == "joined\n"
            for child in process.children(recursive=True):
                if child.name() == "raylet":
                    child.send_signal(signal.SIGKILL)
            _, errors = driver.communicate(timeout=15)
            assert "raised: this machine's Ray node has died" in errors
        finally:
            driver.kill()
