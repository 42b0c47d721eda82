"""The whole pipeline on a few images: DVC, Ray Tune, Ray Train, MLflow and FiftyOne."""

import csv
import ipaddress
import json
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager

import numpy as np
import onnx
import psutil
import pytest
from killing import Repro, differences
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from support import (
    ENVIRONMENT,
    REPOSITORY,
    easy_dataset,
    load,
    manual_block,
    repro,
    require,
    rewrite_keeping_size_and_mtime,
    run,
    runs_of,
    stale,
    write,
    yoloforge,
)

from yoloforge import Detector
from yoloforge.errors import ModelError
from yoloforge.evaluation.coco_scores import score
from yoloforge.export import deployment
from yoloforge.export.int8 import quantised
from yoloforge.integrations.fiftyone.database import fiftyone_has_mongod, find_mongod
from yoloforge.project.paths import Project
from yoloforge.project.pipeline import stages_of
from yoloforge.project.scaffold import params_with
from yoloforge.stages import evaluate, export
from yoloforge.utils.gpus import Gpu, Gpus
from yoloforge.utils.servers import free_port

CLASSES = ("=1+1 (parked)", "<script>alert(1)</script>")
SETTINGS = {
    "model": "{backbone: null, width: 0.125, resolution: 64}",
    "search": "{trials: 3, epochs: 4, depth: [0.5], width: [0.125], resolution: [96]}",
    "search.others": "{train.lr: [0.014, 1e30]}",
    "train": "{epochs: 70, val_every: 5, batch: 8, workers: 2}",
    "export": "{nms: true, int8: true, int8_max_loss: 0.1}",
    "cluster.checkpoint_seconds": "0",
}
OPTIONS = [f"--set={key}={value}" for key, value in SETTINGS.items()]


def new_photos(folder):
    easy_dataset(folder / "photos", {"train": 24, "val": 6, "test": 6}, CLASSES)
    with Image.open(folder / "photos/images/train/train5.png") as image:  # a leak
        image.point(lambda value: 0.6 * value).save(folder / "photos/images/test/test5.png")
    shutil.copy(folder / "photos/labels/train/train5.txt", folder / "photos/labels/test/test5.txt")
    return folder / "photos"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A project whose run is killed three times. Its twin's never is."""
    folder = tmp_path_factory.mktemp("first") / "project"
    yoloforge("init", folder, "--data", new_photos(folder), *OPTIONS)
    saved = folder / ".yoloforge/cache/checkpoints"

    def strike_after_a_save(victim):
        before = set(saved.glob("*/[!.]*"))
        run.wait_until(lambda: set(saved.glob("*/[!.]*")) - before)
        assert run.strike(victim) == victim and run.stages[-1] == "train"

    run = Repro(folder)
    run.wait_until(lambda: "anchors" in run.stages)
    run.strike("ctrl-c")
    run.end()
    run = Repro(folder)
    run.wait_until(lambda: "train" in run.stages)
    strike_after_a_save("worker")
    run.wait_until(lambda: "going on from the last checkpoint" in run.output)
    strike_after_a_save("dvc")
    assert run.end() != 0
    run = Repro(folder)
    run.finish()
    assert "Resuming after step" in run.output
    return folder


@pytest.fixture
def copy(project, tmp_path):
    """A copy, for tests that change the project."""
    without_runs = shutil.ignore_patterns("mlflow.db")
    return shutil.copytree(project, tmp_path / "project", symlinks=True, ignore=without_runs)


@pytest.fixture(scope="module")
def twin(tmp_path_factory):
    """The same project by the README's commands, with its network calls traced by strace."""
    home = tmp_path_factory.mktemp("another place")
    checkout = home / "checkout"
    checkout.mkdir()
    data = shlex.join([str(new_photos(home / "my-detector")), *OPTIONS])
    script = manual_block("README.md", "--data").replace("path/to/dataset", data)
    calls = "trace=bind,connect,sendto,sendmsg,sendmmsg"
    trace = ["strace", "-f", "--seccomp-bpf", "-qq", "-s", "0", "-e", calls, "-o", home / "trace"]
    run(*(trace if shutil.which("strace") else []), "sh", "-ec", script, cwd=checkout)
    return home / "my-detector"


