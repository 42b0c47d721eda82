import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from support import shared, used_network, yoloforge

from yoloforge import Detector
from yoloforge.errors import ModelError
from yoloforge.models.convert.class_names import COCO
from yoloforge.models.convert.loading import read_weights
from yoloforge.models.convert.transfer import transfer
from yoloforge.models.cost import cost_of
from yoloforge.models.network import InferenceModel, build_decoder, build_network
from yoloforge.models.spec import ModelSpec


@pytest.fixture(scope="module")
def nano():
    return read_weights(shared("weights/yolox_nano.onnx"))


@pytest.fixture(scope="module")
def photo():
    """A photo of what COCO knows as a bird."""
    return next(shared("datasets/aquarium/valid/images").glob("IMG_2317_*"))


@pytest.mark.parametrize(
    ("size", "parameters"),
    [("nano", 912_159), ("tiny", 5_055_855), ("s", 8_968_255), ("m", 25_326_495)],
)
def test_each_size_has_the_published_parameter_count(size, parameters):
    assert (
        cost_of(ModelSpec(name=f"yolox-{size}", classes=COCO, anchors=())).parameters == parameters
    )


@torch.no_grad()
def test_boxes_and_scores_are_those_of_the_file_decoded_as_published(nano, photo):
    rgb = np.array(Image.open(photo).resize((416, 416)), np.float32).transpose(2, 0, 1)[None]
    session = onnxruntime.InferenceSession(shared("weights/yolox_nano.onnx"))
    (raw,) = session.run(None, {"images": rgb[:, ::-1].copy()})[0]
    places = [(x, y, s) for s in (8, 16, 32) for y in range(416 // s) for x in range(416 // s)]
    cells, strides = np.hsplit(np.array(places), [2])

    boxes, scores = (t[0].numpy() for t in InferenceModel(nano.network())(torch.tensor(rgb) / 255))
    offsets = (boxes[:, :2] + boxes[:, 2:]) / 2 / strides - cells
    log_sizes = np.log((boxes[:, 2:] - boxes[:, :2]) / strides)
    assert np.abs(np.hstack([offsets, log_sizes]) - raw[:, :4]).max() < 0.001
    assert np.abs(scores - raw[:, 4:5] * raw[:, 5:]).max() < 0.001 < 0.3 < scores.max()


def test_classes_that_coco_knows_keep_their_outputs(nano):
    spec = ModelSpec(name="yolox-nano", classes=("fish", "Traffic_Light", "Person"), anchors=())
    network = build_network(spec).eval()
    assert "Classes kept (2): Traffic_Light, Person" in transfer(nano, network).summary
    images = torch.rand(1, 3, 64, 96)
    kept = network(images).lead[..., [0, 1, 2, 3, 4, 6, 7]]
    torch.testing.assert_close(kept, nano.network()(images).lead[..., [0, 1, 2, 3, 4, 14, 5]])


class AsPublished(torch.nn.Module):
    """A network with the outputs of its makers' export, with or without their decoding."""

    def __init__(self, network, decodes):
        super().__init__()
        self.network = network
        self.decoder = build_decoder(network.spec, (96, 64)) if decodes else None

    def forward(self, bgr):
        offsets, log_sizes, scores = self.network(bgr).lead.tensor_split([2, 4], -1)
        if self.decoder:
            cells, strides, _ = self.decoder.priors()
            return torch.cat(
                [(offsets + cells) * strides, log_sizes.exp() * strides, scores.sigmoid()], -1
            )
        return torch.cat([offsets, log_sizes, scores.sigmoid()], -1)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("decodes", [False, True])
def test_another_size_with_its_own_classes_is_recognised(tmp_path, monkeypatch, decodes):
    monkeypatch.setattr(torch.Tensor, "mT", property(lambda x: x.transpose(1, 2)))  # to trace it
    network = used_network(ModelSpec(name="yolox-tiny", classes=tuple("abc"), anchors=())).fused()
    next(network.parameters()).data /= 255
    path = tmp_path / "mine.onnx"
    torch.onnx.export(AsPublished(network, decodes), torch.zeros(1, 3, 64, 96), path, dynamo=False)
    spec = read_weights(path).spec
    assert (spec.name, spec.resolution, spec.classes) == ("yolox-tiny", 96, ("0", "1", "2"))


def test_a_file_with_the_same_layers_but_another_function_is_refused(tmp_path):
    model = onnx.load(shared("weights/yolox_nano.onnx"))
    last_residual = [node for node in model.graph.node if node.op_type == "Add"][-1]
    last_residual.op_type = "Sub"
    onnx.save(model, tmp_path / "odd.onnx")
    with pytest.raises(ModelError, match="outputs differ from its own"):
        read_weights(tmp_path / "odd.onnx")


def test_other_onnx_files_are_refused(tmp_path, exported):
    (tmp_path / "cut.onnx").write_bytes((exported / "model.onnx").read_bytes()[:1000])
    (tmp_path / "empty.onnx").touch()
    for path in (exported / "model.onnx", *tmp_path.iterdir()):
        with pytest.raises(ModelError, match=r"not a YOLOX.*\.safetensors"):
            read_weights(path)


def test_a_named_start_predicts_as_it_is_and_once_imported(tmp_path, photo):
    (result,) = json.loads(yoloforge("predict", "yolox-nano", photo, "--json").stdout)
    labels = [detection["label"] for detection in result["detections"]]
    assert "bird" in labels
    assert "Apache-2.0" in yoloforge("import", "yolox-nano", tmp_path / "coco.onnx").stdout
    assert list(Detector.load(tmp_path / "coco.onnx")(photo).labels) == labels


def test_a_mistyped_name_is_told_the_names(tmp_path):
    done = yoloforge("init", tmp_path / "project", "--set=model.weights=yolox_nano", ok=False)
    assert "yolox-nano, yolox-tiny" in done.stderr
