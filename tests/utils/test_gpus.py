import re
import sys

import pytest
import torch
from support import easy_dataset, run, unusable_gpu, write, yoloforge

from yoloforge.config.loading import load_params
from yoloforge.training.devices import best_device
from yoloforge.utils.gpus import find_gpus

OLD_CARD_AND_NEW = """
from types import SimpleNamespace

import torch

CARDS = [("Tesla V100", 7, 0), ("Tesla T4", 7, 5), ("H100", 9, 0)]


def properties(number):
    name, major, minor = CARDS[number]
    return SimpleNamespace(name=name, major=major, minor=minor, total_memory=16 * 10**9)


def ones(*shape, device, plain=torch.ones):
    if CARDS[device.index][1:] < (7, 5):
        raise RuntimeError("CUDA error: no kernel image is available for execution\\nMore advice")
    if CARDS[device.index][0] == "H100":
        raise RuntimeError("CUDA error: out of memory")  # Another job holds it.
    return plain(*shape)


torch.cuda.get_device_properties = properties
torch.ones = ones
"""


@pytest.fixture(autouse=True)
def found_anew():
    find_gpus.cache_clear()
    yield
    find_gpus.cache_clear()


def test_a_card_that_runs_no_kernel_is_named_and_hidden_from_workers(tmp_path, monkeypatch):
    write(tmp_path / "sitecustomize.py", OLD_CARD_AND_NEW)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,2,7")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    gpus = find_gpus()
    assert [(gpu.name, gpu.has_bfloat16) for gpu in gpus.usable] == [
        ("Tesla T4", False),
        ("H100", True),
    ]
    assert re.fullmatch(
        r".* V100 \(compute capability 7.0\): .*no kernel.*others are used", gpus.warning
    )
    assert gpus.environment == {"CUDA_VISIBLE_DEVICES": "2,7"}
    assert best_device() == torch.device("cuda", 1)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows its drivers as files")
@pytest.mark.parametrize("has_driver", [False, True])
def test_pytorch_is_loaded_only_on_a_machine_with_a_driver(tmp_path, has_driver):
    driver = tmp_path / "nvidiactl"
    if has_driver:
        driver.touch()
    script = f"""
import sys
from yoloforge.utils import gpus
gpus._DRIVER_FILES = [{str(driver)!r}]
gpus.find_gpus()
print("torch" in sys.modules)
"""
    done = run(sys.executable, "-c", script, env={"PATH": str(tmp_path)})
    assert done.stdout == f"{has_driver}\n"


def test_a_mac_trains_on_its_cpu(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert find_gpus().warning == "Apple's GPU is not supported; the CPU is used instead"
    assert best_device().type == "cpu"


def test_init_says_why_in_one_line_and_plans_for_the_cpu(tmp_path):
    data = easy_dataset(tmp_path / "data", {"train": 8, "val": 2, "test": 2})
    with unusable_gpu():
        said = yoloforge("init", tmp_path / "project", "--data", data, "--set=model.backbone=null")
    assert re.fullmatch(
        r"Warning: PyTorch .* cannot use the GPU: .*CPU is used instead\n", said.stderr
    )
    assert load_params(tmp_path / "project/params.yaml").model.width < 1