def test_make_run_brings_a_checkout_up_to_date(copy):
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(REPOSITORY / name, copy)
    (copy / ".venv").symlink_to(sys.prefix)
    (copy / "reports/report.html").unlink()
    command = manual_block("README.md", "make run").splitlines()[0].partition("#")[0].split()
    assert "dvc" in run(*command, "--old-file=install", cwd=copy).stdout
    assert (copy / "reports/report.html").exists()


def test_int8_keeps_its_scores_and_the_report_has_every_export(project):
    exports = load(project / "build/export/scores.json")["models"]
    page = project / "reports/report.html"
    assert list(exports) == list(load(project / "reports/latency.json")["ms"])
    assert list(exports) == ["unfused", "fused", "ONNX", "INT8"]
    assert all(f"<code>{row['file']}</code>" in page.read_text() for row in exports.values())
    ap = load(project / "reports/metrics.json")["val"]["ap"]
    assert exports["ONNX"]["ap"] == pytest.approx(ap, abs=1e-6)
    assert exports["unfused"]["ap"] == pytest.approx(ap, abs=1e-3)

    file = project / "build/export/model.int8.onnx"
    labels = load(project / "build/dataset/val.json")
    detector = Detector.load(file)
    ids = {c["name"]: c["id"] for c in labels["categories"]}
    found = [
        row
        for image in labels["images"]
        for row in detector(project / "photos" / image["file_name"], 0.001).as_coco(
            image["id"], ids
        )
    ]
    assert score(labels, found).scores["ap"] == pytest.approx(exports["INT8"]["ap"], abs=1e-6)
    assert exports["INT8"]["ap"] > ap - 0.1 > 0.1
    images = np.random.default_rng(0).random((2, 3, *detector.spec.input_size[::-1]), np.float32)
    for output in detector.runtime(images):
        assert len(np.unique(output)) > 256  # more than eight bits could hold
    graph = onnx.load(file).graph
    kernels = [t for t in graph.initializer if len(t.dims) == 4 and min(t.dims[:2]) > 1]
    assert sum(t.data_type != onnx.TensorProto.INT8 for t in kernels) == 3 < len(kernels)
    assert [output.name for output in graph.output] == ["boxes", "scores", "detections"]


def test_int8_that_loses_too_much_fails_the_stage(copy, monkeypatch):
    def too_dark(graph, batches):
        return quantised(graph, (batch / 100 for batch in batches))

    monkeypatch.chdir(copy)
    monkeypatch.setattr("yoloforge.export.int8.quantised", too_dark)
    shutil.rmtree("build/export")
    with pytest.raises(ModelError, match=r"INT8 loses 0\.\d+ of val AP .* export\.int8_max_loss"):
        export.run(Project())
    assert not list(copy.glob("build/*/*int8*"))


def test_with_a_gpu_the_cpu_scores_few_images_and_the_scores_are_the_same(
    project, copy, monkeypatch
):
    """The stages take a GPU's path, on the CPU."""
    monkeypatch.chdir(copy)
    write(copy / "params.yaml", params_with({"export": {}}, copy / "params.yaml")[0])
    for stage in (export, evaluate):
        monkeypatch.setattr(stage, "find_gpus", lambda: Gpus(usable=(Gpu(0, "", 0, False),)))
    monkeypatch.setattr(
        deployment, "shaped_graph", lambda *_: onnx.load(project / "build/export/model.onnx")
    )
    monkeypatch.setattr(deployment, "images_for_a_cpu", lambda _: 2)
    on_cpu = []
    plain = Detector.__call__
    monkeypatch.setattr(Detector, "__call__", lambda *own: on_cpu.append(1) or plain(*own))

    (copy / "build/export/model.int8.onnx").unlink()
    write(copy / "build/export/model.int8.onnx", "a file of 0.1.0, where there is now a link")
    export.run(Project())
    models = load(copy / "build/export/scores.json")["models"]
    assert len({round(row["ap"], 3) for row in models.values()}) == 1 and list(models)[-1] == "ONNX"
    assert load(copy / "build/export/card.json") == load(project / "build/export/card.json")
    evaluate.run(Project())
    for name, scores in load(project / "reports/metrics.json").items():
        assert load(copy / "reports/metrics.json")[name] == pytest.approx(scores, abs=1e-3)
    assert len(on_cpu) == 2 and not (copy / "build/export/model.int8.onnx").exists()


