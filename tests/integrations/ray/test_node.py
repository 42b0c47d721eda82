import os
import subprocess
import sys

import psutil
import pytest
from support import unusable_gpu

from yoloforge.errors import MachineError
from yoloforge.integrations.ray import node
from yoloforge.utils.servers import free_port

HEAD = """
import sys
from yoloforge.integrations.ray.node import run_node
from yoloforge.utils.processes import run_program

run_program(lambda: run_node(None, None, int(sys.argv[1]), 0))
"""


def test_a_node_needs_a_token(monkeypatch):
    monkeypatch.delenv("RAY_AUTH_TOKEN", raising=False)
    with pytest.raises(MachineError, match="set RAY_AUTH_TOKEN"):
        node.run_node(None, None, 6379, None)


def test_a_node_offers_no_gpu_that_runs_no_kernel(monkeypatch, capsys):
    options = []

    def fail_to_start(arguments, **_):
        options.extend(arguments)
        raise ValueError("no room")

    monkeypatch.setenv("RAY_AUTH_TOKEN", "secret")
    monkeypatch.setattr(node.start, "main", fail_to_start)
    with unusable_gpu(), pytest.raises(MachineError, match="could not start this node: no room"):
        node.run_node(None, None, 6379, None)
    assert "--num-gpus=0" in options
    assert "the CPU is used" in capsys.readouterr().err


def test_a_head_prints_its_address_runs_no_api_server_and_ends_whole():
    port = free_port()
    variables = {"RAY_AUTH_TOKEN": "secret", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # loopback
    command = [sys.executable, "-uc", HEAD, str(port)]
    with subprocess.Popen(
        command, env=os.environ | variables, stdout=subprocess.PIPE, text=True
    ) as head:
        try:
            assert f"cluster.address is 127.0.0.1:{port}." in head.stdout.readline()
            processes = psutil.Process(head.pid).children(recursive=True)
            commands = " ".join(part for process in processes for part in process.cmdline())
            assert "gcs_server" in commands
            assert "dashboard/dashboard.py" not in commands
            head.terminate()
            head.wait(30)
        finally:
            head.kill()
    _, alive = psutil.wait_procs(processes, timeout=5)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
