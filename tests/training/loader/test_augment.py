from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from support import CPU

from yoloforge.config.catalogue import input_sides
from yoloforge.config.schema import ArchConfig, AugmentParams
from yoloforge.data.shards import Split
from yoloforge.models.network import as_input
from yoloforge.training.loader.augment import Augmenter
from yoloforge.training.loader.batch_loader import BatchLoader
from yoloforge.training.loader.cached_dataset import CachedDataset
from yoloforge.training.loader.sampler import AugmentDraw, Sampler

SIDE = 96
GEOMETRY = AugmentParams(mosaic=0.7, mixup=0, hue=0, saturation=0, brightness=0, zoom=0.4)
NOTHING = replace(GEOMETRY, mosaic=0, zoom=0, shift=0, flip=0)


@pytest.fixture
def split(easy, tmp_path):
    return CachedDataset.of(Split(easy, "train"), SIDE, tmp_path)


def sampler_of(params, **changes):
    model = ArchConfig(resolution=SIDE)
    return replace(
        Sampler(seed=0, images=16, batch=8, epochs=9, model=model, params=params), **changes
    )


def draw(params, step=0):
    return sampler_of(params).draw(step)


def augmented(split, params, step=0, side=SIDE, **changes):
    loader = BatchLoader(split, sampler_of(params), 0, CPU)
    return Augmenter(loader.buffer, params)(next(loader.draws(step))._replace(**changes), side)


def test_with_everything_off_images_pass_unchanged(split):
    indices = draw(NOTHING).images[:, 0]
    batch = augmented(split, NOTHING)
    torch.testing.assert_close(batch.images, as_input(split.read(indices.tolist())))
    wanted = split.labels.boxes.view(16, 2, 4)[indices]
    torch.testing.assert_close(batch.targets.boxes[batch.targets.valid], wanted.flatten(0, 1))


@pytest.mark.parametrize(("zoom", "flip"), [(1, False), (2, False), (1, True)])
def test_a_mosaic_equals_four_pasted_images(split, zoom, flip):
    params = replace(NOTHING, mosaic=1, flip=flip)
    placed = {"centre_xy": torch.tensor([[40, 70]] * 8) / SIDE, "zoom": torch.full([8], zoom)}
    samples = augmented(split, params, **placed).images
    for sample, indices in zip(samples, draw(params).images.tolist(), strict=True):
        canvas = Image.new("RGB", (SIDE, SIDE), (114, 114, 114))
        for tile, (index, square) in enumerate(zip(indices, split.read(indices), strict=True)):
            image = Image.fromarray(square.numpy()).crop(split.labels.input_boxes[index].tolist())
            image = image.resize((zoom * image.width, zoom * image.height), Image.NEAREST)
            canvas.paste(
                image, (40 - image.width * (tile % 2 == 0), 70 - image.height * (tile < 2))
            )
        wanted = as_input(torch.tensor(np.array(canvas))[None])[0]
        torch.testing.assert_close(sample, wanted.flip(-1) if flip else wanted)


@pytest.mark.parametrize(("step", "side"), list(enumerate([SIDE, SIDE, SIDE, 64, 128])))
def test_boxes_follow_their_pixels(split, step, side):
    images, targets, _ = augmented(split, GEOMETRY, step, side)
    y, x = torch.meshgrid(*[torch.arange(side) + 0.5] * 2, indexing="ij")

    def covered(boxes, margin):
        x1, y1, x2, y2 = boxes[:, :, None, None].unbind(1)
        inside = (x > x1 - margin) & (x < x2 + margin) & (y > y1 - margin) & (y < y2 + margin)
        return inside.any(0)

    assert targets.valid.any()
    for image, boxes, classes, valid, ignored in zip(images, *targets, strict=True):
        for channel in (0, 1):  # class 0 is red, and class 1 green
            coloured = image[channel] > 0.6
            gt = boxes[valid & (classes == channel)]
            assert coloured[covered(gt, -max(1, side / SIDE))].all()
            assert covered(torch.cat([gt, ignored]), 0.7 * side / SIDE)[coloured].all()