def test_a_registered_model_has_its_lineage_and_gives_the_boxes_of_predict(project, tmp_path):
    for arguments, version in ((["--int8"], 1), ([], 2), ([], 2)):
        said = yoloforge("register", "cells@production", *arguments, cwd=project).stdout
        assert f"is version {version} of cells" in said
    assert "for itself" in yoloforge("register", "cells@latest", cwd=project, ok=False).stderr
    client = runs_of(project)[0]
    version = client.get_model_version_by_alias("cells", "production")
    logged = client.get_logged_model(version.source[8:])
    source = client.get_run(version.run_id).data
    assert logged.params.items() > {**source.params, "export.nms": "True"}.items()
    for tag in ("dataset_hash", "mlflow.source.git.commit"):
        assert version.tags[tag] == logged.tags[tag] == source.tags[tag]

    def predicted(model, **options):
        return yoloforge("predict", model, photo, "--json", cwd=project, **options)

    photo = shutil.copy(project / "photos/images/val/val1.png", tmp_path / "photo.jpg")
    (wanted,) = json.loads(predicted("build/export/model.onnx").stdout)
    assert json.loads(predicted("models:/cells@production").stdout) == [wanted]
    assert "yoloforge register" in predicted("models:/cells@typo", ok=False).stderr
    script = f"""{manual_block("docs/deploy.md", "pyfunc")}
import base64, json, sys
assert not {{"torch", "yoloforge"}} & sys.modules.keys()
assert model.predict({{"image": [base64.b64encode(Path("photo.jpg").read_bytes())]}}) == [result]
assert model.metadata.signature.inputs.input_names() == ["image"]
print(json.dumps(result))
"""
    store = {"MLFLOW_TRACKING_URI": f"sqlite:///{project}/mlflow.db"}
    result = json.loads(run(sys.executable, "-c", script, cwd=tmp_path, env=store).stdout)
    assert result.items() < wanted.items() and len(result["detections"]) > 0


def test_the_winner_is_trained_exported_and_scored(project):
    best = load(project / "build/search/best.json")
    spec = Detector.load(project / "build/export/model.onnx").spec
    assert (spec.depth, spec.width, spec.resolution) == (
        best["depth"],
        best["width"],
        best["resolution"],
    )
    assert spec.classes == CLASSES
    trials = list(csv.DictReader((project / "reports/search.csv").read_text().splitlines()))
    assert sorted(t["status"] for t in trials) == ["failed", "finished", "winner"]
    assert best["train.lr"] == load(project / "build/train/run.json")["params"]["train.lr"] < 1

    metrics = load(project / "reports/metrics.json")
    assert metrics["test"]["ap50"] > 0.5
    assert metrics["test"].keys() - metrics["val"].keys() == {
        "ap_without_leaks",
        "ap50_without_leaks",
    }
    for split in ("val", "test"):
        files = f"build/dataset/{split}.json", f"reports/predictions/{split}.json"
        scores = json.loads(yoloforge("score", *files, "--json", cwd=project).stdout)
        assert scores.items() > metrics[split].items()
    curve = csv.DictReader((project / "reports/validation.csv").read_text().splitlines())
    assert max(float(row["val_ap"]) for row in curve) == pytest.approx(
        metrics["val"]["ap"], abs=1e-3
    )


