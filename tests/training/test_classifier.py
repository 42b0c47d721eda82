from dataclasses import replace

import numpy as np
import pytest
import torch
from support import COLOURS, load, make_job, picture, small_spec, write

from yoloforge.config.schema import ModelParams, Params, PretrainParams, TrainParams
from yoloforge.data.shards import Split
from yoloforge.data.source.class_folders import class_folders
from yoloforge.errors import DatasetError
from yoloforge.models.weights import Weights
from yoloforge.project.fingerprints import pretrain_fingerprint
from yoloforge.project.jobs import classifier_job, with_classifier_backbone
from yoloforge.project.paths import Project
from yoloforge.training.classifier.crops import from_boxes


def test_crops_show_their_class_and_the_background_no_object(easy, tmp_path):
    crops = from_boxes(Split(easy, "train"), seed=0)
    middles = crops.decode(64, tmp_path)[:, 32, 32]
    assert crops.class_count == 3
    assert np.bincount(crops.classes)[:2].tolist() == [16, 16]
    for index, colour in enumerate(COLOURS.values()):
        assert np.abs(middles[crops.classes == index].astype(int) - colour).max() < 10
    assert middles[crops.classes == 2].max() < 40


def test_a_backbone_learns_a_folder_per_class_and_the_detector_starts_from_it(
    easy, tmp_path, monkeypatch
):
    for name in COLOURS:
        for index in range(30):
            box = (name, (index, 10, index + 25, 35))
            picture(tmp_path / "classes" / name / f"set{index % 2}" / f"{index}.JPG", boxes=[box])
    monkeypatch.chdir(write(tmp_path / "params.yaml", "").parent)
    spec = small_spec(depth=0.5)
    project = Project()
    pretrain = PretrainParams(epochs=10, source="classes", batch=8)
    params = Params(model=ModelParams().reshaped(spec.shape), pretrain=pretrain)

    def job_for(params):
        return classifier_job(project, params, start=None)

    job = job_for(params)
    job.complete()
    assert [(p["resolution"], p["accuracy"]) for p in load(job.phases_path)] == [(64, 1), (128, 1)]
    again = replace(job, code="edited")
    again.complete()
    assert again.backbone_path.read_bytes() == job.backbone_path.read_bytes()

    detector = with_classifier_backbone(make_job(easy, tmp_path, spec=spec), job.backbone_path)
    backbone = detector.initial_network()[0].backbone.state_dict(prefix="backbone.")
    torch.testing.assert_close(backbone, Weights.load(job.backbone_path).tensors)

    unrelated = replace(params, model=replace(params.model, aux=True), train=TrainParams(lr=1))
    assert job_for(unrelated).backbone_path == job.backbone_path
    before = pretrain_fingerprint(params.pretrain, tmp_path)
    (tmp_path / "classes/red/set0/0.JPG").rename(tmp_path / "classes/green/moved.JPG")
    assert job_for(params).backbone_path != job.backbone_path
    assert pretrain_fingerprint(params.pretrain, tmp_path) != before


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["cat/a.jpg", "dog/b.jpg", "c.jpg"], "has no class"),
        (["Train/cat/a.jpg", "val/cat/b.jpg"], "holds splits"),
        (["cat/a.jpg", "dog/notes.txt"], "two or more classes"),
    ],
)
def test_a_source_without_a_folder_for_each_class_is_refused(tmp_path, files, message):
    for file in files:
        write(tmp_path / file, "")
    with pytest.raises(DatasetError, match=message):
        class_folders(tmp_path)
