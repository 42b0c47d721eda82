import os
import shutil
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import CPU, load, make_job, write

from yoloforge.data.shards import Split
from yoloforge.errors import DatasetError
from yoloforge.structures.window import Window
from yoloforge.training.loader.batch_loader import BatchLoader
from yoloforge.training.loader.cached_dataset import CachedDataset


@pytest.mark.parametrize(
    ("batch", "rank", "ranks", "first"), [(2, 0, 1, 0), (6, 1, 2, 37), (32, 0, 1, 5)]
)
def test_the_buffer_holds_what_each_step_draws(easy, tmp_path, batch, rank, ranks, first):
    job = make_job(easy, tmp_path, batch=batch, workers=ranks)
    split = Split(easy, "train")
    squares = np.stack([Window.square(split.size(i), 64).pixels(split.image(i)) for i in range(16)])
    loader = BatchLoader(job.cached_dataset("train"), job.sampler, rank, CPU)
    for step, draw in zip(range(first, first + 40), loader.draws(first), strict=False):
        assert torch.equal(draw.images, job.sampler.draw(step, rank).images)
        buffered = loader.buffer.batches.flatten(0, 1)
        assert np.array_equal(buffered[draw.buffer_rows], squares[draw.images])
        # On a GPU the next batch is being copied while the step runs.
        newest = job.sampler.draw(step + 1, rank).buffer_rows[:, -1]
        assert not torch.isin(newest, draw.buffer_rows).any()


def test_an_image_is_read_once_an_epoch_and_waiting_is_counted(easy, tmp_path, monkeypatch):
    job = make_job(easy, tmp_path, batch=4)
    read = CachedDataset.read
    asked = []

    def slowly(self, indices, pinned):
        asked.extend(indices)
        time.sleep(0.01)
        return read(self, indices)

    monkeypatch.setattr(CachedDataset, "read", slowly)
    loader = BatchLoader(job.cached_dataset("train"), job.sampler, 0, CPU)
    threads = threading.active_count()
    draws = loader.draws(0)
    for _ in range(16):
        next(draws)
    draws.close()
    assert np.bincount(asked).tolist() == [8] * 16  # four epochs, and as many steps ahead
    assert loader.waited_s > 0
    assert threading.active_count() == threads


def test_a_label_edit_decodes_nothing_and_a_full_cache_parses_nothing(easy, tmp_path):
    dataset = shutil.copytree(easy, tmp_path / "dataset")
    cache = tmp_path / "cache"
    before = CachedDataset.of(Split(dataset, "train"), 64, cache)
    before.fill_cache()
    coco = load(dataset / "train.json")
    write(dataset / "train.json", coco | {"annotations": coco["annotations"][1:]})
    shutil.rmtree(dataset / "train")
    after = CachedDataset.of(Split(dataset, "train"), 64, cache)
    after.fill_cache()
    assert after.read([3, 0]).equal(
        CachedDataset.of(Split(easy, "train"), 64, tmp_path).read([3, 0])
    )
    assert after.path == before.path
    assert after.labels.boxes.equal(before.labels.boxes[1:])
    split = Split(dataset, "train")
    CachedDataset.of(split, 64, cache)
    assert "coco" not in vars(split)


def test_new_images_replace_the_old_ones_of_their_split_and_size(easy, tmp_path):
    dataset = shutil.copytree(easy, tmp_path / "dataset")
    cache = tmp_path / "cache"

    def decoded(name, side):
        split = CachedDataset.of(Split(dataset, name), side, cache)
        split.fill_cache()
        return split.path

    old = decoded("train", 64)
    others = [decoded("train", 96), decoded("val", 64)]
    coco = load(dataset / "train.json")
    write(dataset / "train.json", coco | {"images": coco["images"][::-1]})
    new = decoded("train", 64)
    assert new != old
    assert set(cache.rglob("*.rgb")) == {new, *others}


def test_a_full_disk_and_a_damaged_cache_are_named(easy, tmp_path, monkeypatch):
    split = CachedDataset.of(Split(easy, "train"), 64, tmp_path)
    split.fill_cache()
    os.truncate(split.path, split.path.stat().st_size - 1)
    with pytest.raises(DatasetError, match="cut short; delete it"):
        split.read([15])
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**8))
    with pytest.raises(DatasetError, match=r"take 0\.8 GB at 4096 px, and this disk has 0\.1 GB"):
        CachedDataset.of(Split(easy, "train"), 4096, tmp_path).fill_cache()
