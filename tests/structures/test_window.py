import numpy as np
import pytest
from PIL import Image, ImageDraw

from yoloforge.structures.detections import Detections
from yoloforge.structures.window import FILL, Window

seeds = pytest.mark.parametrize("seed", range(20))
whole_or_part = pytest.mark.parametrize("is_part", [False, True], ids=["whole", "part"])


def random_window(rng, is_part, least=1, most=3000):
    """Return a window whose rectangle has sides of at least `least` pixels."""
    image_size = rng.integers(least, most, 2)
    input_size = 32 * rng.integers(1, 20, 2)
    sides = rng.integers(least, image_size, endpoint=True)
    corner = rng.integers(0, image_size - sides, endpoint=True)
    crop = (*corner.tolist(), *(corner + sides).tolist()) if is_part else None
    return Window(tuple(image_size.tolist()), tuple(input_size.tolist()), crop)


def random_boxes_in(rng, box, count=30):
    corners = rng.uniform(box[:2], box[2:], (count, 2, 2))
    return np.sort(corners, 1).reshape(count, 4).astype(np.float32)


@seeds
@whole_or_part
def test_any_rectangle_fills_one_side_of_any_input_and_is_centred(seed, is_part):
    window = random_window(np.random.default_rng(seed), is_part)
    left, top, right, bottom = window.input_box
    width, height = window.input_size
    assert min(left, top) == 0
    assert width == right - left or height == bottom - top
    assert width - right - left in (0, 1)
    assert height - bottom - top in (0, 1)

    image = Image.new("RGB", window.image_size, "black")
    image.paste("white", window.image_box)
    expected = np.full((height, width, 3), FILL)
    expected[top:bottom, left:right] = 255
    assert np.array_equal(window.pixels(image), expected)


@seeds
@whole_or_part
def test_boxes_come_back_from_the_input(seed, is_part):
    rng = np.random.default_rng(seed)
    window = random_window(rng, is_part)
    boxes = np.vstack([random_boxes_in(rng, window.image_box), np.float32(window.image_box)])
    in_input = window.to_input(boxes)
    assert in_input[-1] == pytest.approx(window.input_box, abs=1e-3)
    assert window.to_image(in_input) == pytest.approx(boxes, abs=0.01)
    assert in_input.dtype == window.to_image(in_input).dtype == np.float32


@seeds
@whole_or_part
def test_pixels_and_boxes_land_together(seed, is_part):
    rng = np.random.default_rng(seed)
    window = random_window(rng, is_part, least=300, most=900)
    corner, far_corner = np.reshape(window.image_box, (2, 2))
    shares = rng.uniform([[0.05], [0.65]], [[0.35], [0.95]], (2, 2))
    box = (corner + shares * (far_corner - corner)).round().ravel()
    image = Image.new("RGB", window.image_size)
    ImageDraw.Draw(image).rectangle((box - (0, 0, 1, 1)).tolist(), "white")

    rows, columns = np.nonzero(window.pixels(image)[..., 0] > 127)
    drawn = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
    assert window.to_input(box.astype(np.float32)) == pytest.approx(drawn, abs=1)


@seeds
def test_a_part_of_an_image_maps_as_its_cut_out_does(seed):
    rng = np.random.default_rng(seed)
    part = random_window(rng, is_part=True, most=400)
    image = Image.fromarray(rng.integers(0, 256, (*part.image_size[::-1], 3), np.uint8))
    cut_out = image.crop(part.crop)
    alone = Window(cut_out.size, part.input_size)
    assert np.array_equal(part.pixels(image), alone.pixels(cut_out))

    boxes = random_boxes_in(rng, (-50, -50, 700, 700))
    detections = Detections.of(boxes, np.ones(30, np.float32), np.zeros(30, int), ["cat"])
    shifted = alone.to_image(boxes) + part.crop[:2] * 2
    assert detections.to_image(part).boxes == pytest.approx(shifted, abs=1e-3)


def test_boxes_are_clipped_to_the_window_and_those_in_the_padding_do_not_overlap():
    window = Window((1000, 1000), (100, 100), crop=(200, 300, 400, 400))
    assert window.input_box == (0, 25, 100, 75)
    boxes = np.float32([[-9, 0, 200, 50], [10, 0, 20, 25], [10, 75, 20, 99], [30, 30, 30, 40]])
    assert window.to_image(boxes)[0].tolist() == [200, 300, 400, 350]
    assert window.overlaps(boxes).tolist() == [True, False, False, False]
    assert window.to_image(boxes[:0]).shape == (0, 4)


@pytest.mark.parametrize("crop", [(-1, 0, 5, 5), (0, 0, 11, 5), (0, 0, 5, 9), (3, 3, 3, 5)])
def test_a_crop_that_is_empty_or_outside_the_image_is_refused(crop):
    with pytest.raises(ValueError, match="empty or outside a 10 by 8 image"):
        Window((10, 8), (32, 32), crop)


@pytest.mark.parametrize("size", [(640, 480), (641, 479), (1999, 1201), (50, 37)])
def test_resizing_keeps_positions_and_averages_fine_detail(size):
    window = Window(size, (96, 64))
    left, top, right, bottom = window.input_box
    x, y = np.meshgrid(*map(np.arange, size))
    ramps = [255 * (x + 0.5) / size[0], 255 * (y + 0.5) / size[1], 255 * (x % 2 == y % 2)]
    image = Image.fromarray(np.stack(ramps, -1).round().astype(np.uint8))
    expected = image.resize((right - left, bottom - top), Image.Resampling.BILINEAR)
    gaps = window.pixels(image)[top:bottom, left:right] - np.int16(expected)
    assert np.abs(gaps[..., :2]).max() <= 2
    assert size[0] < 96 or np.abs(gaps[..., 2]).mean() < 8
