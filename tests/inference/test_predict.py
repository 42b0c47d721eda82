import json
import sys
import tracemalloc
from itertools import repeat

import cv2
import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from support import audit, blotches, manual_block, picture, run, write, yoloforge

from yoloforge import Detector
from yoloforge.errors import DatasetError
from yoloforge.utils.drawing import draw_boxes


@pytest.fixture(scope="module")
def detector(exported):
    return Detector.load(str(exported / "model.onnx"))


def video(path, frames=3, codec="mp4v"):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*codec), 5, (64, 32))
    for seed in range(frames):
        writer.write(np.asarray(blotches((64, 32), seed)))
    writer.release()
    return path


@pytest.fixture
def source(tmp_path):
    """Three images and three frames, with names that could collide."""
    folder = tmp_path / "in"
    for seed, name in enumerate(("a.jpg", "a.png", "deep/b.v2.JPG")):
        blotches((30, 50) if "/" in name else (64, 48), 9 + seed).save(picture(folder / name))
    video(folder / "clip.mp4")
    return folder


def test_a_path_an_image_and_an_array_give_the_same(detector, tmp_path):
    """The file is stored on its side, and is detected in as displayed."""
    upright = blotches((100, 200))
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.png", exif=exif)
    expected = list(detector(upright, 0.001))
    with Image.open(tmp_path / "a.png") as opened:
        images = [tmp_path / "a.png", str(tmp_path / "a.png"), opened, np.asarray(upright)]
        assert [list(detector(image, 0.001)) for image in images] == [expected] * 4
        assert [list(p.detections) for p in detector.stream(images, 0.001)] == [expected] * 4
    with pytest.raises(ValueError, match="uint8"):
        detector(np.zeros((3, 64, 64)))
    with pytest.raises(DatasetError, match=r"Detector\.stream"):
        detector(tmp_path)


def test_the_manuals_program_needs_neither_pytorch_nor_ray(exported, source, tmp_path):
    (tmp_path / "build").mkdir()
    (tmp_path / "build/export").symlink_to(exported)
    picture(tmp_path / "photo.jpg")
    video(tmp_path / "clip.mp4")
    source.rename(tmp_path / "photos")
    script = manual_block("docs/deploy.md", "Detector.load")
    script += "import sys; print({'torch', 'ray', 'mlflow'} & sys.modules.keys())"
    assert run(sys.executable, "-c", script, cwd=tmp_path).stdout.endswith("set()\n")
    assert len(list(tmp_path.glob("prelabelled/labels/**/*.txt"))) == 6


def test_predict_reads_folders_and_videos_and_goes_on_past_a_bad_file(
    exported, detector, source, tmp_path
):
    write(source / "broken.jpg", "no image")
    write(source / "broken.mp4", "no video")
    write(source / "phone.HEIC", "unread")
    (source / "gone.png").symlink_to("nowhere")
    command = "predict", exported / "model.onnx", source, "--confidence", 0.001
    out = source / "out"
    done = run("yoloforge", *command, "--out", out, "--json", ok=False)
    *warnings, error = done.stderr.splitlines()
    assert [line.split(": ")[1].rpartition("/")[2] for line in warnings] == [
        *("broken.jpg", "broken.mp4", "gone.png", "phone.HEIC")
    ]
    assert error.startswith("Error: 4 of 8 files")
    results = json.loads(done.stdout)
    assert results == json.loads((out / "detections.json").read_text())
    assert [(r["width"], r.get("frame")) for r in results] == [
        *((64, None), (64, None), (64, 0), (64, 1), (64, 2), (30, None))
    ]
    assert results[0]["detections"] == [
        {"label": n, "score": s, "box": list(b)} for b, s, n in detector(source / "a.jpg", 0.001)
    ]
    assert "In 6 images and frames" in yoloforge(*command, "--out", out, ok=False).stdout
    assert len(list(out.rglob("*.jpg"))) == 3
    assert cv2.VideoCapture(str(out / "clip.mp4")).get(cv2.CAP_PROP_FRAME_COUNT) == 3
    for folder in (source, source / "deep", picture(tmp_path / "album/other.jpg").parent):
        assert "overwrite" in yoloforge(*command, "--out", folder, ok=False).stderr


def test_only_its_own_earlier_output_is_replaced(detector, source, tmp_path):
    foreign = write(tmp_path / "foreign/detections.json", "mine")
    with pytest.raises(DatasetError, match="could overwrite"):
        detector.save(source, foreign.parent)
    out = source / "drawn"
    detector.save(source, out)
    with pytest.raises(DatasetError, match="no such file"):
        detector.save(tmp_path / "typo", out)
    assert len(json.loads((out / "detections.json").read_text())) == 6
    assert len(list(detector.stream(source))) == 6  # The drawn copies are passed over.

    kept = write(out / "new.jpg", "mine")
    with pytest.raises(DatasetError, match="not ours"):
        detector.save([source / "a.jpg", picture(tmp_path / "new.png")], out)
    assert foreign.read_text() == kept.read_text() == "mine"
    assert sorted(path.name for path in out.rglob("*.???")) == ["a.jpg", "new.jpg"]