def test_every_box_has_a_verdict_and_class_names_stay_text(project):
    for judged in load(project / "reports/errors.json")["splits"].values():
        assert judged["hits"] + judged["misses"] == 12
    page = (project / "reports/report.html").read_text()
    assert "Pareto front" in page and "failed: epoch" in page
    assert "test without leaks" in page and "nearly identical to images/train/train5.png" in page
    assert "<script" not in page and "&lt;script&gt;" in page
    assert f"{load(project / 'reports/metrics.json')['test']['ap']:.3f}" in page
    assert {link[:5] for link in re.findall(r'(?:src|href)="([^#][^"]*)', page)} == {"data:"}
    tables = [csv.reader(path.read_text().splitlines()) for path in project.glob("reports/*.csv")]
    assert [cell for rows in tables for row in rows for cell in row if "=1+1" in cell] == []


def test_the_predictor_finds_what_the_report_counts(project):
    errors = load(project / "reports/errors.json")
    model = project / "build/export/model.onnx"
    output = yoloforge("predict", model, project / "photos/images/val", "--json").stdout
    val = errors["splits"]["val"]
    assert (
        sum(len(i["detections"]) for i in json.loads(output)) == val["hits"] + val["false_alarms"]
    )
    assert errors["confidence"] == Detector.load(model).spec.confidence != 0.25


def test_a_model_is_scored_on_another_folder(project, tmp_path):
    other = shutil.copytree(
        project / "photos", tmp_path / "other", ignore=shutil.ignore_patterns("t*")
    )
    write(other / "classes.txt", "\n".join(CLASSES).upper())
    command = "evaluate", project / "build/export/model.onnx", other, "--out", tmp_path / "out"
    scores = json.loads(yoloforge(*command, "--json").stdout)
    assert scores.items() > load(project / "reports/metrics.json")["val"].items()
    assert "Confusion" in (tmp_path / "out/report.html").read_text()
    assert "px only" in yoloforge(*command, "--set=model.resolution=128", ok=False).stderr
    weights = project / "build/export/model.safetensors"
    larger = yoloforge("evaluate", weights, *command[2:], "--set=model.resolution=192", "--json")
    assert json.loads(larger.stdout)["ap"] < scores["ap"] - 0.05
    write(other / "classes.txt", "cat\ndog")
    assert "match them with --set data.classes" in yoloforge(*command, ok=False).stderr


def test_a_run_is_compared_by_name_by_folder_and_by_file(project):
    (parent,) = (r for r in runs_of(project)[1] if "mlflow.parentRunId" not in r.data.tags)
    ap = load(project / "reports/metrics.json")["val"]["ap"]
    for first in (parent.info.run_name, "reports/predictions/val.json"):
        result = json.loads(yoloforge("compare", first, ".", "--json", cwd=project).stdout)
        assert result["same_labels"] and result["scores"]["ap"] == {
            "first": ap,
            "second": ap,
            "difference": 0,
            "interval": [0, 0],
        }
    assert parent.info.run_name in yoloforge("compare", "typo", ".", cwd=project, ok=False).stderr


def test_folds_detect_in_every_training_image_and_retrain_nothing_else(copy):
    write(copy / "params.yaml", params_with({"inspect.folds": 2}, copy / "params.yaml")[0])
    write(copy / "build/export/model.engine", "which is no change to the export")
    assert repro(copy) == {"folds", "inspect"}
    labels = load(copy / "build/dataset/train.json")
    found = load(copy / "build/folds/train.json")
    assert len({entry["image_id"] for entry in found}) == 24
    assert score(labels, found).scores["ap50"] > 0.2
    assert load(copy / "reports/errors.json")["checked"] == ["train", "val"]


