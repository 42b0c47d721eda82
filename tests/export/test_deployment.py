from dataclasses import replace

import pytest
from support import CPU, small_spec, used_network

from yoloforge import Detector
from yoloforge.config.schema import ExportParams
from yoloforge.data.shards import Split
from yoloforge.export import deployment, exporter
from yoloforge.export.exporter import ExportFiles
from yoloforge.export.records import read_export_latencies, read_export_scores
from yoloforge.models.weights import save_network
from yoloforge.utils.files import write_json


@pytest.fixture
def export(easy, tmp_path):
    """A function that exports a small network with these settings into `tmp_path`."""
    train = Split(easy, "train")
    network = used_network(replace(small_spec(), classes=tuple(train.class_ids)))
    weights = tmp_path / "weights.safetensors"
    save_network(network, weights)
    names = ("model.safetensors", "model.onnx", "model.dynamic.onnx")

    def run(has_gpu=False, **settings):
        return deployment.export_and_measure(
            weights,
            train,
            Split(easy, "val"),
            ExportParams(**settings),
            files=ExportFiles(*(tmp_path / name for name in names)),
            int8_file=tmp_path / "model.int8.onnx",
            device=CPU,
            has_gpu=has_gpu,
        )

    return run


@pytest.mark.parametrize("opset", [18, 22])
def test_every_file_is_measured_and_its_records_read_back(export, tmp_path, opset):
    result = export(int8=True, int8_max_loss=1.0, nms=True, opset=opset)
    measured = result.measurements
    assert list(measured) == ["unfused", "fused", "ONNX", "INT8"]
    assert result.int8_loss == pytest.approx(measured["ONNX"].ap - measured["INT8"].ap, abs=1e-6)
    assert Detector.load(tmp_path / "model.int8.onnx").spec == result.spec

    write_json(tmp_path / "scores.json", result.scores({name: name for name in measured}))
    write_json(tmp_path / "latency.json", result.latencies())
    scores = read_export_scores(tmp_path / "scores.json")
    assert scores["images"] == 6
    assert scores["models"]["ONNX"]["bytes"] == (tmp_path / "model.onnx").stat().st_size
    assert read_export_latencies(tmp_path / "latency.json")["ms"].keys() == measured.keys()


def test_with_a_gpu_the_files_are_scored_on_as_many_images_as_the_cpu_has_time_for(
    export, monkeypatch
):
    monkeypatch.setattr(deployment, "images_for_a_cpu", lambda _: 2)
    assert export(has_gpu=True).images == 2


def test_a_square_export_checks_its_one_onnx_graph_once(export, tmp_path, monkeypatch):
    checked = []
    drift = exporter._drift
    monkeypatch.setattr(exporter, "_drift", lambda *given: checked.append(1) or drift(*given))
    assert export().spec.is_square
    assert len(checked) == 2
    assert (tmp_path / "model.onnx").read_bytes() == (tmp_path / "model.dynamic.onnx").read_bytes()
