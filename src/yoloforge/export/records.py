"""The JSON documents that describe an export. Reading them needs neither PyTorch nor ONNX."""

from pathlib import Path
from typing import TypedDict

from yoloforge.utils.files import read_versioned

FORMAT = 1


class FileScores(TypedDict):
    """One model file's size and val scores."""

    file: str
    bytes: int
    ap: float | None
    ap50: float | None


class ExportScores(TypedDict):
    """The content of scores.json, which is the same in every run."""

    format: int
    images: int
    """The number of val images that each file was scored on."""
    models: dict[str, FileScores]
    """The scores of "unfused", "fused", "ONNX" and perhaps "INT8", in that order."""
    gflops: float
    parameters: int


class ExportLatencies(TypedDict):
    """The content of latency.json, which stands apart because times differ from run to run."""

    format: int
    on: str
    """The processor and runtime."""
    ms: dict[str, float]
    """The latency of each model of `ExportScores`."""


def read_export_scores(path: Path) -> ExportScores:
    return read_versioned(path, FORMAT)


def read_export_latencies(path: Path) -> ExportLatencies:
    return read_versioned(path, FORMAT)
