"""The pipeline, from a COCO start, an official checkpoint and a backbone of timm's."""

import csv
import shutil
import zipfile

import pytest
import timm
import torch
from support import (
    easy_dataset,
    load,
    repro,
    require,
    run,
    runs_of,
    shared,
    stale,
    write,
    yoloforge,
)
from torchvision.transforms import Normalize

from yoloforge import train
from yoloforge.config.loading import load_params
from yoloforge.config.schema import ModelParams
from yoloforge.errors import DownloadError, ModelError
from yoloforge.models.backbones import TimmBackbone
from yoloforge.models.convert.hub import download_backbone
from yoloforge.models.convert.loading import starting_weights
from yoloforge.models.weights import Weights
from yoloforge.project.choices.suggest import BACKBONE
from yoloforge.project.jobs import JobFactory
from yoloforge.project.paths import Project

RESNET = "resnet18.a1_in1k"


def init(project, data, *settings, **options):
    arguments = (f"--set={setting}" for setting in settings)
    return yoloforge("init", project, "--data", data, *arguments, **options)


def downloaded(name):
    try:
        return starting_weights(ModelParams(backbone=name))
    except DownloadError:
        return None


def no_network(tmp_path):
    """A closed port would do, but for the minute that the hub's client spends on trying again."""
    return {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}


def test_an_official_checkpoint_is_fine_tuned(tmp_path):
    data = shared("datasets/bccd")
    project = tmp_path / "project"
    shutil.copyfile(shared("oracles/official_checkpoint/bccd-tiny.pt"), tmp_path / "best.pt")
    refused = init(
        project, data, "model.weights=best.pt", "model.width=0.5", cwd=tmp_path, ok=False
    )
    assert "model.width: is 0.5, but they need 0.25" in refused.stderr and not project.exists()

    settings = (
        "model.weights=best.pt",
        "model.resolution=256",
        "train={epochs: 1, freeze: [backbone]}",
    )
    init(project, data, *settings, cwd=tmp_path)
    params = load_params(project / "params.yaml")
    assert (params.model.width, params.model.backbone, params.search.width) == (0.25, None, (0.25,))
    output = run("dvc", "repro", "train", cwd=project).stdout
    assert "Classes kept (3): Platelets, RBC, WBC" in output and "uses the stock anchors" in output
    (epoch,) = csv.DictReader((project / "reports/training.csv").read_text().splitlines())
    assert float(epoch["val_ap"]) > 0.3  # after 25 steps

    start, trained = (
        Weights.load(project / f"build/{s}/weights.safetensors") for s in ("start", "train")
    )
    kept = {
        name.split(".")[0]
        for name, t in start.tensors.items()
        if t.dim() and t.equal(trained.tensors[name])
    }
    assert kept == {"backbone"} and trained.spec.anchors == start.spec.anchors
    assert str(tmp_path) not in (project / "build/train/run.json").read_text()

    (tmp_path / "best.pt").touch()
    assert repro(project, "train") == set()
    text = (project / "params.yaml").read_text()
    own = "build/export/model.safetensors"
    write(project / "params.yaml", text.replace(str(tmp_path / "best.pt"), own))
    assert "copy it out of build/" in run("dvc", "repro", cwd=project, ok=False).stderr

    write(project / "params.yaml", text)
    changed_checkpoint(tmp_path / "best.pt")
    assert repro(project, "start") == {"start"} and "train" in stale(project)


def changed_checkpoint(path):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members["best/data/0"] = bytes(len(members["best/data/0"]))
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


@pytest.mark.parametrize("name", [BACKBONE, RESNET])
def test_a_backbone_gives_timms_features(name):
    weights = require(downloaded(name), f"{name} from huggingface.co")
    ours = TimmBackbone(name).eval()
    theirs = timm.create_model(name, pretrained=True).eval()
    ours.load_state_dict({k.removeprefix("backbone."): v for k, v in weights.tensors.items()})
    images = torch.rand(1, 3, 64, 96)
    normalise = Normalize(theirs.pretrained_cfg["mean"], theirs.pretrained_cfg["std"])
    maps = ours(images)
    assert [x.shape[-1] for x in maps] == [12, 6, 3]
    torch.testing.assert_close(maps[-1], theirs.forward_features(normalise(images)))


