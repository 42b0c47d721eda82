import re
from dataclasses import replace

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
from yoloforge.export.exporter import extent_for, inputs, shaped_graph
from yoloforge.export.onnx_file import graph_of, save_onnx
from yoloforge.inference.postprocessing import postprocess
from yoloforge.inference.runtimes import in_pytorch, load_runtime, preprocess
from yoloforge.models.heads import Implicit
from yoloforge.models.network import InferenceModel
from yoloforge.structures.window import Window

FILES = ["model.safetensors", "model.onnx"]
DYNAMIC = "model.dynamic.onnx"
INPUT = (96, 64)


def batch_of(images, input_size):
    return np.concatenate(list(inputs(images, input_size)))


@pytest.mark.parametrize("file", FILES)
def test_exports_detect_what_the_trained_model_does(network, exported, file):
    images = list(map(blotches, [(1280, 720), (500, 333), (900, 17)]))
    batch = batch_of(images, INPUT)
    with torch.no_grad():
        trained = [output.numpy() for output in InferenceModel(network)(torch.from_numpy(batch))]
    detector = Detector.load(exported / file)
    together = detector.runtime(batch)
    for index, image in enumerate(images):
        window = Window(image.size, INPUT)
        expected, batched = (
            postprocess(boxes[index], scores[index], window, network.spec, 0.001).to_image(window)
            for boxes, scores in (trained, together)
        )
        for detections in (batched, detector(image, 0.001)):
            assert len(detections) == len(expected) > 0
            for box, score, label in expected:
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
    window = Window(size, input_size)
    images = torch.from_numpy(preprocess(blotches(size), window))
    with torch.no_grad():
        boxes, scores = InferenceModel(network, input_size)(images)
    in_input = postprocess(boxes[0].numpy(), scores[0].numpy(), window, network.spec, 0.001)
    expected = in_input.to_image(window)
    detections = Detector.load(exported / file)(blotches(size), 0.001)
    assert len(detections) == len(expected) > 0
    assert detections.scores == pytest.approx(expected.scores, abs=1e-4)
    assert np.sort(detections.boxes, 0) == pytest.approx(np.sort(expected.boxes, 0), abs=0.1)


class FixedSizeLayer(torch.nn.Module):
    """A layer that reshapes its map as attention does, to a shape that the graph holds constant."""

    def forward(self, x):
        return x.flatten(2).softmax(-1).unflatten(2, x.shape[2:]) + x


def test_layers_that_take_one_size_get_a_square_and_their_older_files_still_open(
    tmp_path, monkeypatch, capsys
):
    network = used_network(small_spec(name="yolov2", depth=0.1, resolution=96, extent=(1.0, 0.5)))
    network.backbone.stages[0].append(FixedSizeLayer())
    rectangle = graph_of(network.fused())
    save_onnx(rectangle, network.fused().spec, tmp_path / "old.onnx")
    detector = Detector.load(tmp_path / "old.onnx")
    assert all(len(detector(blotches(size), 0)) for size in ((300, 600), (300, 300)))
    assert capsys.readouterr().err.count("export it again") == 1

    monkeypatch.setattr("yoloforge.export.exporter.graph_of", lambda *_: rectangle)
    network.spec = replace(network.spec, extent=(1.0, 1.0))
    shaped_graph(network, SplitOfSizes([(600, 300)]), ExportParams())
    assert network.spec.input_size == (96, 96)


def test_detections_are_bounded_by_count_alone(exported):
    runtime, spec = load_runtime(exported / "model.onnx")
    spec = replace(spec, max_detections=100)
    window = Window((96, 96), INPUT)
    images = batch_of([blotches((96, 96), seed) for seed in range(32)], INPUT)
    for image, boxes, scores in zip(images, *runtime(images), strict=True):
        alone = postprocess(*(output[0] for output in runtime(image[None])), window, spec, 0.001)
        in_batch = postprocess(boxes, scores, window, spec, 0.001)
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
    monkeypatch.setattr(Implicit, "fuse", lambda self: self.conv)  # This forgets the vectors.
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
        {"name": "yolox-nano"},
        {"backbone": "mobilenetv4_conv_small_050", "depth": 0.1, "anchor_free": True},
    ],
    ids=lambda changes: next(iter(changes.values())),
)
def test_every_kind_of_model_exports(tmp_path, changes):
    spec = small_spec(resolution=128, aux=True, **changes)
    export_to(
        tmp_path, used_network(replace(spec, extent=extent_for(spec, SplitOfSizes([(900, 2000)]))))
    )
    width, _ = Detector.load(tmp_path / "model.onnx").spec.input_size
    assert width == (128 if spec.darknet_reorg else 64)
    in_torch, in_onnx = (Detector.load(tmp_path / f)(blotches((333, 500)), 0.0001) for f in FILES)
    assert len(in_torch) > 0
    assert in_torch.scores[:5] == pytest.approx(in_onnx.scores[:5], abs=1e-3)
    assert_opencv_agrees(tmp_path / "model.onnx")


def assert_opencv_agrees(path):
    runtime, spec = load_runtime(path)
    images = batch_of([blotches(spec.input_size, seed) for seed in range(2)], spec.input_size)
    opencv = cv2.dnn.readNetFromONNX(str(path))
    opencv.setInput(images)
    for output, expected in zip(opencv.forward(["boxes", "scores"]), runtime(images), strict=True):
        np.testing.assert_allclose(output, expected, atol=0.01, rtol=1e-3)


