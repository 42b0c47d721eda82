import json
import re
from dataclasses import replace
from types import SimpleNamespace

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from support import REPOSITORY, blotches, export_to, manual_block, small_spec, used_network

from yoloforge import Detector
from yoloforge.config.schema import ExportParams
from yoloforge.errors import ModelError
from yoloforge.export.exporter import extent_for, shaped_graph
from yoloforge.export.onnx_file import graph_of, save_onnx
from yoloforge.inference.postprocessing import postprocess
from yoloforge.inference.runtimes import as_input, load_runtime
from yoloforge.models.heads import Implicit
from yoloforge.models.network import InferenceModel
from yoloforge.models.spec import ModelSpec
from yoloforge.structures.window import Window

SIZES = [(1280, 720), (333, 500), (17, 900)]
FILES = ["model.safetensors", "model.onnx"]
DYNAMIC = "model.dynamic.onnx"
INPUT = (96, 64)


@pytest.mark.parametrize("file", FILES)
def test_case_30_exports_detect_what_the_trained_model_does(network, exported, file):
    frames = [Window(size, INPUT) for size in ((1280, 720), (500, 333), (900, 17))]
    batch = as_input(np.stack([frame.pixels(blotches(frame.size)) for frame in frames]))
    with torch.no_grad():
        trained = [output.numpy() for output in InferenceModel(network)(torch.from_numpy(batch))]
    together = load_runtime(exported / file)[0](batch)
    for index, frame in enumerate(frames):
        wanted, batched = (
            postprocess(b[index], s[index], frame, network.spec, 0.001)
            for b, s in (trained, together)
        )
        for detections in (batched, Detector.load(exported / file)(blotches(frame.size), 0.001)):
            assert len(detections) == len(wanted) > 0
            for box, score, label in wanted:
                same = np.abs(detections.boxes - box).max(1) < 0.5
                same &= np.abs(detections.scores - score) < 1e-3
                assert label in np.array(detections.labels)[same]


@pytest.mark.parametrize("file", [*FILES, DYNAMIC])
@pytest.mark.parametrize(
    ("size", "input_size"), [((720, 1280), (64, 96)), ((500, 500), (96, 96)), ((17, 900), (32, 96))]
)
def test_an_image_of_another_shape_is_seen_at_the_trained_scale(
    network, exported, file, size, input_size
):
    frame = Window(size, input_size)
    images = torch.from_numpy(as_input(frame.pixels(blotches(size))[None]))
    with torch.no_grad():
        boxes, scores = (
            output[0].numpy() for output in InferenceModel(network, input_size)(images)
        )
    wanted = postprocess(boxes, scores, frame, network.spec, 0.001)
    found = Detector.load(exported / file)(blotches(size), 0.001)
    assert len(found) == len(wanted) > 0 and found.scores == pytest.approx(wanted.scores, abs=1e-4)
    assert np.sort(found.boxes, 0) == pytest.approx(np.sort(wanted.boxes, 0), abs=0.1)


class Windows(torch.nn.Module):
    """Splits its map as attention does, by a shape that the graph holds as a constant."""

    def forward(self, x):
        return x.flatten(2).softmax(-1).unflatten(2, x.shape[2:]) + x


def test_layers_that_take_one_size_get_a_square_and_their_older_files_still_open(
    tmp_path, monkeypatch, capsys
):
    network = used_network(small_spec(name="yolov2", depth=0.1, resolution=96, extent=(1.0, 0.5)))
    network.backbone.stages[0].append(Windows())
    save_onnx(rectangle := graph_of(network.fused()), network.fused().spec, tmp_path / "old.onnx")
    detector = Detector.load(tmp_path / "old.onnx")
    assert all(len(detector(blotches(size), 0)) for size in ((300, 600), (300, 300)))
    assert capsys.readouterr().err.count("export it again") == 1

    monkeypatch.setattr("yoloforge.export.exporter.graph_of", lambda *_: rectangle)
    network.spec = replace(network.spec, extent=(1.0, 1.0))
    shaped_graph(network, photos([(600, 300)]), ExportParams())
    assert network.spec.input_size == (96, 96)


def test_case_37_detections_are_bounded_by_count_alone(exported):
    runtime, spec = load_runtime(exported / "model.onnx")
    frame, spec = Window((96, 96), INPUT), replace(spec, max_detections=100)
    images = as_input(np.stack([frame.pixels(blotches((96, 96), seed)) for seed in range(32)]))
    for image, boxes, scores in zip(images, *runtime(images), strict=True):
        alone = postprocess(*(output[0] for output in runtime(image[None])), frame, spec, 0.001)
        in_batch = postprocess(boxes, scores, frame, spec, 0.001)
        assert len(alone) == len(in_batch) == 100
        assert np.allclose(alone.scores, in_batch.scores, atol=1e-6)


