"""The real FiftyOne and MongoDB, on a project with made-up detections.

Each test starts from the state that the one before it left.
"""

from contextlib import chdir

import pytest
from support import audit, require, write, yoloforge
from writers import add_image, scene

from yoloforge.data.fixes import edit_fixes, read_fixes
from yoloforge.data.records import Label
from yoloforge.data.shard_writer import write_dataset
from yoloforge.data.shards import Split
from yoloforge.errors import YoloforgeError
from yoloforge.evaluation.error_causes import CAUSES
from yoloforge.evaluation.label_issues import find_suspects
from yoloforge.evaluation.matching import Matches
from yoloforge.integrations.fiftyone.database import (
    fiftyone_database,
    fiftyone_has_mongod,
    find_mongod,
)
from yoloforge.project.paths import Project
from yoloforge.stages.inspect import find_errors
from yoloforge.utils.files import read_json, write_json

CAT, DOG = [16, 12, 48, 36], [96, 72, 48, 36]
ROWS = "0 .25 .25 .3 .3\n1 .75 .75 .3 .3"
SEEN = {  # Every other image's objects are detected as they are labelled.
    "val/10.png": [(1, CAT), (1, DOG)],
    "val/11.png": [(0, [34, 12, 48, 36]), (1, DOG)],
    "val/12.png": [(0, CAT), (0, [17, 12, 48, 36]), (1, DOG), (1, [20, 90, 20, 20])],
    "val/13.png": [(1, DOG), (0, [120, 72, 48, 36])],
}


def ingest(project):
    result = audit("source", fixes=read_fixes(project.fixes))
    write_dataset(result, project.dataset)
    write_json(project.audit, result.summary())


