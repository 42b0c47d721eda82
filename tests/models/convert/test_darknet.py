import cv2
import numpy as np
import pytest
import torch
from support import run, write

from yoloforge.errors import ModelError
from yoloforge.models.convert.loading import read_weights
from yoloforge.models.network import InferenceModel
from yoloforge.models.weights import load_network

BACKBONE = (
    "32/3 pool 64/3 pool 128/3 64/1 128/3 pool 256/3 128/1 256/3 pool 512/3 256/1 512/3 256/1 "
    "512/3 pool 1024/3 512/1 1024/3 512/1 1024/3"
)
ENDING = "1024/3 1024/3 route=-9 64/1 reorg route=-1,-4 1024/3 output"
ANCHORS = "1.1,1.5, 2.2,3, 4,6.5, 7,3.5, 8,9"
HEADER = np.array([0, 2, 0, 123, 0], "<i4").tobytes()
SIDE = 160


def darknet_files(classes):
    """Return a .cfg and each layer's random values, from the paper's table and nothing of ours."""
    rng = np.random.default_rng(0)
    widths = [3]
    values = []
    cfg = f"[net]\nwidth={SIDE}\nheight={SIDE}\nchannels=3\n"
    for layer in f"{BACKBONE} {ENDING}".split():
        width = widths[-1]
        if layer == "pool":
            cfg += "[maxpool]\nsize=2\nstride=2\n"
        elif layer == "reorg":
            cfg += "[reorg]\nstride=2\n"
            width *= 4
        elif layer.startswith("route"):
            cfg += f"[route]\nlayers={layer[6:]}\n"
            width = sum(widths[int(back)] for back in layer[6:].split(","))
        else:
            is_output = layer == "output"
            out, size = (5 * (5 + classes), 1) if is_output else map(int, layer.split("/"))
            cfg += f"[convolutional]\nfilters={out}\nsize={size}\nstride=1\npad=1\n"
            cfg += "activation=linear\n" if is_output else "batch_normalize=1\nactivation=leaky\n"
            vectors = rng.uniform(-0.2, 0.2, (4, out)) + np.array([[0], [1], [0], [1]])
            fan_in = width * size**2
            kernel = rng.standard_normal(out * fan_in, np.float32) * np.float32(
                (1.7 / fan_in) ** 0.5
            )
            values.append(
                vectors[: 1 if is_output else 4].astype("<f4").tobytes() + kernel.tobytes()
            )
            width = out
        widths.append(width)
    cfg += (
        f"[region]\nanchors = {ANCHORS}\nclasses={classes}\ncoords=4\nnum=5\nsoftmax=1\nthresh=0\n"
    )
    return cfg, values


@pytest.fixture(scope="module")
def files():
    return darknet_files(classes=3)


@pytest.fixture
def path(tmp_path):
    yield tmp_path / "model.weights"
    for file in tmp_path.iterdir():  # A weights file takes 200 MB.
        file.unlink()


def test_yolov2_agrees_with_opencvs_darknet_reader(files, path):
    cfg = write(path.with_suffix(".cfg"), files[0])
    out = path.with_suffix(".safetensors")
    names = write(path.with_suffix(".names"), "\ufeffcat\r\n\r\nhot dog \r\nowl\r\n")
    path.write_bytes(HEADER + b"".join(files[1]))
    run("yoloforge", "import", path, out, "--resolution", SIDE, "--cfg", cfg, "--names", names)
    network = load_network(out)
    images = torch.rand(1, 3, SIDE, SIDE, generator=torch.manual_seed(0))
    assert network.spec.classes == ("cat", "hot dog", "owl")
    with torch.no_grad():
        boxes, scores = (output[0].numpy() for output in InferenceModel(network.fused())(images))

    reader = cv2.dnn.readNetFromDarknet(str(cfg), str(path))
    reader.setInput(images.numpy())
    opencv = reader.forward().reshape(-1, 5, 8).swapaxes(0, 1).reshape(-1, 8)  # Anchor, then cell.
    centre = SIDE * opencv[:, :2]
    size = SIDE * opencv[:, 2:4].clip(max=2)
    assert boxes == pytest.approx(np.hstack([centre - size / 2, centre + size / 2]), abs=0.1)
    kept = opencv[:, 5:] > 0  # OpenCV zeroes low scores.
    assert kept.sum() > 50
    assert scores[kept] == pytest.approx(opencv[:, 5:][kept], abs=1e-3)
    assert scores.reshape(5, -1, 3).std(1).min() > 0.003  # The cells do differ.


def test_a_backbone_alone_with_the_old_short_header_is_read(files, path):
    path.write_bytes(np.array([0, 1, 0, 7], "<i4").tobytes() + b"".join(files[1][:18]))
    weights = read_weights(path)
    assert weights.spec.classes == () and {k.split(".")[0] for k in weights.tensors} == {"backbone"}
    assert files[1][0].startswith(
        weights.tensors["backbone.stages.0.0.norm.bias"].numpy().tobytes()
    )


@pytest.mark.parametrize(
    ("classes", "last", "anchor"), [(20, "tvmonitor", 1.3221), (80, "toothbrush", 0.57273)]
)
def test_the_published_files_get_their_classes_and_anchors(path, classes, last, anchor):
    path.write_bytes(HEADER + bytes(4 * {20: 50_676_061, 80: 50_983_561}[classes]))
    spec = read_weights(path).spec
    assert (len(spec.classes), spec.classes[-1]) == (classes, last)
    assert spec.anchors[0][0][0] == pytest.approx(32 * anchor, abs=1e-3)


@pytest.mark.parametrize("size", [0, 3, 20, 1000, 20 + 4 * 50_676_060])
def test_a_file_of_another_length_is_refused(path, size):
    path.write_bytes((HEADER + bytes(size))[:size])
    with pytest.raises(ModelError, match="another Darknet model, or was cut short"):
        read_weights(path)