def test_the_files_hold_the_deployed_model_and_nothing_else(network, exported):
    assert sorted(path.name for path in exported.iterdir()) == sorted([*FILES, DYNAMIC])
    assert not [k for k in load_file(exported / "model.safetensors") if "aux" in k or "norm" in k]
    model = onnx.load(exported / "model.onnx")
    onnx.checker.check_model(model)
    shape = [
        side.dim_param or side.dim_value for side in model.graph.input[0].type.tensor_type.shape.dim
    ]
    assert shape == ["batch", 3, 64, 96]
    assert "BatchNormalization" not in {node.op_type for node in model.graph.node}
    assert str(REPOSITORY).encode() not in (exported / "model.onnx").read_bytes()
    assert Detector.load(exported / "model.onnx").spec == network.fused().spec


def test_drift_fails_the_export(tmp_path, monkeypatch):
    monkeypatch.setattr(Implicit, "folded", lambda self: self.conv)  # forgets the vectors
    with pytest.raises(ModelError, match="drifts from the trained model"):
        export_to(tmp_path, used_network(small_spec()), opset=22)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", [*FILES, "model.pt"])
def test_a_file_that_is_no_model_is_named(tmp_path, name):
    (tmp_path / name).write_text("not a model")
    with pytest.raises(ModelError, match=name):
        Detector.load(tmp_path / name)


@pytest.mark.parametrize(
    "changes",
    [
        {"name": "yolov7-w6", "depth": 0.1},
        {"name": "yolov2", "depth": 0.1, "darknet_reorg": True},
        {"backbone": "mobilenetv4_conv_small_050", "depth": 0.1, "anchor_free": True},
    ],
    ids=lambda changes: next(iter(changes.values())),
)
def test_every_kind_of_model_exports(tmp_path, changes):
    spec = small_spec(resolution=128, aux=True, **changes)
    export_to(tmp_path, used_network(replace(spec, extent=extent_for(spec, photos([(900, 2000)])))))
    assert Detector.load(tmp_path / FILES[1]).spec.input_size[0] == (
        128 if spec.darknet_reorg else 64
    )
    ours, theirs = (Detector.load(tmp_path / name)(blotches(SIZES[1]), 0.0001) for name in FILES)
    assert len(ours) > 0 and ours.scores[:5] == pytest.approx(theirs.scores[:5], abs=1e-3)
    assert_opencv_agrees(tmp_path / "model.onnx")


def assert_opencv_agrees(path):
    runtime, spec = load_runtime(path)
    images = as_input(np.stack([blotches(spec.input_size, seed) for seed in range(2)]))
    (other := cv2.dnn.readNetFromONNX(str(path))).setInput(images)
    for found, wanted in zip(other.forward(["boxes", "scores"]), runtime(images), strict=True):
        np.testing.assert_allclose(found, wanted, atol=0.01, rtol=1e-3)


def test_another_runtime_gives_the_same(exported):
    assert_opencv_agrees(exported / "model.onnx")


def test_only_the_safetensors_file_runs_at_another_size(exported):
    runtime, spec = load_runtime(exported / "model.safetensors", resolution=160)
    assert (
        spec.resolution == 160 and spec.anchors == load_runtime(exported / "model.onnx")[1].anchors
    )
    assert runtime(np.zeros((1, 3, 96, 160), np.float32))[0].shape == (1, 3 * (240 + 60 + 15), 4)
    for file, side, message in ((FILES[1], 160, "96 px only"), (FILES[0], 100, "multiples of 32")):
        with pytest.raises(ModelError, match=message):
            Detector.load(exported / file, resolution=side)


def photos(sizes):
    return type("Photos", (SimpleNamespace,), {"__len__": lambda _: len(sizes)})(
        size=sizes.__getitem__
    )


@pytest.mark.parametrize(
    ("sizes", "input_size"),
    [
        ([(1920, 1080), (1280, 720)], (640, 384)),
        ([(1080, 1920)], (384, 640)),
        ([(1920, 1080), (640, 480)], (640, 480)),
        ([(1920, 1080), (1080, 1920)], (640, 640)),
        ([(1920, 1080)] * 99 + [(1080, 1920)], (640, 384)),
        ([(9000, 3)], (640, 32)),
    ],
)
def test_the_input_is_the_least_rectangle_that_holds_the_images(sizes, input_size):
    spec = small_spec(resolution=640)
    assert replace(spec, extent=extent_for(spec, photos(sizes))).input_size == input_size


