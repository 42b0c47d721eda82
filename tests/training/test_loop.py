from dataclasses import replace

import pytest
from support import CPU, HEADS, PAIRINGS, audit, easy_dataset, make_job, small_spec

from yoloforge.config.schema import AugmentParams, LossParams
from yoloforge.data.shard_writer import write_dataset
from yoloforge.data.shards import Split
from yoloforge.evaluation.coco_scores import score
from yoloforge.inference.detector import Detector
from yoloforge.inference.postprocessing import SCORING_CONFIDENCE
from yoloforge.models.weights import save_network
from yoloforge.training.loop import train
from yoloforge.training.validation import Validator


def epochs_of(job, until=None, device=CPU):
    return [progress.epoch for progress in train(job, device, until) if progress.epoch]


@pytest.fixture
def eight(tmp_path):
    """Eight easy images, which are also the val split."""
    result = audit(easy_dataset(tmp_path / "source", {"train": 8, "val": 1, "test": 1}))
    splits = dict.fromkeys(result.splits, result.splits["train"])  # ingest would not allow this
    write_dataset(replace(result, splits=splits), tmp_path / "dataset")
    return tmp_path / "dataset"


@pytest.mark.parametrize(("head", "assigner"), PAIRINGS)
def test_every_head_and_assigner_learns(eight, tmp_path, head, assigner):
    job = make_job(
        eight,
        tmp_path,
        spec=small_spec(depth=0.5, **HEADS[head]),
        epochs=500 if (head, assigner) == ("yolov7", "best-anchor") else 160,  # it learns slowly
        val_every=500,
        loss=LossParams(assigner=assigner),
        augment=AugmentParams(mosaic=0, mixup=0, zoom=0, shift=0, flip=0),
    )
    *_, before_last, last = epochs_of(job)
    assert before_last.val_ap50 is None
    assert last.val_ap50 > 0.9


def test_multi_scale_training_learns_sizes_that_plain_training_does_not(eight, tmp_path):
    def ap50_by_size(multi_scale):
        augment = AugmentParams(mosaic=0, mixup=0, zoom=0, shift=0, multi_scale=multi_scale)
        spec = small_spec(depth=0.5, resolution=96, anchor_free=True)
        job = make_job(eight, tmp_path, spec=spec, epochs=200, val_every=200, augment=augment)
        epochs_of(job)
        return [Validator(job.split("val"), s, tmp_path)(job.best_network())[1] for s in (64, 128)]

    assert min(ap50_by_size(0.34)) > 0.9 > min(ap50_by_size(0))


def test_a_dataset_smaller_than_its_batch_is_learnt(eight, tmp_path):
    job = make_job(eight, tmp_path, batch=32, epochs=300, val_every=300)
    assert job.sampler.steps == 300
    epochs_of(job)

    save_network(job.best_network().fused(), tmp_path / "model.safetensors")
    detector = Detector.load(tmp_path / "model.safetensors")
    split = Split(job.dataset, "val")
    results = [
        result
        for index, image in enumerate(split.images)
        for result in detector(split.image(index), SCORING_CONFIDENCE).as_coco(
            image["id"], split.class_ids
        )
    ]
    scores = score(split.coco, results).scores
    best = job.checkpoints.latest().best
    assert scores["ap50"] > 0.9
    assert (best.val_ap, best.val_ap50) == pytest.approx((scores["ap"], scores["ap50"]), abs=1e-3)


def test_validating_less_often_changes_no_step_and_still_scores_the_last(easy, tmp_path):
    often, seldom = (epochs_of(make_job(easy, tmp_path, epochs=5, val_every=n)) for n in (1, 3))
    unscored = [replace(epoch, val_ap=None, val_ap50=None) for epoch in often]
    assert seldom == [unscored[0], often[1], *unscored[2:4], often[4]]


def test_with_an_empty_val_split_the_last_epoch_is_kept(tmp_path):
    result = audit(easy_dataset(tmp_path / "source", {"train": 2, "val": 1, "test": 1}))
    write_dataset(replace(result, splits=result.splits | {"val": []}), tmp_path / "dataset")
    job = make_job(tmp_path / "dataset", tmp_path, epochs=3)
    assert [epoch.val_ap for epoch in epochs_of(job)] == [None] * 3
    assert job.checkpoints.latest().best.epoch == 3


def test_a_fold_trains_as_the_dataset_without_its_images_would(tmp_path):
    result = audit(easy_dataset(tmp_path / "source", {"train": 6, "val": 1, "test": 1}))
    kept = [image for n, image in enumerate(result.splits["train"]) if n not in (0, 3)]
    write_dataset(result, tmp_path / "whole")
    write_dataset(replace(result, splits=result.splits | {"train": kept}), tmp_path / "part")
    fold = replace(make_job(tmp_path / "whole", tmp_path / "a", epochs=3, batch=2), left_out=(0, 3))
    subset = make_job(tmp_path / "part", tmp_path / "b", epochs=3, batch=2)
    assert epochs_of(fold) == epochs_of(subset)
