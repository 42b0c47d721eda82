import json
import sys

import cv2
import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from support import REPOSITORY, picture, run, small_card, used_network

from yoloforge import Detector
from yoloforge.data.images import Letterbox
from yoloforge.deploy.export import export
from yoloforge.deploy.runtimes import as_input, load_runtime
from yoloforge.errors import ModelError
from yoloforge.evaluation.detections import select
from yoloforge.models.head import Implicit
from yoloforge.models.network import Decoded

SIZES = [(1280, 720), (333, 500), (17, 900)]
FILES = ["model.safetensors", "model.onnx"]


def blotches(size, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (12, 12, 3), np.uint8)
    return Image.fromarray(coarse).resize(size)


@pytest.fixture(scope="module")
def network():
    return used_network(small_card(3, "yolov7", aux=True, resolution=96))


@pytest.fixture(scope="module")
def exported(network, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    export(
        network, [blotches(size) for size in SIZES], *(folder / name for name in FILES), opset=18
    )
    return folder


@pytest.mark.parametrize("file", FILES)
def test_case_30_exports_detect_what_the_trained_model_does(network, exported, file):
    frames = [Letterbox(size, 96) for size in SIZES]
    batch = as_input(np.stack([frame.pixels(blotches(frame.size)) for frame in frames]))
    with torch.no_grad():
        trained = [output.numpy() for output in Decoded(network)(torch.from_numpy(batch))]
    together = load_runtime(exported / file)[0](batch)
    for index, frame in enumerate(frames):
        wanted, batched = (
            select(b[index], s[index], frame, network.card, 0.001) for b, s in (trained, together)
        )
        for detections in (batched, Detector.load(exported / file)(blotches(frame.size), 0.001)):
            assert len(detections) == len(wanted) > 0
            for box, score, label in wanted:
                same = np.abs(detections.boxes - box).max(1) < 0.5
                same &= np.abs(detections.scores - score) < 1e-3
                assert label in np.array(detections.labels)[same]


def test_case_37_detections_are_bounded_by_count_alone(exported):
    runtime, card = load_runtime(exported / "model.onnx")
    frame = Letterbox((96, 96), 96)
    images = as_input(np.stack([frame.pixels(blotches((96, 96), seed)) for seed in range(32)]))
    for image, boxes, scores in zip(images, *runtime(images), strict=True):
        alone = select(*(output[0] for output in runtime(image[None])), frame, card, 0.001)
        in_batch = select(boxes, scores, frame, card, 0.001)
        assert len(alone) == len(in_batch) == card.max_detections
        assert np.allclose(alone.scores, in_batch.scores, atol=1e-6)


def test_the_files_hold_the_deployed_model_and_nothing_else(network, exported):
    assert sorted(path.name for path in exported.iterdir()) == sorted(FILES)
    assert not [k for k in load_file(exported / "model.safetensors") if "aux" in k or "norm" in k]
    model = onnx.load(exported / "model.onnx")
    onnx.checker.check_model(model)
    shape = [
        side.dim_param or side.dim_value for side in model.graph.input[0].type.tensor_type.shape.dim
    ]
    assert shape == ["batch", 3, 96, 96]
    assert "BatchNormalization" not in {node.op_type for node in model.graph.node}
    assert str(REPOSITORY).encode() not in (exported / "model.onnx").read_bytes()
    assert Detector.load(exported / "model.onnx").card == network.fused().card


def test_drift_fails_the_export(tmp_path, monkeypatch):
    monkeypatch.setattr(Implicit, "folded", lambda self: self.conv)  # forgets the vectors
    with pytest.raises(ModelError, match="drifts from the trained model"):
        export(
            used_network(small_card()),
            [blotches((64, 64))],
            *(tmp_path / f for f in FILES),
            opset=22,
        )
    assert not list(tmp_path.iterdir())


def test_a_path_an_image_and_an_array_give_the_same(exported, tmp_path):
    """Case 1: the file is stored on its side, and is detected in as displayed."""
    upright, exif = blotches((100, 200)), Image.Exif()
    exif[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.png", exif=exif)
    detector = Detector.load(str(exported / "model.onnx"))
    wanted = list(detector(upright, 0.001))
    with Image.open(tmp_path / "a.png") as opened:
        for image in (tmp_path / "a.png", str(tmp_path / "a.png"), opened, np.asarray(upright)):
            assert list(detector(image, 0.001)) == wanted
    with pytest.raises(ValueError, match="uint8"):
        detector(np.zeros((3, 64, 64)))


def test_an_onnx_model_runs_without_pytorch(exported):
    script = (
        "import sys, yoloforge; yoloforge.Detector.load(sys.argv[1]); print('torch' in sys.modules)"
    )
    assert run(sys.executable, "-c", script, exported / "model.onnx").stdout == "False\n"


@pytest.mark.parametrize("name", [*FILES, "model.pt"])
def test_a_file_that_is_no_model_is_named(tmp_path, name):
    (tmp_path / name).write_text("not a model")
    with pytest.raises(ModelError, match=name):
        Detector.load(tmp_path / name)


def test_predict_reads_folders_and_videos_and_goes_on_past_a_bad_file(exported, tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    picture(source / "a.jpg"), picture(source / "a.png"), picture(source / "deep/b.JPG", (30, 50))
    (source / "broken.jpg").write_text("no image")
    video = cv2.VideoWriter(str(source / "clip.mp4"), cv2.VideoWriter.fourcc(*"mp4v"), 5, (64, 32))
    for seed in range(3):
        video.write(np.asarray(blotches((64, 32), seed)))
    video.release()

    command = "yoloforge", "predict", exported / "model.onnx", source, "--confidence", 0.001
    done = run(*command, "--out", out, "--json", ok=False)
    assert "broken.jpg: not an image" in done.stderr and "Traceback" not in done.stderr
    results = json.loads(done.stdout)
    assert [(r["width"], r.get("frame")) for r in results] == [
        (64, None),
        (64, None),
        (64, 0),
        (64, 1),
        (64, 2),
        (30, None),
    ]
    wanted = Detector.load(exported / "model.onnx")(source / "a.jpg", 0.001)
    assert results[0]["detections"] == [
        {"label": n, "score": s, "box": list(b)} for b, s, n in wanted
    ]
    assert len(list(out.rglob("*.jpg"))) == 3
    assert cv2.VideoCapture(str(out / "clip.mp4")).get(cv2.CAP_PROP_FRAME_COUNT) == 3
    for folder in (source, source / "deep", picture(tmp_path / "album/a.jpg").parent):
        assert "overwrite" in run(*command, "--out", folder, ok=False).stderr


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
    network = used_network(small_card(resolution=128, aux=True, **changes))
    images = [blotches(size) for size in SIZES]
    export(network, images, *(tmp_path / name for name in FILES), opset=18)
    ours, theirs = (Detector.load(tmp_path / name)(images[0], 0.0001) for name in FILES)
    assert len(ours) > 0 and ours.scores[:5] == pytest.approx(theirs.scores[:5], abs=1e-3)


def test_only_the_safetensors_file_runs_at_another_size(exported):
    runtime, card = load_runtime(exported / "model.safetensors", resolution=160)
    assert (
        card.resolution == 160 and card.anchors == load_runtime(exported / "model.onnx")[1].anchors
    )
    assert runtime(np.zeros((1, 3, 160, 160), np.float32))[0].shape == (1, 3 * (400 + 100 + 25), 4)
    for file, side, message in ((FILES[1], 160, "96 px only"), (FILES[0], 100, "multiples of 32")):
        with pytest.raises(ModelError, match=message):
            Detector.load(exported / file, resolution=side)
