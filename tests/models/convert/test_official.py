import json
import pickle
import sys
import types
import zipfile
import zlib

import numpy as np
import pytest
import torch
from PIL import Image
from support import run, shared
from torch import nn
from torch.nn.utils import fuse_conv_bn_weights

from yoloforge.cli.models import import_weights
from yoloforge.config.catalogue import PUBLISHED
from yoloforge.errors import ModelError
from yoloforge.models.convert.loading import read_weights
from yoloforge.models.convert.safe_pickle import read_inert
from yoloforge.models.families import yolov7
from yoloforge.models.families.registry import arch_of
from yoloforge.models.spec import read_spec

IMAGES = torch.tensor(np.random.RandomState(0).uniform(0, 1, (1, 3, 64, 128))).float()


@pytest.fixture(scope="module")
def oracle():
    return json.loads(shared("oracles/architectures.json").read_text())


def values_of(entry):
    def value(key, shape):
        u = np.random.RandomState(zlib.crc32(key.encode())).uniform(-1, 1, shape)
        if key.endswith("weight") and len(shape) == 4:
            return u * np.sqrt(entry["gain"] / np.prod(shape[1:]))
        return 1 + 0.2 * u if key.endswith(("weight", "running_var")) or ".im." in key else 0.1 * u

    return {key: torch.tensor(value(key, shape)).float() for key, shape in entry["tensors"].items()}


@pytest.fixture
def save(tmp_path, monkeypatch):
    """A writer of tensors as the official trainer saves them: in modules whose classes we lack."""
    module = types.ModuleType("models.yolo")
    module.Model = type("Model", (nn.Module,), {"__module__": "models.yolo"})

    def model_of(tensors, activation):
        model = module.Model()
        for name, tensor in tensors.items():
            *path, leaf = name.split(".")
            owner = model
            for part in path:
                if part not in owner._modules:
                    owner.add_module(part, module.Model())
                if part == "bn":
                    owner.act = activation
                owner = owner._modules[part]
            if leaf in ("weight", "bias", "implicit"):
                owner.register_parameter(leaf, nn.Parameter(tensor))
            else:
                owner.register_buffer(leaf, tensor)
        model.names, model.yaml = ["cat", "dog"], {"nc": "__import__('sys').exit()"}
        return model

    def write(tensors, name, activation, ema=None):
        head = next(key for key in tensors if key.endswith(".m.0.bias")).removesuffix("m.0.bias")
        anchors = {
            f"{head}anchor_grid": torch.tensor(PUBLISHED[name].anchors)[:, None, :, None, None]
            + 1.0
        }
        models = {"model": tensors, "ema": ema}
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "models", types.ModuleType("models"))
            patch.setitem(sys.modules, "models.yolo", module)
            checkpoint = {k: v and model_of(v | anchors, activation) for k, v in models.items()}
            torch.save(checkpoint | {"best_fitness": np.array([0.5])}, tmp_path / "model.pt")
        return tmp_path / "model.pt"

    yield write
    (tmp_path / "model.pt").unlink(missing_ok=True)  # It takes up to 670 MB.


