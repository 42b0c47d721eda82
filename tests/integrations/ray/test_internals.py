"""Tests that the private parts of Ray that the package relies on are there."""

import ast
from pathlib import Path

import pytest
from ray._private.node import Node
from ray.exceptions import RayActorError
from ray.train.v2._internal.exceptions import WorkerHealthCheckFailedError
from ray.train.v2._internal.execution.controller import TrainController
from ray.train.v2._internal.execution.worker_group import state, worker_group
from support import run

from yoloforge.errors import MachineError
from yoloforge.integrations.ray import internals

PATCHED_METHODS = "start_api_server", "start_monitor", "start_log_monitor"


def test_every_method_that_is_overridden_patched_or_called_exists():
    for owner, names in internals.OVERRIDDEN_METHODS.items():
        internals.require(owner, *names)
    internals.require(TrainController, "run", "get_result", "abort")
    internals.require(worker_group, "get_env_vars_to_propagate", "SynchronizationActor")
    internals.require(state, "_shutdown_sync_actor")


def test_a_patch_is_undone_after_its_block():
    before = [getattr(Node, name) for name in PATCHED_METHODS]
    with internals.without_api_server(), internals.without_monitors():
        assert not {getattr(Node, name) for name in PATCHED_METHODS} & {*before}
    assert [getattr(Node, name) for name in PATCHED_METHODS] == before


def test_a_node_is_not_started_where_the_api_server_cannot_be_kept_off(monkeypatch):
    monkeypatch.delattr(Node, "start_api_server")
    with pytest.raises(MachineError, match=r"Node\.start_api_server is missing"):
        internals.without_api_server().__enter__()


@pytest.mark.parametrize(
    ("owner", "name"),
    [(owner, name) for owner, names in internals.OVERRIDDEN_METHODS.items() for name in names],
)
def test_an_override_that_nothing_would_call_is_an_error(monkeypatch, owner, name):
    for base in owner.__mro__:
        if name in vars(base):
            monkeypatch.delattr(base, name)
    with pytest.raises(MachineError, match=f"{name} is missing"):
        internals.BackgroundTrainer(lambda: None, is_local=True)


def test_an_autoscaler_status_of_an_unknown_form_is_an_error(monkeypatch):
    monkeypatch.setattr(internals, "autoscaler_status", lambda: "Starting: 1 node")
    with pytest.raises(MachineError, match="lists no pending nodes"):
        internals.has_pending_nodes()


def test_a_failed_health_check_gives_its_cause():
    cause = RayActorError()
    assert internals.health_check_cause(WorkerHealthCheckFailedError("", cause)) is cause
    assert internals.health_check_cause(cause) is cause


def test_no_other_module_imports_a_private_part_of_ray():
    def private_imports(path):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names = [prefix + alias.name for alias in node.names]
                yield from (name for name in names if name.startswith("ray.") and "._" in name)

    modules = Path(internals.__file__).parent.glob("*.py")
    assert [path.name for path in modules if any(private_imports(path))] == ["internals.py"]


def test_importing_it_loads_no_pytorch_and_changes_no_setting():
    script = """
import os, sys, yoloforge
before = dict(os.environ), sys.excepthook
import yoloforge.integrations.ray.internals
assert (dict(os.environ), sys.excepthook) == before
assert "torch" not in sys.modules
"""
    run("python", "-c", script)