def finish_run(project):
    for name in ("val", "test"):
        results = [
            {"image_id": image["id"], "category_id": k, "bbox": box, "score": 0.9 - n / 100}
            for image in Split(project.dataset, name).images
            for n, (k, box) in enumerate(SEEN.get(image["file_name"], [(0, CAT), (1, DOG)]))
        ]
        write_json(project.predictions(name), results)
    val = Matches.of(read_json(project.labels("val")), read_json(project.predictions("val")))
    errors = find_errors(project, ["val", "test"], 0.25) | {"suspects": find_suspects(val, "val")}
    write_json(project.errors, errors)
    return errors


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    require(find_mongod() or fiftyone_has_mongod(), "MongoDB")
    folder = write(tmp_path_factory.mktemp("viewer") / "params.yaml", "{}").parent
    for seed, split in enumerate(["train"] * 10 + ["val"] * 30 + ["test"] * 2):
        add_image(folder / "source", f"{split}/{seed}.png", scene(seed), ROWS)
    add_image(folder / "source", "test/leak.png", scene(0).point(lambda v: v // 2), ROWS)
    with chdir(folder):
        project = Project()
        with fiftyone_database(project.viewer_database):
            ingest(project)
            yield project


def view(project):
    from yoloforge.integrations.fiftyone.dataset import up_to_date

    return up_to_date(project)


def pull(project):
    from yoloforge.integrations.fiftyone import pulling

    return pulling.pull(project)


def sample(dataset, file):
    return dataset.one({"file": file})


def test_the_dataset_shows_before_any_training(project):
    dataset = view(project)
    assert dataset.count_values("split") == {"train": 10, "val": 30, "test": 3}
    assert dataset.count("labels.detections") == 86
    assert dataset.count("detections.detections") == 0
    assert set(dataset.load_saved_view("Leaks").values("file")) == {"train/0.png", "test/leak.png"}
    assert len(dataset.load_saved_view("Audit findings")) == 2
    sidebar = {group.name: group.paths for group in dataset.app_config.sidebar_groups}
    assert "metadata.width" in sidebar["metadata"]


def test_its_counts_and_views_are_the_reports(project):
    errors = finish_run(project)
    dataset = view(project)
    val = errors["splits"]["val"]
    in_val = dataset.match({"split": "val"})
    assert in_val.count_values("labels.detections.verdict") == {
        "hit": val["hits"],
        "miss": val["misses"],
    }
    assert (
        in_val.count_values("detections.detections.verdict")["false alarm"] == val["false_alarms"]
    )
    for cause, file in zip(CAUSES, (10, 11, 13, 12, 12, 13), strict=True):
        shown = dataset.load_saved_view(f"Cause: {cause}")
        boxes = shown.count("labels.detections" if cause == "missed" else "detections.detections")
        assert shown.values("file") == [f"val/{file}.png"]
        assert boxes == val["errors"][cause]["count"] == 1
    assert dataset.load_saved_view("Worst images").first().errors == 2
    scores = dataset.load_saved_view("Suspects").values("suspects.confidence")
    assert scores == [suspect["score"] for suspect in errors["suspects"]]
    assert len(scores) >= 4


def test_decisions_become_fixes_once_and_can_be_taken_back(project):
    import fiftyone as fo

    dataset = view(project)
    loose = sample(dataset, "val/11.png")
    edited = sample(dataset, "train/1.png")
    dropped = sample(dataset, "train/2.png")
    dataset.load_saved_view("Suspects").match({"file": "val/10.png"}).tag_samples("accept")
    loose.labels.detections[0].tags = ["Accept", "mine"]
    first, second = edited.labels.detections
    first.bounding_box = [0.1, 0.1, 0.5, 0.5]
    second.tags = ["drop"]
    edited.labels.detections.append(fo.Detection(label="dog", bounding_box=[0, 0, 0.1, 0.1]))
    dropped.tags = ["drop"]
    for each in (loose, edited, dropped):
        each.save()
    assert "labels changed" in yoloforge("pull").stdout
    assert pull(project) == ([], [])
    assert len(read_fixes(project.fixes)) == 6

    edited.labels.detections[1].tags = []
    edited.save()
    assert "Taken back" in yoloforge("pull").stdout
    assert {
        (f.image, f.was and f.was.name, f.now and f.now[:2]) for f in read_fixes(project.fixes)
    } == {
        ("val/10.png", "cat", ("dog", (16, 12, 64, 48))),
        ("val/11.png", "cat", ("cat", (34, 12, 82, 48))),
        ("train/1.png", "cat", ("cat", (16, 12, 96, 72))),
        ("train/1.png", None, ("dog", (0, 0, 16, 12))),
        ("train/2.png", None, None),
    }


def test_a_new_run_shows_the_fixes_and_wipes_no_tag_or_edit(project):
    dataset = view(project)
    pulled = read_fixes(project.fixes)
    later = sample(dataset, "train/3.png")
    odd = sample(dataset, "val/12.png")
    later.tags = ["blurry"]
    later.labels.detections[0].label = "dog"
    del later.labels.detections[1]
    odd.detections.detections[0].tags = ["odd"]
    odd.suspects.detections[0].tags = ["accept"]
    later.save()
    odd.save()

    add_image(project.home / "source", "train/new.png", scene(99), ROWS)
    ingest(project)
    finish_run(project)
    dataset = view(project)
    assert len(dataset) == 43
    assert "train/2.png" not in dataset.values("file")
    assert [x.verdict for x in sample(dataset, "val/10.png").labels.detections] == ["hit"] * 2
    assert dataset.count_sample_tags() == {"blurry": 1}
    assert dataset.count_label_tags() == {"accept": 1, "mine": 1, "odd": 1}

    pull(project)
    fixes = read_fixes(project.fixes)
    assert fixes[:5] == pulled
    assert sorted(fix.image for fix in fixes[5:]) == ["train/3.png"] * 2 + ["val/12.png"]


def test_an_applied_fix_is_never_taken_back_and_a_deleted_line_stays_out(project):
    applied = read_fixes(project.fixes)
    ingest(project)
    view(project)
    assert pull(project) == ([], [])

    dataset = view(project)
    dataset.match({"file": "train/4.png"}).tag_labels("drop")
    added, _ = pull(project)
    edit_fixes(project.fixes, [], added[:1])
    assert pull(project) == ([], [])
    assert read_fixes(project.fixes) == applied + added[1:]
    dataset.match({"file": "train/4.png"}).untag_labels("drop")
    assert pull(project) == ([], added[1:])


def test_work_follows_a_label_that_moves_or_is_renamed_in_the_source(project):
    dataset = view(project)
    edited = sample(dataset, "train/5.png")
    deleted = sample(dataset, "train/6.png")
    edited.labels.detections[0].label = "dog"
    edited.labels.detections[1].tags = ["mine"]
    del deleted.labels.detections[0]
    edited.save()
    deleted.save()
    for number in (5, 6):
        write(project.home / f"source/train/{number}.txt", "0 .3 .25 .3 .3\n0 .75 .75 .3 .3")
    ingest(project)
    boxes = sample(view(project), "train/5.png").labels.detections
    assert [(box.label, box.tags) for box in boxes] == [("dog", []), ("cat", ["mine"])]
    moved = Label("cat", (24, 12, 72, 48))
    assert [(fix.image, fix.was, fix.now) for fix in pull(project)[0]] == [
        ("train/5.png", moved, moved._replace(name="dog")),
        ("train/6.png", moved, None),
    ]


def test_a_box_edited_again_after_its_pull_is_one_box(project):
    def drag(box):
        image = sample(view(project), "train/7.png")
        image.labels.detections[0].bounding_box = box
        image.save()

    drag([-0.1, 0.5, 0.4, 0.6])
    pull(project)
    drag([0.5, 0, 0.25, 0.25])
    ingest(project)
    view(project)
    (fix,), _ = pull(project)
    assert (fix.was.box, fix.now.box) == ((0, 60, 48, 120), (80, 0, 120, 30))


def test_an_image_that_leaves_and_returns_keeps_its_edits_but_not_an_applied_drop(project):
    dataset = view(project)
    away = project.home / "source/train/8.png"
    dataset.match({"file": "train/9.png"}).tag_samples(["drop", "dark"])
    drops, _ = pull(project)
    edited = sample(dataset, "train/8.png")
    del edited.labels.detections[0]
    edited.save()
    away.rename(project.home / "away")
    ingest(project)
    assert view(project).exists("split", False).values("file") == ["train/8.png", "train/9.png"]
    (project.home / "away").rename(away)
    edit_fixes(project.fixes, [], drops)
    ingest(project)
    assert sample(view(project), "train/9.png").tags == ["dark"]
    assert [(fix.image, fix.was.name) for fix in pull(project)[0]] == [("train/8.png", "cat")]


def test_an_images_tags_never_reach_its_suspects(project):
    finish_run(project)
    view(project).exists("suspect").tag_samples("seen")
    view(project).load_saved_view("Suspects").reload()
    dataset = view(project)
    assert dataset.count("suspects.detections")
    assert "seen" not in dataset.count_label_tags()


def test_a_second_view_does_no_work(project, monkeypatch):
    monkeypatch.setattr("yoloforge.integrations.fiftyone.dataset._refresh", None)
    assert len(view(project)) == 43


def test_errors_in_a_later_format_are_refused(project):
    write_json(project.errors, read_json(project.errors) | {"format": 3})
    with pytest.raises(YoloforgeError, match=r"errors\.json: has format 3.*upgrade yoloforge"):
        view(project)