def test_mlflow_has_one_run_with_the_trials_under_it(project):
    client, runs = runs_of(project)
    (parent,) = (r for r in runs if "mlflow.parentRunId" not in r.data.tags)
    trials = [r for r in runs if r.data.tags.get("mlflow.parentRunId") == parent.info.run_id]
    fates = [
        (t.info.status, t.data.params["train.lr"], "final_ap" in t.data.metrics) for t in trials
    ]
    assert sorted(fates) == [
        ("FAILED", "1e+30", False),
        ("FINISHED", "0.014", True),
        ("FINISHED", "0.016", True),
    ]
    assert parent.info.status == "FINISHED"
    assert parent.data.params["train.epochs"] == "70" and parent.data.tags["dataset_hash"]
    assert (
        parent.data.tags["mlflow.source.git.commit"]
        == run("git", "rev-parse", "HEAD", cwd=project).stdout.strip()
    )
    assert parent.data.metrics["test/ap"] == load(project / "reports/metrics.json")["test"]["ap"]
    assert 0 < parent.data.metrics["speed/waiting_share"] < 1
    assert "test/class_ap/_1_1 _parked_" in parent.data.metrics
    assert sorted(m.step for m in client.get_metric_history(parent.info.run_id, "val_ap")) == list(
        range(5, 71, 5)
    )
    assert {"model.onnx", "report.html", "batch.jpg", "front.png"} <= {
        a.path for a in client.list_artifacts(parent.info.run_id)
    }


def test_another_folder_and_no_kills_give_the_same_bytes(project, twin):
    assert len(list(project.glob("build/**/*.*"))) > 30 and differences(project, twin) == []


def test_a_whole_run_stays_on_loopback(twin):
    require(shutil.which("strace"), "strace")
    trace = (twin.parent / "trace").read_text()
    found = re.findall(r'inet_addr\("([^"]+)"|inet_pton\(AF_INET6, "([^"]+)"', trace)
    addresses = {ipaddress.ip_address((v4 or v6).removeprefix("::ffff:")) for v4, v6 in found}
    assert (
        len(found) > 20 and {address for address in addresses if not address.is_loopback} == set()
    )
    assert "htons(53)" not in trace  # nor asks a local resolver for a name


def test_dvc_shows_metrics_and_plots(copy):
    assert "test.ap50" in run("dvc", "metrics", "show", cwd=copy).stdout
    assert "WARNING" not in run("dvc", "plots", "show", cwd=copy).stderr
    page = (copy / "dvc_plots/index.html").read_text()
    assert all(title in page for title in ("Val AP", "Test AP by class", "anchors.png"))


def test_a_clone_without_the_source_pulls_all_that_it_needs(copy, tmp_path):
    run("dvc", "remote", "add", "--default", "shared", tmp_path / "remote", cwd=copy)
    run("git", "rm", "-rq", "--cached", "--ignore-unmatch", "photos", cwd=copy)
    run("git", "add", ".", ":!photos", cwd=copy)
    run("git", "commit", "-m", "A result", cwd=copy)
    run("dvc", "push", cwd=copy)
    run("git", "clone", copy, clone := tmp_path / "clone")
    run("dvc", "pull", cwd=clone)
    elsewhere = {"cluster": {"address": "127.0.0.1:1", "storage": str(tmp_path / "storage")}}
    write(clone / "params.yaml", params_with(elsewhere, clone / "params.yaml")[0])
    assert "--allow-missing" in run("dvc", "repro", "ingest", cwd=clone, ok=False).stderr
    assert (clone / "build/dataset/train.json").exists()
    assert (clone / "build/export/model.int8.onnx").is_file()
    assert not (clone / "photos").exists() and repro(clone, "--allow-missing") == set()

    write(clone / "params.yaml", params_with({"inspect.confidence": 0.5}, clone / "params.yaml")[0])
    assert repro(clone, "--allow-missing") == {"inspect"}
    write(clone / "params.yaml", params_with({"train.epochs": 1}, clone / "params.yaml")[0])
    said = run("dvc", "repro", "--allow-missing", cwd=clone, ok=False)
    assert "Training yolov7" in said.stdout and "nothing answers at 127.0.0.1:1" in said.stderr