def test_a_stream_goes_on_past_whatever_it_cannot_read(detector, tmp_path):
    good = picture(tmp_path / "good.png")
    errors = []
    cut = tmp_path / "cut.png"
    cut.write_bytes(good.read_bytes()[:200])
    (tmp_path / "empty").mkdir()
    sources = [tmp_path / "gone.mp4", tmp_path / "empty", Image.open(cut), good]
    assert [p.file for p in detector.stream(sources, on_error=errors.append)] == [good]
    assert [e.split(":")[0].rpartition("/")[2] for e in errors] == ["gone.mp4", "empty", "cut.png"]


def test_letters_beyond_ascii_are_drawn_as_themselves():
    def drawn(caption):
        return draw_boxes(Image.new("RGB", (800, 60)), [((0, 30, 9, 39), caption, (255, 0, 0))])

    assert drawn("ж") != drawn("ф")


def test_sources_of_one_name_keep_a_copy_each(detector, tmp_path):
    files = [picture(tmp_path / day / "cam/A.jpg") for day in ("monday", "tuesday")]
    clips = [video(file.with_suffix(".mp4"), n) for n, file in enumerate(files, 2)]
    sources = [*files, *clips, *(file.parent for file in files), blotches((9, 9))]
    out = tmp_path / "out"
    detector.save(sources, out)
    assert len(list(out.rglob("*.jpg"))) == 5
    lengths = [cv2.VideoCapture(str(p)).get(cv2.CAP_PROP_FRAME_COUNT) for p in out.rglob("*.mp4")]
    assert sorted(lengths) == [2, 2, 3, 3]


@pytest.mark.parametrize("suffix", ["avi", "mkv"])
def test_a_video_that_breaks_off_is_reported(detector, tmp_path, suffix):
    clip = video(tmp_path / f"clip.{suffix}", 40, "MJPG")
    errors = []
    assert len(list(detector.stream(clip, on_error=errors.append))) == 40
    assert not errors
    clip.write_bytes(clip.read_bytes()[: clip.stat().st_size // 2])
    assert 0 < len(list(detector.stream(clip, on_error=errors.append))) < 40
    assert "of its 40 frames" in errors[0]


@pytest.mark.parametrize("labels", ["coco", "yolo"])
def test_prelabelled_data_reads_back_as_the_boxes_that_were_found(
    exported, detector, source, tmp_path, labels
):
    confidence = min(p.detections.scores[2] for p in detector.stream(source, 0.001)) - 1e-7
    command = "predict", exported / "model.onnx", source, "--confidence", confidence
    out = tmp_path / "out"
    command += "--labels", labels, "--out", out
    assert "model-labelled" in yoloforge(*command).stdout
    dataset = audit(out)
    read = sorted((i for split in dataset.splits.values() for i in split), key=lambda i: i.file)
    assert (dataset.format, list(dataset.classes)) == (labels, list(detector.spec.classes))
    for image, prediction in zip(read, detector.stream(source, confidence), strict=True):
        assert image.size == prediction.image.size and image.labels
        for label in image.labels:
            gaps = np.abs(prediction.detections.boxes - label.box).max(1)
            assert label.name in np.array(prediction.detections.labels)[gaps < 0.02]
    assert (out / "images/a.jpg").read_bytes() == (source / "a.jpg").read_bytes()
    assert labels == "yolo" or len(COCO(out / "annotations.json").imgs) == 6
    assert "is not an empty folder" in yoloforge(*command, ok=False).stderr


def test_an_interrupted_run_leaves_whole_files(detector, tmp_path):
    def camera():
        yield from repeat(blotches((64, 48)), 2)
        raise KeyboardInterrupt

    for labels, file in ((None, "detections.json"), ("coco", "annotations.json")):
        out = tmp_path / str(labels)
        with pytest.raises(KeyboardInterrupt):
            detector.save(camera(), out, labels, 0.001)
        written = json.loads((out / file).read_text())
        assert len(written["images"] if labels else written) == 2


@pytest.mark.parametrize("labels", [None, "coco"])
def test_nothing_is_kept_of_a_frame_once_it_is_written(detector, tmp_path, labels):
    held = []

    def camera():
        for _ in range(30):
            held.append(tracemalloc.get_traced_memory()[0])
            yield np.asarray(blotches((64, 48)))

    tracemalloc.start()
    detector.save(camera(), tmp_path, labels, float(detector(blotches((64, 48)), 0).scores[20]))
    tracemalloc.stop()
    assert min(held[-10:]) - max(held[5:15]) < 20_000  # Ten frames' boxes would take 80,000.
