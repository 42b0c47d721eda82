import subprocess
import sys

import psutil
import pytest
from support import unusable_gpu

from yoloforge.errors import MachineError, ParamsError
from yoloforge.integrations.ray import internals, node, node_checks
from yoloforge.integrations.ray.executors import cluster_at
from yoloforge.integrations.ray.workers import run_on_workers
from yoloforge.utils.processes import environment
from yoloforge.utils.servers import free_port

HEAD = """
import sys
from yoloforge.integrations.ray.node import run_node
from yoloforge.utils.processes import run_program

run_program(lambda: run_node(None, None, int(sys.argv[1]), 1))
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


@pytest.fixture(scope="module")
def head():
    """Run a one-core head on loopback, and yield its address, its process and its first line."""
    port = free_port()
    command = [sys.executable, "-uc", HEAD, str(port)]
    with (
        environment({"RAY_AUTH_TOKEN": "secret", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}),
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process,
    ):
        try:
            yield f"127.0.0.1:{port}", process, process.stdout.readline()
        finally:
            process.kill()


def test_a_cluster_that_cannot_do_it_says_so_at_once(head, tmp_path, monkeypatch):
    address, _, _ = head
    with cluster_at(address, str(tmp_path)) as cluster:
        with pytest.raises(ParamsError, match="is 999, but each needs a CPU and the cluster has 1"):
            cluster.worker_resources(999)
        assert not internals.has_autoscaler()
        assert not internals.has_pending_nodes()
        monkeypatch.setattr(node_checks, "exact_version", lambda: "9.9")
        with pytest.raises(MachineError, match=r"127\.0\.0\.1 has yoloforge .*; install 9\.9"):
            cluster.launch(cluster.worker_resources(1), 1).__enter__()


def test_a_worker_on_a_node_reports_its_progress_and_is_not_niced(head, tmp_path):
    def work(device):
        yield psutil.Process().nice()

    address, process, _ = head
    with cluster_at(address, str(tmp_path)) as cluster:
        items = list(run_on_workers(work, 1, cluster.worker_resources(1), cluster))
    assert items == [psutil.Process(process.pid).nice()]


def test_a_head_prints_its_address_runs_no_api_server_and_ends_whole(head):
    address, process, first_line = head
    assert f"cluster.address is {address}." in first_line
    children = psutil.Process(process.pid).children(recursive=True)
    commands = " ".join(part for child in running(children) for part in child.cmdline())
    assert "gcs_server" in commands
    assert "dashboard/dashboard.py" not in commands
    process.terminate()
    process.wait(30)
    psutil.wait_procs(children, timeout=5)
    assert running(children) == []


def running(processes):
    return [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]
