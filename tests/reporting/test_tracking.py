import sys
import time
from pathlib import Path

import pytest
from mlflow import MlflowClient
from support import write

from yoloforge.project import Project
from yoloforge.reporting.outbox import Outbox
from yoloforge.reporting.serving import free_port, serving
from yoloforge.reporting.tracking import Courier, metric_names, tracked


def all_runs(client):
    return client.search_runs(
        [experiment.experiment_id for experiment in client.search_experiments()]
    )


def test_case_27_a_resumed_run_is_one_run_with_no_repeated_step(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"sqlite:///{tmp_path}/elsewhere.db")
    write(Path("params.yaml"), "seed: 0")
    project, curve = Project(), [{"epoch": n, "loss": 1 / n, "val_ap": None} for n in (1, 2, 3)]
    write(project.run, {"key": "k", "dataset_hash": "d", "params": {"train.lr": 0.1}})
    names = metric_names(["car (parked)", "car [parked]", "AR@100", "../up", "", "猫"])

    with pytest.raises(KeyboardInterrupt), tracked(project) as run:
        run.log_curves(curve[::2])
        raise KeyboardInterrupt
    client = MlflowClient(uri)
    (first,) = all_runs(client)
    assert first.info.status == "KILLED"
    for ap in (0.5, 0.5, 0.6):
        with tracked(project) as again:
            again.log_curves(curve)
            again.log_results({f"test/class_ap/{name}": ap for name in names.values()})

    def history(key):
        return sorted(
            (metric.step, metric.value)
            for metric in client.get_metric_history(first.info.run_id, key)
        )

    (logged,) = all_runs(client)
    assert (logged.info.status, logged.data.params) == ("FINISHED", {"train.lr": "0.1"})
    assert history("loss") == [(1, 1), (2, 1 / 2), (3, 1 / 3)]
    assert [history(key) for key in logged.data.metrics if "class_ap" in key] == [
        [(0, 0.5), (1, 0.6)]
    ] * 6
    assert not (tmp_path / "mlflow.db").exists()


def test_a_moved_project_keeps_its_files_with_it(tmp_path, monkeypatch):
    def log_in(folder):
        monkeypatch.chdir(folder)
        project = Project()
        write(project.run, {"key": "k", "dataset_hash": "d", "params": {}})
        with tracked(project) as run:
            run.log_files(project.params_file)

    old, new = tmp_path / "old/project", tmp_path / "project"
    log_in(write(old / "params.yaml", "seed: 0").parent)
    log_in(old.rename(new))
    assert not old.exists() and len(list(new.glob("mlartifacts/**/params.yaml"))) == 2


def test_a_server_that_is_down_stops_nothing_and_gets_the_record_later(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    write(Path("params.yaml"), "seed: 0")
    project, port = Project(), free_port()
    write(project.run, {"key": "k", "dataset_hash": "d", "params": {"seed": 0}})
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"http://me:hunter2@127.0.0.1:{port}")
    with tracked(project) as run:
        run.log_curves([{"epoch": 1, "loss": 0.5}])
        run.log_files(note := write(Path("note.txt"), "as it was"))
        run.log_child("trial", params={}, tags={}, curves=[], results={"ap": 0.1})
    note.unlink()
    (warning,) = capsys.readouterr().err.splitlines()
    assert "Connection refused" in warning and run.name is None
    kept = [path.read_text() for path in project.outbox.rglob("*.json")]
    assert "hunter2" not in "".join([warning, *kept])

    store = f"--backend-store-uri=sqlite:///{tmp_path}/server.db"
    command = [sys.executable, "-m", "mlflow", "server", store, f"--port={port}", "--workers=1"]
    monkeypatch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    with serving("MLflow", command, port, tmp_path / "server.log"):
        deadline = time.monotonic() + 120
        while not Courier(project).deliver():
            assert time.monotonic() < deadline
            time.sleep(1)
        child, parent = sorted(
            all_runs(client := MlflowClient(uri)), key=lambda r: len(r.data.params)
        )
        assert (parent.info.status, parent.data.metrics) == ("FINISHED", {"epoch": 1, "loss": 0.5})
        assert child.data.tags["mlflow.parentRunId"] == parent.info.run_id
        assert [file.path for file in client.list_artifacts(parent.info.run_id)] == ["note.txt"]
    assert not Outbox(project).waiting()