def test_no_box_is_dropped_uncounted(split):
    params = replace(GEOMETRY, mosaic=1, mixup=0.5)
    roomy = augmented(split, params)
    tight = augmented(split, replace(params, max_boxes=2))
    assert roomy.overflow == 0
    assert 0 < tight.overflow == roomy.targets.valid.sum() - tight.targets.valid.sum()
    regions = [batch.targets.ignored.any(-1).sum() for batch in (roomy, tight)]
    assert regions[1] - regions[0] == tight.overflow


def test_mixup_blends_images_and_keeps_both_sets_of_boxes(split):
    params = replace(NOTHING, mixup=0.5)
    choices = draw(params)
    plain = augmented(split, NOTHING)
    mixed = augmented(split, params)
    assert 0 < choices.mix.count_nonzero() < 8
    for index, weight in enumerate(choices.mix):
        wanted = (1 - weight) * plain.images[index] + weight * plain.images[index - 1]
        torch.testing.assert_close(mixed.images[index], wanted)
        sources = [index, index - 1] if weight else [index]
        boxes = plain.targets.boxes[sources][plain.targets.valid[sources]]
        assert torch.equal(mixed.targets.boxes[index][mixed.targets.valid[index]], boxes)


def test_a_crowd_is_never_a_target(split):
    crowded = replace(split, labels=split.labels._replace(crowd=split.labels.classes == 1))
    targets = augmented(crowded, NOTHING).targets
    assert targets.classes[targets.valid].tolist() == [0] * 8
    assert targets.ignored.any(-1).sum(1).tolist() == [1] * 8


def test_colour_jitter_keeps_grey_grey():
    maps = draw(AugmentParams(hue=0.3, brightness=0)).colour
    torch.testing.assert_close(maps @ torch.ones(3), torch.ones(8, 3))
    assert (maps[:, :, 0].std(0) > 0.1).all()  # red becomes many colours


def test_the_run_ends_on_plain_images():
    params = AugmentParams(mixup=1, plain_ending=0.5)
    before = draw(params, step=8)
    after = draw(params, step=9)
    assert before.mosaic.all() and before.mix.all() and (before.zoom != 1).all()
    assert not (after.mosaic.any() or after.mix.any() or (after.zoom != 1).any())


def test_the_order_changes_each_epoch_and_ranks_share_no_image():
    sampler = sampler_of(GEOMETRY, images=40, ranks=2)

    def seen(epoch, rank):
        draws = [sampler.draw(5 * epoch + step, rank) for step in range(5)]
        return torch.cat([d.images[:, 0] for d in draws]).tolist()

    assert sorted(seen(0, 0) + seen(0, 1)) == sorted(seen(1, 0) + seen(1, 1)) == list(range(40))
    assert sorted(seen(0, 0)) != seen(0, 0) != seen(1, 0)


def test_workers_together_draw_what_one_would():
    one, two = (sampler_of(AugmentParams(mixup=0.5), ranks=ranks) for ranks in (1, 2))
    for field in set(AugmentDraw._fields) - {"buffer_rows"}:
        halves = [getattr(two.draw(3, rank), field) for rank in (0, 1)]
        assert torch.equal(getattr(one.draw(3), field), torch.cat(halves))


def test_multi_scale_draws_a_new_size_every_ten_steps():
    model = ArchConfig(name="yolov2", resolution=416)
    sides = input_sides(model, 0.25)
    assert list(sides) == [320, 352, 384, 416, 448, 480, 512]
    assert list(input_sides(ArchConfig(name="yolov7-w6", resolution=128), 0.5)) == [64, 128, 192]
    sampler = sampler_of(AugmentParams(multi_scale=0.25, first_size=1), model=model, epochs=300)
    drawn = np.reshape([sampler.side(step) for step in range(600)], (60, 10))
    assert (drawn == drawn[:, :1]).all()
    assert set(drawn[:, 0]) == set(sides)


@pytest.mark.parametrize(
    ("name", "wanted"), [("yolov7", [128, 160, 192, 224, 256]), ("yolov7-w6", [128, 192, 256])]
)
def test_the_size_rises_to_the_models_own_by_the_plain_ending(name, wanted):
    params = AugmentParams(first_size=0.5, plain_ending=0.2)
    model = ArchConfig(name=name, resolution=256)
    sides = [sampler_of(params, model=model, epochs=50).side(step) for step in range(100)]
    assert sides == sorted(sides)
    assert sorted(set(sides)) == wanted
    assert sides[80] == 256
