from pathlib import Path

import pytest
from mlflow import MlflowClient
from support import write

from yoloforge.project import Project
from yoloforge.reporting.tracking import metric_names, tracked


def test_case_27_a_resumed_run_is_one_run_with_no_repeated_step(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"sqlite:///{tmp_path}/elsewhere.db")
    write(Path("params.yaml"), "seed: 0")
    project, curve = Project(), [{"epoch": n, "loss": 1 / n, "val_ap": None} for n in (1, 2, 3)]
    write(project.run, {"key": "k", "dataset_hash": "d", "params": {"train.lr": 0.1}})
    names = metric_names(["car (parked)", "car [parked]", "AR@100", "../up", "", "猫"])

    with pytest.raises(KeyboardInterrupt), tracked(project) as run:
        run.log_curves(curve[:2])
        raise KeyboardInterrupt
    client = MlflowClient(uri)
    assert client.get_run(run.id).info.status == "KILLED"
    for ap in (0.5, 0.5, 0.6):
        with tracked(project) as again:
            again.log_curves(curve)
            again.log_results({f"test/class_ap/{name}": ap for name in names.values()})

    def history(key):
        return sorted(
            (metric.step, metric.value) for metric in client.get_metric_history(run.id, key)
        )

    logged = client.get_run(run.id)
    assert (again.id, logged.info.status, logged.data.params) == (
        run.id,
        "FINISHED",
        {"train.lr": "0.1"},
    )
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
