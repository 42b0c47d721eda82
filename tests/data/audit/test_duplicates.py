"""Identical and near-identical images, and the splits that keep them apart or together."""

import hashlib
import shutil
from collections import Counter

import numpy as np
import pytest
from PIL import ImageDraw, ImageEnhance
from scipy.sparse.csgraph import connected_components
from support import audit, easy_dataset, write
from writers import add_image, counts, found, kinds, scene, splits_of

from yoloforge.data import images as decoding
from yoloforge.data.audit.ann_index import AnnIndex
from yoloforge.data.audit.perceptual_hash import NEAR_COSINE
from yoloforge.data.shard_writer import coco_labels
from yoloforge.data.splits import MADE_SHARES, assign_splits
from yoloforge.errors import DatasetError


@pytest.fixture
def given(tmp_path):
    for seed, split in enumerate(["train"] * 4 + ["val", "test"]):
        add_image(tmp_path, f"{split}/{seed}.png", scene(seed))
    return tmp_path


def shifted(image, px=2):
    return image.crop((px, 0, image.width, image.height))


def pairs(result, kind):
    return {(finding.file, finding.other) for finding in found(result, kind)}


def test_no_duplicate_of_a_held_out_image_stays_in_train(given):
    add_image(given, "val/renamed.png", scene(0))
    add_image(given, "val/encoded.jpg", scene(1), quality=70)
    add_image(
        given, "test/smaller.webp", scene(2).resize((120, 90)), "1 0.5 0.5 0.4 0.4", quality=90
    )
    add_image(given, "test/of_val.bmp", scene(4))
    result = audit(given)
    assert pairs(result, "leaked_copy") == {
        ("train/0.png", "val/renamed.png"),
        ("train/1.png", "val/encoded.jpg"),
        ("train/2.png", "test/smaller.webp"),
        ("val/4.png", "test/of_val.bmp"),
    }
    assert counts(result) == [(1, 1), (2, 2), (3, 3)] and kinds(result) == ["leaked_copy"] * 4
    assert [f.file for f in result.findings if "different labels" in f.message] == ["train/2.png"]


def test_near_duplicates_in_given_splits_stay_and_are_marked(given):
    moved = scene(2)
    ImageDraw.Draw(moved).rectangle((80, 60, 85, 65), "white")
    add_image(given, "val/shifted.png", shifted(scene(0)))
    add_image(given, "val/darker.png", ImageEnhance.Brightness(scene(1)).enhance(0.7), "")
    add_image(given, "test/moved.png", moved)
    result = audit(given)
    assert counts(result)[0] == (4, 4) and pairs(result, "leak") == {
        ("val/shifted.png", "train/0.png"),
        ("val/darker.png", "train/1.png"),
        ("test/moved.png", "train/2.png"),
    }
    leaks = [image.get("leak") for image in coco_labels(result, "val")["images"]]
    assert leaks == [None, "train/1.png", "train/0.png"]


def test_one_backdrop_with_other_objects_is_no_leak(given):
    for file, x in (("train/left.png", 10), ("val/right.png", 120)):
        image = scene(9)
        ImageDraw.Draw(image).rectangle((x, 40, x + 30, 70), "white")
        add_image(given, file, image, f"0 {(x + 15) / 160} 0.46 0.19 0.25")
    assert kinds(audit(given)) == []


def test_a_duplicate_within_a_split_is_dropped_only_if_its_labels_agree(given):
    add_image(given, "train/again.png", scene(0))
    add_image(given, "train/other.png", scene(1), "1 0.5 0.5 0.4 0.4")
    add_image(given, "train/shifted.png", shifted(scene(2)))
    result = audit(given)
    assert {(f.kind, f.file, f.other) for f in result.findings if f.other} == {
        ("identical_image", "train/again.png", "train/0.png"),
        ("conflicting_labels", "train/other.png", "train/1.png"),
        ("near_identical", "train/shifted.png", "train/2.png"),
    }
    assert counts(result)[0] == (6, 6)


def test_a_val_folder_that_duplicates_train_is_made_anew(tmp_path):
    for seed in range(20):
        add_image(tmp_path, f"train/{seed}.png", scene(seed))
    shutil.copytree(tmp_path / "train", tmp_path / "val")
    result = audit(tmp_path)
    assert kinds(result) == ["identical_image"] * 20 + ["repeated_split"]
    assert sum(counts(result), ())[::2] >= (10, 1, 1) and len(splits_of(result)) == 20


def clips(folder, count, frames, frame):
    for clip in range(count):
        for index in range(frames):
            add_image(folder, f"clip{clip}_{index}.jpg", frame(clip, index), quality=90)
    return folder


def splits_by_clip(result):
    return {(file.partition("_")[0], split) for file, split in splits_of(result).items()}