@pytest.mark.parametrize("seed", range(20))
def test_any_image_fits_any_input_and_its_boxes_come_back(seed):
    rng = np.random.default_rng(seed)
    size, room = (
        tuple(rng.integers(1, 3000, 2).tolist()),
        tuple((32 * rng.integers(1, 20, 2)).tolist()),
    )
    frame, whole = Window(size, room), np.array([[0, 0, *size]], np.float32)
    left, top, right, bottom = frame.window
    white = frame.pixels(Image.new("RGB", size, "white")) == 255
    assert white.sum() == white[top:bottom, left:right].size
    assert min(left, top) == 0 and right <= room[0] and bottom <= room[1]
    assert room[0] == right - left or room[1] == bottom - top
    assert frame.to_original(frame.to_input(whole)) == pytest.approx(whole, abs=0.01)


def test_a_model_of_format_3_opens_as_a_square():
    spec = json.loads(small_spec().to_metadata()["yoloforge"]) | {"format": 3}
    del spec["extent"]
    assert ModelSpec.from_metadata({"yoloforge": json.dumps(spec)}, None).input_size == (64, 64)


@pytest.mark.parametrize(("share", "most"), [(0.97, 300), (0.5, 20), (None, 300)])
def test_the_graph_suppresses_as_the_predictor_does(exported, tmp_path, share, most):
    """With a threshold that some of the scores reach, that too many do, and that none does."""
    runtime, spec = load_runtime(exported / "model.onnx")
    images = as_input(np.stack([blotches(INPUT, seed) for seed in range(3)]))
    boxes, scores = runtime(images)
    confidence = float(np.quantile(scores, share, method="higher")) if share else 1.0
    spec = replace(spec, confidence=confidence, max_detections=most)
    save_onnx(onnx.load(exported / "model.onnx"), spec, path := tmp_path / "nms.onnx", nms=True)
    onnx.checker.check_model(path, full_check=True)
    (found,) = onnxruntime.InferenceSession(path).run(["detections"], {"images": images})
    assert found.shape == (3, most, 6) and found.any() == bool(share)
    assert len(Detector.load(path)(blotches((200, 600)), 0.001)) > 0  # which leaves that output out
    for rows, *outputs in zip(found, boxes, scores, strict=True):
        wanted = postprocess(*outputs, Window(INPUT, INPUT), spec, confidence)
        rows[:, :4] = rows[:, :4].clip(0, INPUT * 2)
        table = np.column_stack([wanted.boxes, wanted.scores, wanted.classes])
        assert sorted(rows[: len(table)].tolist()) == sorted(table.tolist())
        assert not rows[len(table) :].any()


@pytest.mark.parametrize(
    ("file", "size"), [(FILES[1], (96, 54)), (DYNAMIC, (96, 54)), (DYNAMIC, (40, 96))]
)
def test_the_manuals_lines_use_the_file_by_itself(exported, tmp_path, monkeypatch, file, size):
    monkeypatch.chdir(tmp_path)
    blocks = np.asarray(blotches(size)).repeat(3, 0).repeat(3, 1)  # which any filter shrinks alike
    Image.fromarray(blocks).save("photo.jpg", "PNG")
    plain = Detector.load(exported / "model.onnx")
    spec = replace(plain.spec, confidence=float(plain("photo.jpg", 0.001).scores[9]))
    save_onnx(onnx.load(exported / file), spec, "model.onnx", nms=True)
    lines, printed = manual_block("docs/deploy.md", "InferenceSession"), []
    assert not re.search("yoloforge|torch", lines)
    exec(lines, {"print": lambda *values: printed.append(values)})
    printed = [row for row in printed if (row[2][2:] > row[2][:2]).all()]
    wanted = Detector.load("model.onnx")("photo.jpg")
    assert len(wanted) >= 10 and sorted(row[0] for row in printed) == sorted(wanted.labels)
    assert np.sort([row[2] for row in printed], 0) == pytest.approx(
        np.sort(wanted.boxes, 0), abs=0.01
    )


@pytest.mark.parametrize("size", [(640, 480), (641, 479), (1999, 1201), (50, 37)])
def test_resizing_keeps_places_and_averages_fine_detail(size):
    frame, (x, y) = Window(size, INPUT), np.meshgrid(*map(np.arange, size))
    left, top, right, bottom = frame.window
    ramps = [255 * (x + 0.5) / size[0], 255 * (y + 0.5) / size[1], 255 * (x % 2 == y % 2)]
    image = Image.fromarray(np.stack(ramps, -1).round().astype(np.uint8))
    gaps = frame.pixels(image)[top:bottom, left:right] - np.int16(
        image.resize((right - left, bottom - top), Image.Resampling.BILINEAR)
    )
    assert np.abs(gaps[..., :2]).max() <= 2
    assert size[0] < INPUT[0] or np.abs(gaps[..., 2]).mean() < 8
