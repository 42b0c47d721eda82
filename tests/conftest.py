import gc

import pytest
import torch
from support import easy_dataset, export_to, ingest, small_spec, used_network

torch.set_num_threads(1)  # the networks are tiny, and two files of tests run at a time
gc.set_threshold(100_000)  # as the commands do, since the libraries are millions of objects


@pytest.fixture(scope="session")
def easy(tmp_path_factory):
    """An ingested dataset that any working trainer learns."""
    folder = tmp_path_factory.mktemp("easy")
    source = easy_dataset(folder / "source", {"train": 16, "val": 6, "test": 3})
    return ingest(source, folder / "dataset")


@pytest.fixture(autouse=True)
def no_outside_settings(monkeypatch):
    for name in ("DVC_ROOT", "DVC_EXP_NAME", "MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def network():
    return used_network(small_spec(3, "yolov7", aux=True, resolution=96, extent=(1.0, 0.5625)))


@pytest.fixture(scope="session")
def exported(network, tmp_path_factory):
    return export_to(tmp_path_factory.mktemp("export"), network)
