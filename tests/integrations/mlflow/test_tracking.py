import sys
import threading
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from mlflow import MlflowClient
from support import write

from yoloforge.integrations.mlflow.outbox import Outbox, sending
from yoloforge.integrations.mlflow.sender import OutboxSender
from yoloforge.integrations.mlflow.tracking import metric_names, tracked
from yoloforge.project.paths import Project
from yoloforge.utils.processes import quiet_libraries
from yoloforge.utils.servers import free_port, serving


@pytest.fixture(autouse=True)
def as_in_a_stage():
    with quiet_libraries():
        yield


@contextmanager
def recorded(project):
    """Open a run, and send its record at the end."""
    try:
        with tracked(project) as run:
            yield run
    finally:
        OutboxSender(project).deliver()


def all_runs(client):
    return client.search_runs(
        [experiment.experiment_id for experiment in client.search_experiments()]
    )


def test_a_resumed_run_is_one_run_with_no_repeated_step(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"sqlite:///{tmp_path}/elsewhere.db")
    write(Path("params.yaml"), "seed: 0")
    project = Project()
    curve = [{"epoch": n, "loss": 1 / n, "val_ap": None} for n in (1, 2, 3)]
    write(project.run, {"key": "k", "dataset_hash": "d", "params": {"train.lr": 0.1}})
    names = metric_names(["car (parked)", "car [parked]", "AR@100", "../up", "", "猫"])

    with pytest.raises(KeyboardInterrupt), recorded(project) as run:
        run.log_curves(curve[::2])
        raise KeyboardInterrupt
    client = MlflowClient(uri)
    (first,) = all_runs(client)
    assert first.info.status == "KILLED"
    for ap in (0.5, 0.5, 0.6):
        with recorded(project) as again:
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
        with recorded(project) as run:
            run.log_files(project.params_file)

    old = tmp_path / "old/project"
    new = tmp_path / "project"
    log_in(write(old / "params.yaml", "seed: 0").parent)
    log_in(old.rename(new))
    assert not old.exists() and len(list(new.glob("mlartifacts/**/params.yaml"))) == 2


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(Path("params.yaml"), "seed: 0")
    return Project()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The port of a real MLflow server."""
    folder = tmp_path_factory.mktemp("server")
    port = free_port()
    stores = (
        f"--backend-store-uri=sqlite:///{folder}/server.db",
        f"--artifacts-destination={folder}",
    )
    command = [sys.executable, "-m", "mlflow", "server", *stores, f"--port={port}", "--workers=1"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
        with serving("MLflow", command, port, folder / "server.log"):
            yield port


def test_a_server_that_is_down_stops_nothing_and_gets_the_record_later(
    project, server, monkeypatch, capfd
):
    write(project.run, {"key": "k", "dataset_hash": "d", "params": {"seed": 0}})
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@127.0.0.1:{free_port()}")
    with sending(project, announce=True), tracked(project) as run:
        run.log_curves([{"epoch": 1, "loss": 0.5}])
        run.log_files(note := write(Path("note.txt"), "as it was"))
        run.log_child("trial", params={}, tags={}, curves=[], results={"ap": 0.1})
    note.unlink()
    said = capfd.readouterr()
    (warning,) = said.err.splitlines()
    assert "Connection refused" in warning and said.out == ""
    kept = [path.read_text() for path in project.outbox.rglob("*.json")]
    assert "hunter2" not in "".join([warning, *kept])

    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"http://me:hunter2@127.0.0.1:{server}")
    deadline = time.monotonic() + 120
    while not OutboxSender(project).deliver():
        assert time.monotonic() < deadline
        time.sleep(1)
    child, parent = sorted(all_runs(client := MlflowClient(uri)), key=lambda r: len(r.data.params))
    assert (parent.info.status, parent.data.metrics) == ("FINISHED", {"epoch": 1, "loss": 0.5})
    assert child.data.tags["mlflow.parentRunId"] == parent.info.run_id
    assert [file.path for file in client.list_artifacts(parent.info.run_id)] == ["note.txt"]
    assert not Outbox(project).waiting()


@contextmanager
def proxy_to(port, answers):
    """Yield the address of a proxy, which answers a request that holds a key with that status."""

    class Proxy(BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            request = self.path + body.decode()
            content = b"<html>no</html>"
            if not (status := next((answers[key] for key in answers if key in request), None)):
                with closing(HTTPConnection("127.0.0.1", port)) as server:
                    server.request(
                        self.command, self.path, body, {"Content-Type": "application/json"}
                    )
                    status = (reply := server.getresponse()).status
                    content = reply.read()
            self.send_response(status)
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST = do_PUT = answer  # noqa: N815

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{proxy.server_port}"
        proxy.shutdown()


def test_what_a_server_refuses_or_fails_to_store_holds_nothing_up(
    project, server, monkeypatch, capsys
):
    answers = {"huge": 413, "unlucky": 500}
    write(project.run, {"key": "refused", "dataset_hash": "d", "params": {}})
    with proxy_to(server, answers) as uri:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
        sender = OutboxSender(project)
        with tracked(project) as run:
            run.log_files(*(write(Path(name), "old") for name in ("huge", "small", "unlucky", "x")))
            run.log_files(write(Path("report"), "unlucky and old"))
            sender.deliver()
            run.log_results({"huge": 1.0})
            run.log_files(write(Path("report"), "new"))
            run.log_results({"ap": 0.5})
        sender.deliver()
        client = MlflowClient(uri)
        (logged,) = (own for own in all_runs(client) if own.data.tags["yoloforge.key"] == "refused")

        def artifacts():
            return sorted(file.path for file in client.list_artifacts(logged.info.run_id))

        assert (logged.info.status, logged.data.metrics) == ("FINISHED", {"ap": 0.5})
        assert artifacts() == ["report", "small", "x"]
        said = capsys.readouterr().err
        assert said.count("refuses huge") == said.count("did not take unlucky") == 1

        del answers["unlucky"]
        assert OutboxSender(project).deliver() and not Outbox(project).waiting()
        assert artifacts() == ["report", "small", "unlucky", "x"]
        assert Path(client.download_artifacts(logged.info.run_id, "report")).read_text() == "new"