def test_a_label_edit_reruns_everything_and_a_touch_nothing(copy):
    label = copy / "photos/labels/train/train0.txt"
    label.touch()
    assert repro(copy) == set()
    text = label.read_text()
    rewrite_keeping_size_and_mtime(label, (str(1 - int(text[0])) + text[1:]).encode())
    assert repro(copy, "ingest") == {"ingest"}
    assert stale(copy) == stages_of(Project(copy)).keys() - {"fingerprint", "start", "ingest"}


@pytest.mark.parametrize(
    ("change", "stages"),
    [
        ("code", {"search", "train", "folds"}),
        ("library", {"anchors", "search", "inspect"}),
        ("nothing that counts", set()),
    ],
)
def test_code_changes_are_seen_and_false_ones_are_not(copy, tmp_path, change, stages):
    package = shutil.copytree(REPOSITORY / "src/yoloforge", tmp_path / "site/yoloforge")
    augment = package / "training/loader/augment.py"

    def upgrade(name):
        write(package.parent / f"{name}-99.dist-info/METADATA", f"Name: {name}\nVersion: 99\n")

    if change == "code":
        write(augment, augment.read_text().replace("= 0.4", "= 0.5"))
    elif change == "library":
        upgrade("matplotlib")
    else:
        upgrade("psutil")
        write(augment, augment.read_text().replace('."""', ', edited."""'))
        write(package / "release.py", '__version__ = "9.0"')
        run(sys.executable, "-m", "compileall", "-q", package, copy / "pipeline")
    run("dvc", "repro", "fingerprint", cwd=copy, env={"PYTHONPATH": str(package.parent)})
    assert stale(copy) == stages


def test_adopting_the_winner_keeps_its_weights_and_its_run_without_training(copy):
    trained = [path.read_bytes() for path in sorted((copy / "build/train").iterdir())]
    yoloforge("adopt", cwd=copy)
    output = run("dvc", "repro", "train", cwd=copy).stdout
    assert "Search is off" in output and "taken from the cache" in output
    assert [path.read_bytes() for path in sorted((copy / "build/train").iterdir())] == trained


def test_a_queued_sweep_reuses_stages_and_lands_in_mlflow_by_name(copy):
    run("dvc", "add", "photos", cwd=copy)
    run("git", "add", "--all", cwd=copy)
    run("git", "commit", "-m", "A result", cwd=copy)
    settings = (
        "train.epochs=3",
        "train.workers=1",
        "export.int8=false",
        "inspect.confidence=0.3,0.5",
    )
    sweep = [part for setting in settings for part in ("-S", setting)]
    run("dvc", "exp", "run", "--queue", "--name", "short", *sweep, cwd=copy)
    run("dvc", "exp", "run", "--run-all", cwd=copy)
    logs = [run("dvc", "queue", "logs", f"short-{n}", cwd=copy).stdout for n in (1, 2)]
    assert [set(re.findall(r"Running stage '(\w+)'", log)) - {"evaluate"} for log in logs] == [
        {"fingerprint", "train", "export", "folds", "inspect"},
        {"fingerprint", "inspect"},
    ]
    assert "9 steps are too few" in logs[0]
    by_name = {r.info.run_name: r for r in runs_of(copy)[1]}
    first = by_name["short-1"]
    second = by_name["short-2"]
    assert [r.data.params["inspect.confidence"] for r in (first, second)] == ["0.3", "0.5"]
    assert first.data.params["train.epochs"] == "3" and "test/ap" in second.data.metrics
    assert second.data.tags["same_training_as"] == first.info.run_id


def test_a_users_files_survive_a_checkout_of_what_dvc_does_not_have(copy):
    folders = "build/export", "build/train", "reports/plots", "reports/predictions"
    own = [write(copy / folder / "mine", "mine") for folder in folders]
    (copy / "dvc.lock").unlink()
    run("dvc", "checkout", "--force", "--allow-missing", cwd=copy)
    assert not (copy / "build/export/model.onnx").exists() and all(file.exists() for file in own)