def test_each_group_falls_in_one_split(tmp_path):
    clips(tmp_path, 5, 20, lambda clip, index: scene([clip, index]))
    assert len(splits_by_clip(audit(tmp_path))) > 5
    result = audit(tmp_path, group=r"^(clip\d+)_")
    assert len(splits_by_clip(result)) == 5 and counts(result) == [(60, 60), (20, 20), (20, 20)]
    with pytest.raises(DatasetError, match=r"data\.group: video matches no file"):
        audit(tmp_path, group="video")


def test_neighbouring_frames_stay_together_with_no_group(tmp_path):
    def pan(clip, index):
        return scene(clip, (200, 120)).crop((2 * index, 0, 2 * index + 160, 120))

    result = audit(clips(tmp_path, 5, 20, pan))
    assert len(splits_by_clip(result)) == 5 and all(images for images, _ in counts(result))


def test_roboflows_variants_of_one_photo_stay_together(tmp_path):
    for seed in range(36):
        add_image(tmp_path, f"photo{seed // 3}_jpg.rf.{seed:032x}.png", scene(seed))
    assert len(splits_by_clip(audit(tmp_path))) == 12


def test_one_scene_is_split_all_the_same_and_its_leaks_are_marked(tmp_path):
    def frame(_, index):
        image = scene(0)
        ImageDraw.Draw(image).rectangle((5 * index, 50, 5 * index + 4, 54), "white")
        return image

    result = audit(clips(tmp_path, 1, 30, frame))
    held_out = result.splits["val"] + result.splits["test"]
    assert found(result, "one_scene") and held_out and all(image.leak for image in held_out)


def test_a_group_that_given_splits_share_is_a_leak(given):
    assert pairs(audit(given, group="[04]|[1235]$"), "leak") == set()
    assert pairs(audit(given, group=r"[04](\.png)"), "leak") == {("val/4.png", "train/0.png")}


def test_adding_an_image_moves_no_other(tmp_path):
    before = splits_of(audit(easy_dataset(tmp_path, {"all": 150})))
    for name, share in (("train", 0.75), ("val", 0.15), ("test", 0.1)):
        assert list(before.values()).count(name) / 150 == pytest.approx(share, abs=0.07)
    write(tmp_path / "labels/all/all0.txt", "")
    assert splits_of(audit(easy_dataset(tmp_path, {"all": 151}))).items() > before.items()


@pytest.mark.parametrize("seed", range(20))
def test_any_three_groups_or_more_fill_every_split(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.geometric(0.05, rng.integers(3, 40)).tolist()
    sizes = {hashlib.sha256(f"{seed} {n}".encode()).hexdigest(): s for n, s in enumerate(lengths)}
    splits = assign_splits(sizes, ["val", "test"])
    assert set(splits.values()) == {"train", "val", "test"}
    for name, share in MADE_SHARES.items():
        unit_sizes = [sizes[key] for key in splits if splits[key] == name]
        assert len(unit_sizes) == 1 or sum(unit_sizes) <= 2 * share * sum(lengths)


@pytest.mark.parametrize("count", [300, 3000])
def test_the_search_agrees_with_comparing_every_pair(count):
    rng = np.random.default_rng(count)
    vectors = rng.normal(0, 25, (count, 256))
    vectors[:200] = vectors[0] + rng.normal(0, 5, (200, 256))
    for index in range(200, count // 2 + 100):  # short chains
        vectors[index] = (
            0.93 * vectors[index - 1] + 0.37 * vectors[index] if index % 4 else vectors[index]
        )
    vectors = rng.permutation(vectors).clip(-127, 127).astype(np.int8)
    units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    cosines = units @ units.T - 2 * np.eye(count)

    ann_index = AnnIndex([row.tobytes() for row in vectors])
    assert ann_index.scenes.tolist() == connected_components(cosines >= NEAR_COSINE)[1].tolist()
    assert max(Counter(ann_index.scenes.tolist()).values()) == 200
    best = cosines[::2, 1::2].max(1)
    nearest = ann_index.nearest(range(0, count, 2), range(1, count, 2))
    assert {i: cosine for i, (_, cosine) in nearest.items()} == pytest.approx(
        {2 * int(i): best[i] for i in np.flatnonzero(best >= NEAR_COSINE)}, abs=1e-5
    )


def test_only_new_images_are_decoded_again(given, tmp_path_factory, monkeypatch):
    add_image(given, "val/encoded.jpg", scene(1))
    cache = tmp_path_factory.mktemp("cache")
    opened = []
    original = decoding._opened
    audit(given, cache=cache)
    write(given / "train/0.txt", "1 0.5 0.5 0.2 0.2")
    scene(99).save(given / "train/2.png")
    fresh = audit(given)
    monkeypatch.setattr(decoding, "_opened", lambda data: opened.append(data) or original(data))
    assert audit(given, cache=cache).summary() == fresh.summary() and found(fresh, "leaked_copy")
    assert opened == [(given / "train/2.png").read_bytes()]