def test_weights_that_do_not_load_are_not_taken_for_a_failed_download(monkeypatch):
    require(downloaded(BACKBONE), f"{BACKBONE} from huggingface.co")
    monkeypatch.setattr("safetensors.torch.load_file", lambda *_, **__: {"other": torch.ones(1)})
    download_backbone.cache_clear()
    with pytest.raises(ModelError, match="was downloaded, but does not load"):
        downloaded(BACKBONE)


def test_a_backbone_is_pretrained_further_and_scored_at_several_sizes(tmp_path):
    project = tmp_path / "project"
    data = easy_dataset(tmp_path / "data", {"train": 16, "val": 4, "test": 4})
    init(
        project,
        data,
        f"model.backbone={BACKBONE}",
        "model={width: 0.125, resolution: 64, anchor_free: true, aux: true}",
        "pretrain={epochs: 1, high_resolution_epochs: 0}",
        "train={epochs: 3, batch: 4, workers: 1, augment: {multi_scale: 0.5}}",
    )
    errors = run("dvc", "repro", cwd=project, env=no_network(tmp_path), ok=False).stderr
    assert "set model.backbone to null" in errors and "Traceback" not in errors

    require(downloaded(BACKBONE), f"{BACKBONE} from huggingface.co")
    assert (
        "These start afresh: aux.head, aux.widen, lead.head, lead.widen, neck."
        in run("dvc", "repro", cwd=project).stdout
    )
    stem = "backbone.model.conv_stem.weight"
    fetched, pretrained, trained = (
        Weights.load(project / f"build/{name}.safetensors").tensors[stem]
        for name in ("start/weights", "pretrain/backbone", "train/weights")
    )
    assert 0 < (pretrained - fetched).abs().max() < 0.02
    assert 0 < (trained - pretrained).abs().max() < 0.02
    assert list(load(project / "reports/resolutions.json")) == ["96"]
    assert "val at 96 px" in (project / "reports/report.html").read_text()
    assert {"test/ap_at_96_px", "pretrain/accuracy_at_64"} <= runs_of(project)[1][
        0
    ].data.metrics.keys()

    model = project / "build/export/model.safetensors"
    run("yoloforge", "predict", model, data / "images/val", env=no_network(tmp_path))


def test_the_default_is_a_coco_start_that_learns_in_a_few_steps_and_names_its_licence(tmp_path):
    shared("weights/yolox_nano.onnx")
    settings = {"model.resolution": 160, "model.aux": True, "train.epochs": 1, "export.int8": True}
    result = train(
        shared("datasets/bccd"), tmp_path, settings=settings | {"export.int8_max_loss": 1}
    )
    assert result.detector.spec.name == "yolox-nano" and result.metrics["val"]["ap50"] > 0.4
    assert "Apache-2.0" in result.report.read_text()
    assert load(tmp_path / "build/export/scores.json")["models"]["INT8"]["ap50"] > 0.3

    first = JobFactory(Project(tmp_path)).job(Project(tmp_path).params).initial_network()[0]
    trained = Weights.load(tmp_path / "build/train/weights.safetensors").tensors
    moved = {k for k, t in first.state_dict().items() if not t.allclose(trained[k], rtol=1e-3)}
    assert {name.split(".")[0] for name in moved if ".norm." in name} == {"aux"}
    stages = {name.split(".")[2] for name in moved if name.startswith("backbone.")}
    assert stages == {"2", "3"}


@pytest.mark.parametrize("setting", ["model.width=0.25", "model.depth=1", "anchors.method=stock"])
def test_a_setting_that_shapes_the_model_keeps_yolov7_over_a_backbone(tmp_path, setting):
    data = easy_dataset(tmp_path / "data", {"train": 8, "val": 2, "test": 2})
    init(tmp_path / "project", data, setting)
    params = load_params(tmp_path / "project/params.yaml")
    assert (params.model.name, params.model.backbone) == ("yolov7-tiny", BACKBONE)
    assert (params.model.weights, params.train.freeze) == (None, ())
