import grimp
import numpy as np
import pytest
from random_detections import NAMES, detection, random_case
from support import coco_document

from yoloforge.evaluation import bootstrap
from yoloforge.evaluation.average_precision import best_confidence, standard_aps
from yoloforge.evaluation.coco_scores import score
from yoloforge.evaluation.matching import FALSE_ALARM, HIT, Boxes, Matches
from yoloforge.evaluation.verdicts import inspect_split


def resampled(matches, weights):
    return bootstrap.named_aps(bootstrap.resampled_aps(matches, weights))


@pytest.mark.parametrize("seed", range(12))
def test_every_ap_and_curve_agrees_with_pycocotools(seed):
    labels, results = random_case(seed)
    matches = Matches.of(labels, results)
    wanted = score(labels, results)
    assert standard_aps(matches) == {key: wanted.scores[key] for key in ("ap", "ap50")}
    aps = resampled(matches, bootstrap.resamples(8, 0))
    estimates = {key: bootstrap.point_estimate(values) for key, values in aps.items()}
    assert estimates == pytest.approx({key: wanted.scores[key] for key in aps}, abs=2e-6)
    for name, curve in inspect_split(matches, 0.25)["curves"].items():
        assert curve == pytest.approx(wanted.precision_at_50[name], abs=2e-4)


def test_ap_from_rows_is_pycocotools_to_every_stored_digit_in_dense_images():
    labels, results = random_case(1, images=4, most_objects=90, most_near_each=20)
    positions = {image["id"]: position for position, image in enumerate(labels["images"])}
    rows = [
        [positions[r["image_id"]], *r["bbox"], r["score"], r["category_id"] - 1] for r in results
    ]
    matches = Matches(
        labels, Boxes.of(labels["annotations"], labels), Boxes.of_rows(np.array(rows))
    )
    assert len(matches.limited().pred) < len(results)
    wanted = score(labels, results).scores
    assert standard_aps(matches) == {key: wanted[key] for key in ("ap", "ap50")}


def test_of_two_labels_that_overlap_a_detection_equally_it_takes_the_last():
    boxes = [(1, 1, (0, 0, 50, 50), 0), (1, 1, (20, 0, 50, 50), 0)]
    labels = coco_document([(1, "a.jpg", (99, 99))], boxes, NAMES)
    results = [detection(1, 1, (10, 0, 50, 50)), detection(1, 1, (20, 0, 50, 50), 0.5)]
    matches = Matches.of(labels, results)
    assert matches.outcomes[0].tolist() == [HIT, FALSE_ALARM]
    assert standard_aps(matches)["ap50"] == score(labels, results).scores["ap50"]


def test_no_detections_score_0_and_no_objects_are_undefined():
    labels, results = random_case(0)
    assert standard_aps(Matches.of(labels, [])) == {"ap": 0, "ap50": 0}
    unlabelled = labels | {"annotations": []}
    assert standard_aps(Matches.of(unlabelled, results)) == {"ap": None, "ap50": None}


@pytest.mark.parametrize("seed", range(3))
def test_a_resample_scores_as_the_dataset_with_its_images_repeated(seed):
    labels, results = random_case(seed)
    for number, entry in enumerate(results):
        entry["score"] += number * 1e-6
    weights = bootstrap.resamples(8, 2)
    drawn = np.repeat([image["id"] for image in labels["images"]], weights[:, 2].astype(int))

    def repeated(entries):
        return [
            entry | {"image_id": new_id}
            for new_id, old_id in enumerate(drawn)
            for entry in entries
            if entry["image_id"] == old_id
        ]

    resample = labels | {
        "images": [{"id": new_id} for new_id in range(8)],
        "annotations": repeated(labels["annotations"]),
    }
    ap = resampled(Matches.of(labels, results), weights)["ap"][2]
    assert ap == pytest.approx(score(resample, repeated(results)).scores["ap"], abs=2e-6)


def test_intervals_cover_the_ap_of_a_far_larger_sample():
    def interval(seed):
        aps = resampled(Matches.of(*random_case(seed, 60)), bootstrap.resamples(60, 100))
        return bootstrap.interval(aps["ap50"])

    true_ap50 = standard_aps(Matches.of(*random_case(0, 3000)))["ap50"]
    intervals = [interval(seed) for seed in range(1, 31)]
    assert sum(low <= true_ap50 <= high for low, high in intervals) >= 25
    assert np.mean([high - low for low, high in intervals]) < 0.25


@pytest.mark.parametrize("seed", range(4))
def test_no_threshold_has_a_better_f1(seed):
    matches = Matches.of(*random_case(seed))

    def f1(confidence):
        outcomes = matches.above(confidence).outcomes[0]
        counted = np.isin(outcomes, (HIT, FALSE_ALARM)).sum()
        return (outcomes == HIT).sum() / (counted + matches.is_object.sum())

    assert f1(best_confidence(matches)) == max(map(f1, set(matches.pred.score)))


def test_validation_reaches_only_matching_and_ap_and_inspection_reaches_no_pytorch():
    """An edit to any module that validation reaches would repeat a training."""
    imports = grimp.build_graph("yoloforge", include_external_packages=True, cache_dir=None)
    reached = imports.find_upstream_modules("yoloforge.training.validation")
    assert reached & imports.find_descendants("yoloforge.evaluation") == {
        "yoloforge.evaluation.average_precision",
        "yoloforge.evaluation.matching",
    }
    assert "torch" not in imports.find_upstream_modules("yoloforge.stages.inspect")