@pytest.mark.parametrize("opset", range(18, 23))
def test_each_opset_gives_a_valid_graph_with_the_oldest_ir_version_that_it_can(opset):
    graph = graph_of(used_network(small_spec(name="yolov2", depth=0.1)).fused(), opset)
    onnx.checker.check_model(graph, full_check=True)
    assert [entry.version for entry in graph.opset_import] == [opset]
    assert graph.ir_version == {18: 8, 19: 9, 20: 9, 21: 10, 22: 10}[opset]


def test_a_graph_has_the_same_bytes_each_time_and_no_sums_on_shapes(network, exported):
    graph = graph_of(network.fused()).graph
    assert graph.SerializeToString() == onnx.load(exported / FILES[1]).graph.SerializeToString()
    assert not {"Shape", "Constant", "Identity"} & {node.op_type for node in graph.node}


class Pooling(torch.nn.Module):
    """A layer that pools to a size that does not divide its map's, as some attention does."""

    def forward(self, x):
        return x + torch.nn.functional.adaptive_avg_pool2d(x, (7, 5)).amax((2, 3), keepdim=True)


def test_adaptive_pooling_to_any_size_exports_without_drift(tmp_path):
    network = used_network(small_spec(name="yolov2", depth=0.1))
    network.backbone.stages[1].append(Pooling())
    save_onnx(graph_of(network.fused()), network.fused().spec, tmp_path / "model.onnx")
    images = batch_of([blotches((64, 64), seed) for seed in range(2)], (64, 64))
    boxes, _ = load_runtime(tmp_path / "model.onnx")[0](images)
    assert boxes == pytest.approx(in_pytorch(network)(images)[0], abs=1e-3)


def test_a_layer_that_onnx_cannot_hold_is_named(monkeypatch):
    monkeypatch.setattr(Pooling, "forward", lambda _, x: x.lgamma())
    network = used_network(small_spec(name="yolov2", depth=0.1))
    network.backbone.stages[1].append(Pooling())
    with pytest.raises(ModelError, match=r"lgamma.*model\.backbone"):
        graph_of(network.fused())


def test_another_runtime_gives_the_same(exported):
    assert_opencv_agrees(exported / "model.onnx")


def test_only_the_safetensors_file_runs_at_another_size(exported):
    runtime, spec = load_runtime(exported / "model.safetensors", resolution=160)
    assert spec.resolution == 160
    assert spec.anchors == load_runtime(exported / "model.onnx")[1].anchors
    assert runtime(np.zeros((1, 3, 96, 160), np.float32))[0].shape == (1, 3 * (240 + 60 + 15), 4)
    for file, side, message in ((FILES[1], 160, "96 px only"), (FILES[0], 100, "multiples of 32")):
        with pytest.raises(ModelError, match=message):
            Detector.load(exported / file, resolution=side)


class SplitOfSizes(list):
    """A stand-in for a split, which knows only the size of each image."""

    size = list.__getitem__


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
    assert replace(spec, extent=extent_for(spec, SplitOfSizes(sizes))).input_size == input_size


@pytest.mark.parametrize(("share", "most"), [(0.97, 300), (0.5, 20), (None, 300)])
def test_nms_in_the_graph_keeps_what_the_detector_does(exported, tmp_path, share, most):
    """The threshold is reached by some of the scores, by too many, or by none."""
    runtime, spec = load_runtime(exported / "model.onnx")
    images = batch_of([blotches(INPUT, seed) for seed in range(3)], INPUT)
    boxes, scores = runtime(images)
    confidence = float(np.quantile(scores, share, method="higher")) if share else 1.0
    spec = replace(spec, confidence=confidence, max_detections=most)
    path = tmp_path / "nms.onnx"
    save_onnx(onnx.load(exported / "model.onnx"), spec, path, nms=True)
    onnx.checker.check_model(path, full_check=True)
    (detections,) = onnxruntime.InferenceSession(path).run(["detections"], {"images": images})
    assert detections.shape == (3, most, 6)
    assert detections.any() == bool(share)
    assert len(Detector.load(path)(blotches((200, 600)), 0.001)) > 0
    for rows, *outputs in zip(detections, boxes, scores, strict=True):
        expected = postprocess(*outputs, Window(INPUT, INPUT), spec, confidence)
        table = np.column_stack([expected.boxes, expected.scores, expected.classes])
        assert sorted(rows[: len(table)].tolist()) == sorted(table.tolist())
        assert not rows[len(table) :].any()


@pytest.mark.parametrize(
    ("file", "size"), [(FILES[1], (96, 54)), (DYNAMIC, (96, 54)), (DYNAMIC, (40, 96))]
)
def test_the_manuals_lines_use_the_file_by_itself(exported, tmp_path, monkeypatch, file, size):
    monkeypatch.chdir(tmp_path)
    # Every resizing filter shrinks flat blocks of pixels alike.
    blocks = np.asarray(blotches(size)).repeat(3, 0).repeat(3, 1)
    Image.fromarray(blocks).save("photo.jpg", "PNG")
    plain = Detector.load(exported / "model.onnx")
    spec = replace(plain.spec, confidence=float(plain("photo.jpg", 0.001).scores[9]))
    save_onnx(onnx.load(exported / file), spec, "model.onnx", nms=True)
    lines = manual_block("docs/deploy.md", "InferenceSession")
    printed = []
    assert not re.search("yoloforge|torch", lines)
    exec(lines, {"print": lambda *values: printed.append(values)})
    printed = [row for row in printed if (row[2][2:] > row[2][:2]).all()]
    expected = Detector.load("model.onnx")("photo.jpg")
    assert len(expected) >= 10
    assert sorted(row[0] for row in printed) == sorted(expected.labels)
    assert np.sort([row[2] for row in printed], 0) == pytest.approx(
        np.sort(expected.boxes, 0), abs=0.01
    )
