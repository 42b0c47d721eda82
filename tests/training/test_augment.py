from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from support import CPU

from yoloforge.config import AugmentParams, Design, input_sides
from yoloforge.data.store import Split
from yoloforge.training.augment import Augmenter
from yoloforge.training.pool import Pool, as_input
from yoloforge.training.sampling import Sampler

SIDE = 96
GEOMETRY = AugmentParams(mosaic=0.7, mixup=0, hue=0, saturation=0, brightness=0)
NOTHING = replace(GEOMETRY, mosaic=0, zoom=0, shift=0, flip=0)


@pytest.fixture
def pool(easy, tmp_path):
    return Pool.load(Split(easy, "train"), SIDE, tmp_path, CPU)


def draw(params, step=0):
    return Sampler(seed=0, images=16, batch=8, epochs=9, sides=[SIDE], params=params).draw(step)


def test_with_everything_off_images_pass_unchanged(pool):
    choices = draw(NOTHING)
    batch = Augmenter(pool, NOTHING)(choices, SIDE)
    torch.testing.assert_close(
        batch.images, as_input(pool.pixels[choices.images[:, 0]]), atol=1e-4, rtol=0
    )
    wanted = pool.boxes.view(16, 2, 4)[choices.images[:, 0]]
    torch.testing.assert_close(batch.targets.boxes[batch.targets.real], wanted.flatten(0, 1))


def test_a_mosaic_equals_four_pasted_images(pool):
    params = replace(NOTHING, mosaic=1)
    choices = draw(params)._replace(centre_xy=torch.tensor([[40, 70]] * 8) / SIDE)
    for sample, indices in zip(
        Augmenter(pool, params)(choices, SIDE).images, choices.images, strict=True
    ):
        canvas = Image.new("RGB", (SIDE, SIDE), (114, 114, 114))
        for tile, index in enumerate(indices):
            image = Image.fromarray(pool.pixels[index].numpy()).crop(pool.windows[index].tolist())
            canvas.paste(
                image, (40 - image.width * (tile % 2 == 0), 70 - image.height * (tile < 2))
            )
        wanted = as_input(torch.tensor(np.array(canvas))[None])[0]
        torch.testing.assert_close(sample, wanted, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("step", "side"), list(enumerate([SIDE, SIDE, SIDE, 64, 128])))
def test_boxes_follow_their_pixels(pool, step, side):
    images, targets, _ = Augmenter(pool, GEOMETRY)(draw(GEOMETRY, step), side)
    y, x = torch.meshgrid(*[torch.arange(side) + 0.5] * 2, indexing="ij")

    def covered(boxes, margin):
        x1, y1, x2, y2 = boxes[:, :, None, None].unbind(1)
        return ((x > x1 - margin) & (x < x2 + margin) & (y > y1 - margin) & (y < y2 + margin)).any(
            0
        )

    assert targets.real.any()
    for image, boxes, classes, real, ignored in zip(images, *targets, strict=True):
        for channel in (0, 1):  # class 0 is red, and class 1 green
            coloured, own = image[channel] > 0.6, boxes[real & (classes == channel)]
            assert coloured[covered(own, -max(1, side / SIDE))].all()
            assert covered(torch.cat([own, ignored]), 0.5)[coloured].all()


def test_no_box_is_dropped_uncounted(pool):
    params = replace(GEOMETRY, mosaic=1, mixup=0.5)
    roomy = Augmenter(pool, params)(draw(params), SIDE)
    tight = Augmenter(pool, replace(params, max_boxes=2))(draw(params), SIDE)
    assert (
        roomy.overflow == 0 < tight.overflow == roomy.targets.real.sum() - tight.targets.real.sum()
    )
    regions = [batch.targets.ignored.any(-1).sum() for batch in (roomy, tight)]
    assert regions[1] - regions[0] == tight.overflow


def test_mixup_blends_images_and_keeps_both_sets_of_boxes(pool):
    params = replace(NOTHING, mixup=0.5)
    choices = draw(params)
    plain, mixed = Augmenter(pool, NOTHING)(choices, SIDE), Augmenter(pool, params)(choices, SIDE)
    assert 0 < choices.mix.count_nonzero() < 8
    for index, share in enumerate(choices.mix):
        wanted = (1 - share) * plain.images[index] + share * plain.images[index - 1]
        torch.testing.assert_close(mixed.images[index], wanted)
        sources = [index, index - 1] if share else [index]
        boxes = plain.targets.boxes[sources][plain.targets.real[sources]]
        assert torch.equal(mixed.targets.boxes[index][mixed.targets.real[index]], boxes)


def test_case_4_a_crowd_is_never_a_target(pool):
    crowded = replace(pool, crowd=pool.classes == 1)
    targets = Augmenter(crowded, NOTHING)(draw(NOTHING), SIDE).targets
    assert targets.classes[targets.real].tolist() == [0] * 8
    assert targets.ignored.any(-1).sum(1).tolist() == [1] * 8


def test_colour_jitter_keeps_grey_grey():
    maps = draw(AugmentParams(hue=0.3, brightness=0)).colour
    torch.testing.assert_close(maps @ torch.ones(3), torch.ones(8, 3))
    assert (maps[:, :, 0].std(0) > 0.1).all()  # while red becomes many colours


def test_the_run_ends_on_plain_images():
    params = AugmentParams(mixup=1, plain_ending=0.5)
    before, after = draw(params, step=8), draw(params, step=9)
    assert before.mosaic.all() and before.mix.all() and (before.zoom != 1).all()
    assert not (after.mosaic.any() or after.mix.any() or (after.zoom != 1).any())


def test_case_18_order_changes_each_epoch_and_ranks_share_no_image():
    sampler = Sampler(seed=1, images=40, batch=8, epochs=9, sides=[SIDE], params=GEOMETRY, ranks=2)

    def seen(epoch, rank):
        draws = [sampler.draw(5 * epoch + step, rank) for step in range(5)]
        return torch.cat([d.images[:, 0] for d in draws]).tolist()

    assert sorted(seen(0, 0) + seen(0, 1)) == sorted(seen(1, 0) + seen(1, 1)) == list(range(40))
    assert sorted(seen(0, 0)) != seen(0, 0) != seen(1, 0)


def test_workers_together_draw_what_one_would():
    one = Sampler(seed=1, images=40, batch=8, epochs=9, sides=[SIDE], params=AugmentParams())
    two = replace(one, ranks=2)
    for whole, *halves in zip(one.draw(7), two.draw(7, 0), two.draw(7, 1), strict=True):
        assert torch.equal(whole, torch.cat(halves))


def test_multi_scale_draws_a_new_size_every_ten_steps():
    sides = input_sides(Design(name="yolov2", resolution=416), 0.25)
    assert list(sides) == [320, 352, 384, 416, 448, 480, 512]
    assert list(input_sides(Design(name="yolov7-w6", resolution=128), 0.5)) == [64, 128, 192]
    sampler = Sampler(seed=1, images=40, batch=8, epochs=9, sides=sides, params=GEOMETRY)
    drawn = np.reshape([sampler.side(step) for step in range(600)], (60, 10))
    assert (drawn == drawn[:, :1]).all() and set(drawn[:, 0]) == set(sides)