@contextmanager
def served(command, project, tmp_path):
    """Yield the URL and the server's processes, and check that Ctrl-C ends them all."""
    port = free_port()
    log = tmp_path / "output"
    env = ENVIRONMENT | {"BROWSER": "true", "HOME": str(tmp_path)}
    with log.open("w") as output:
        arguments = ["yoloforge", command, "--port", str(port)]
        server = subprocess.Popen(arguments, cwd=project, env=env, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 180
        while "Ctrl-C" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        processes = psutil.Process(server.pid).children(recursive=True)
        listening = [
            c.laddr for p in processes for c in p.net_connections() if c.status == "LISTEN"
        ]
        assert {address.ip for address in listening} == {"127.0.0.1"}
        yield f"http://127.0.0.1:{port}", processes
    finally:
        server.send_signal(signal.SIGINT)
        server.wait(60)
    assert server.returncode == 0 and "Traceback" not in log.read_text()
    assert [p for p in psutil.wait_procs(processes, 20)[1] if p.status() != "zombie"] == []


def test_runs_serves_this_projects_store(project, tmp_path):
    with served("runs", project, tmp_path) as (url, _):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        answer = json.load(opener.open(f"{url}/api/2.0/mlflow/experiments/search?max_results=9"))
    assert "project" in [experiment["name"] for experiment in answer["experiments"]]


@pytest.fixture
def page():
    """Headless Chromium, which can reach nothing but loopback."""
    chromium = require(shutil.which("chromium"), "Chromium")
    quiet = ("gpu", "quic", "background-networking", "component-update", "sync")
    flags = [f"--disable-{name}" for name in quiet]
    flags.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=flags).new_page()
        page.set_default_timeout(120_000)
        expect.set_options(timeout=120_000)
        yield page


def test_the_report_asks_for_nothing_and_runs_nothing(project, page):
    requests = []
    url = (project / "reports/report.html").as_uri()
    page.on("request", lambda request: requests.append(request.url))
    page.goto(url)
    assert [asked for asked in requests if not asked.startswith("data:")] == [url]
    assert page.locator("script").count() == 0
    assert all(page.get_by_role("cell", name=name, exact=True).count() for name in CLASSES)


def test_a_label_tagged_in_fiftyone_is_fixed_and_a_test_label_never_retrains(copy, tmp_path, page):
    require(find_mongod() or fiftyone_has_mongod(), "MongoDB")
    with served("view", copy, tmp_path) as (url, _):
        page.goto(url)
        page.get_by_text("Dismiss").click()  # FiftyOne's advertisement
        page.click("[data-cy=saved-views-selection]")
        page.get_by_role("option", name="Leaks").click()
        expect(page.locator("[data-cy=looker]")).to_have_count(2)
        page.click("[data-cy=checkbox-detections]")
        page.locator("[data-cy=looker]").last.hover()
        page.locator("[data-cy=looker-checkbox-]").last.click()
        page.click("[data-cy=action-tag-sample-labels]")
        page.click("[data-cy=tagger-switch-label]")
        page.fill("[data-cy=label-tag-input]", "drop")
        page.keyboard.press("Enter")
        with page.expect_response("**/tag"):
            page.click("[data-cy=button-Apply]")
        assert "labels removed" in run("yoloforge", "pull", cwd=copy).stdout

    write(copy / "params.yaml", params_with({"export.opset": 20}, copy / "params.yaml")[0])
    engine = write(copy / "build/export/model.engine", "mine")
    assert repro(copy) == {"ingest", "export", "evaluate", "inspect"}
    assert engine.read_text() == "mine"
    assert len(load(copy / "build/dataset/test.json")["annotations"]) == 10
    assert len((copy / "photos/labels/test/test5.txt").read_text().splitlines()) == 2
    assert load(copy / "reports/metrics.json")["test"]["fixed_labels"] == 2
    assert "not comparable" in (copy / "reports/report.html").read_text()