@torch.no_grad()
def assert_outputs(weights, entry):
    logits = [head.flatten() for head in weights.network()(IMAGES) if head is not None]
    expected = torch.cat([torch.tensor(level).flatten() for level in entry["outputs"]])
    torch.testing.assert_close(torch.cat(logits), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", yolov7.ARCHITECTURES)
def test_outputs_equal_the_official_networks(oracle, save, name):
    """Parameter counts cannot see a wrong join order or tap. Outputs can."""
    entry = oracle[name.replace("-x", "x")]
    activation = nn.LeakyReLU(0.1) if name == "yolov7-tiny" else nn.SiLU()
    weights = read_weights(save(values_of(entry), name, activation))
    spec = weights.spec
    assert (spec.name, spec.depth, spec.width, spec.classes) == (name, 1, 1, ("cat", "dog"))
    assert np.array_equal(spec.anchors, np.array(PUBLISHED[name].anchors) + 1)
    assert_outputs(weights, entry)


def test_the_ema_is_preferred_and_the_activation_is_the_files(oracle, save):
    tensors = values_of(oracle["yolov7-tiny"])
    others = {name: tensor + 1 for name, tensor in tensors.items()}
    leaky = read_weights(save(others, "yolov7-tiny", nn.LeakyReLU(0.1), ema=tensors))
    assert_outputs(leaky, oracle["yolov7-tiny"])
    silu = read_weights(save(tensors, "yolov7-tiny", nn.SiLU()))
    assert arch_of(silu.spec).activation == "silu"
    with pytest.raises(ModelError, match="neither SiLU nor LeakyReLU"):
        read_weights(save(tensors, "yolov7-tiny", nn.Mish()))


def test_a_deploy_file_with_fused_rep_conv_and_implicit_vectors_is_read(oracle, save):
    tensors = values_of(oracle["yolov7"])
    deploy = {}
    for name, tensor in tensors.items():
        block, _, rest = name.partition(".rbr_")
        if rest == "dense.0.weight":
            fields = ("0.weight", "1.running_mean", "1.running_var", "1.weight", "1.bias")
            (dense, dense_bias), (point, point_bias) = (
                fuse_conv_bn_weights(kernel, None, mean, variance, 1e-3, gamma, beta)
                for branch in ("dense", "1x1")
                for kernel, mean, variance, gamma, beta in [
                    [tensors[f"{block}.rbr_{branch}.{f}"] for f in fields]
                ]
            )
            deploy[f"{block}.rbr_reparam.weight"] = dense + nn.functional.pad(point, [1] * 4)
            deploy[f"{block}.rbr_reparam.bias"] = dense_bias + point_bias
        elif not rest and "implicit" not in name:
            deploy[name] = tensor
    for level in range(3):
        shift, scale = (tensors[f"model.105.{v}.{level}.implicit"].flatten() for v in ("ia", "im"))
        weight, bias = (f"model.105.m.{level}.{field}" for field in ("weight", "bias"))
        deploy[bias] = scale * (deploy[bias] + deploy[weight].flatten(1) @ shift)
        deploy[weight] = scale[:, None, None, None] * deploy[weight]
    assert_outputs(read_weights(save(deploy, "yolov7", nn.SiLU())), oracle["yolov7"])


def test_another_architecture_is_refused(oracle, save):
    tensors = {k: v for k, v in values_of(oracle["yolov7-tiny"]).items() if "model.2." not in k}
    with pytest.raises(ModelError, match="none has its 54 convolutions"):
        read_weights(save(tensors, "yolov7-tiny", nn.SiLU()))


@pytest.mark.parametrize("suffix", ["safetensors", "onnx"])
def test_the_official_trainers_checkpoint_gives_its_recorded_detections(tmp_path, suffix):
    folder = shared("oracles/official_checkpoint")
    out = tmp_path / f"model.{suffix}"
    done = run("yoloforge", "import", folder / "bccd-tiny.pt", out, "--resolution", 256)
    assert "yolov7-tiny: depth 1, width 0.25, 256 px" in done.stdout
    (found,) = json.loads(run("yoloforge", "predict", out, folder / "image.png", "--json").stdout)
    size = Image.open(folder / "image.png").size
    assert found["detections"] == [
        {
            "label": recorded["label"],
            "score": pytest.approx(recorded["score"], abs=2e-4),
            "box": pytest.approx(np.clip(recorded["box"], 0, size * 2), abs=0.02),
        }
        for recorded in json.loads((folder / "detections.json").read_text())
    ]


def test_import_overwrites_only_an_earlier_import(tmp_path):
    source = shared("oracles/official_checkpoint/bccd-tiny.pt")
    out = tmp_path / "m.safetensors"
    for resolution in (128, 256):
        import_weights(source, out, resolution, names=None, cfg=None)
    assert read_spec(out).resolution == 256
    read_weights(source).save(out)
    with pytest.raises(ModelError, match="is no earlier import"):
        import_weights(source, out, 128, names=None, cfg=None)


def archive_of(pickled, path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model/data.pkl", pickled)
    return path


def call_of(module, name, argument):
    return b"c%s\n%s\n(V%s\ntR." % (module.encode(), name.encode(), str(argument).encode())


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("os", "mkdir"),
        ("builtins", "eval"),
        ("torch", "load"),
        ("torch.storage", "_load_from_bytes"),
    ],
)
def test_a_pickle_that_names_any_other_callable_is_refused(tmp_path, module, name):
    path = archive_of(call_of(module, name, tmp_path / "made"), tmp_path / "model.pt")
    with pytest.raises(ModelError, match=f"refused, since it names '{module}.{name}'"):
        read_weights(path)
    assert not (tmp_path / "made").exists()


def test_a_callable_reached_through_an_allowed_module_is_not_run(tmp_path):
    pickled = b"\x80\x04" + call_of("torch.nn.modules.module", "torch.os.mkdir", tmp_path / "made")
    read_inert(archive_of(pickled, tmp_path / "model.pt"))
    assert not (tmp_path / "made").exists()
    pickle.loads(pickled)
    assert (tmp_path / "made").exists()


def test_files_that_are_no_checkpoint_say_so(tmp_path):
    whole = shared("oracles/official_checkpoint/bccd-tiny.pt").read_bytes()
    for content in (b"", b"<html>Not found</html>", whole[: len(whole) // 2]):
        (tmp_path / "model.pt").write_bytes(content)
        with pytest.raises(ModelError, match="damaged, or not saved by PyTorch"):
            read_weights(tmp_path / "model.pt")
    torch.save(nn.Linear(2, 2).state_dict(), tmp_path / "model.pt")
    with pytest.raises(ModelError, match="not one of the seven"):
        read_weights(tmp_path / "model.pt")
