"""Trains yoloforge, or a peer, on one dataset for about a given time."""

import contextlib
import io
import json
import math
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from commands import ENVIRONMENT
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from yoloforge.config.loading import load_params
from yoloforge.config.schema import DataParams
from yoloforge.data.audit.auditor import audit
from yoloforge.data.records import HELD_OUT
from yoloforge.data.shard_writer import write_dataset
from yoloforge.data.shards import Split
from yoloforge.models.convert.downloads import fetch
from yoloforge.models.cost import cost_of
from yoloforge.models.spec import read_spec
from yoloforge.utils.files import read_json

PEERS = {"yolo11n": 320, "yolox": 416}
"""The input side of each peer: what a short run from scratch can afford, and YOLOX's own."""
BATCH = 32 if torch.cuda.is_available() else 8

_HERE = Path(__file__).parent
_PEER_TIME_FACTOR = 1.06
"""The factor on a peer's time to which its epochs are fitted, before they are rounded up."""
_MIN_PEER_TIME_FRACTION = 0.97
"""A peer that ends before this fraction of its time is run again, with more epochs."""


@dataclass(frozen=True)
class Result:
    """The size, speed and scores of one trained model."""

    parameters: int
    side: int
    epochs: int
    seconds: float
    """The wall time of the whole `dvc repro`, or for a peer until its training ends."""
    images_per_second: float
    """The training speed. yoloforge's is the mean over input sizes that rise to `side`."""
    scores: dict[str, dict[str, float]]


@dataclass(frozen=True)
class Arena:
    """A dataset, and the folder that all its runs go in."""

    source: Path
    folder: Path

    def prepare(self) -> None:
        """Write our splits and repaired labels for the peers, whole and as a sample for timing."""
        write_dataset(audit(DataParams(source=str(self.source))), self.folder / "dataset")
        self._write_yolo("whole", {"train": None, "val": None, "test": None})
        self._write_yolo("sample", {"train": 8 * BATCH, "val": BATCH})

    def split(self, name: str) -> Split:
        return Split(self.folder / "dataset", name)

    def score(self, name: str, detections: list[dict]) -> dict[str, float]:
        if not detections:
            return {"ap": 0.0, "ap50": 0.0}
        with contextlib.redirect_stdout(io.StringIO()):
            labels = COCO(self.folder / "dataset" / f"{name}.json")
            scorer = COCOeval(labels, labels.loadRes(detections), "bbox")
            scorer.evaluate()
            scorer.accumulate()
            scorer.summarize()
        return {"ap": scorer.stats[0], "ap50": scorer.stats[1]}

    def _write_yolo(self, name: str, counts: dict[str, int | None]) -> None:
        root = self.folder / name
        names = list(self.split("train").class_ids)
        for split_name, count in counts.items():
            split = self.split(split_name)
            images = root / "images" / split_name
            labels = root / "labels" / split_name
            images.mkdir(parents=True, exist_ok=True)
            labels.mkdir(parents=True, exist_ok=True)
            for index, entry in enumerate(split.images[:count]):
                width, height = split.size(index)
                rows = []
                for label in (label for label in split.labels[index] if not label.crowd):
                    x1, y1, x2, y2 = label.box
                    centre = f"{(x1 + x2) / 2 / width} {(y1 + y2) / 2 / height}"
                    size = f"{(x2 - x1) / width} {(y2 - y1) / height}"
                    rows.append(f"{names.index(label.name)} {centre} {size}\n")
                (images / f"{entry['id']}.jpg").write_bytes(split.encoded(index))
                (labels / f"{entry['id']}.txt").write_text("".join(rows))
        folders = {split: f"images/{split}" for split in counts}
        document = {"path": str(root), "nc": len(names), "names": names, **folders}
        (root / "data.yaml").write_text(json.dumps(document))


def ours(
    arena: Arena,
    name: str,
    minutes: float,
    settings: Sequence[str] = (),
    environment: dict[str, str] | None = None,
) -> Result:
    """Run the whole pipeline, with what `init` chooses for that time around these settings."""
    project = _fresh(arena.folder / name)
    log = arena.folder / f"{name}.log"
    options = [f"--set={setting}" for setting in settings]
    options += ["--data", arena.source, "--minutes", minutes]
    run_logged(["yoloforge", "init", project, *options], project, log, environment)
    began = time.time()
    run_logged(["dvc", "repro"], project, log, environment)
    seconds = time.time() - began

    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{project}/mlflow.db")
    (run,) = client.search_runs([e.experiment_id for e in client.search_experiments()])
    spec = read_spec(project / "build/export/model.safetensors")
    detections = {
        split: read_json(project / f"reports/predictions/{split}.json") for split in HELD_OUT
    }
    return Result(
        parameters=cost_of(spec).deploy_parameters,
        side=spec.resolution,
        epochs=load_params(project / "params.yaml").train.epochs,
        seconds=seconds,
        images_per_second=run.data.metrics["speed/images_per_second"],
        scores={split: arena.score(split, rows) for split, rows in detections.items()},
    )


def peer(arena: Arena, model: str, minutes: float, python: Path) -> Result:
    """Train a peer for `minutes`.

    Its epochs are fitted to the time on a sample of the data, and raised if it ends early.
    """
    images = len(arena.split("train"))
    sampled = min(8 * BATCH, images)
    done = _train_peer(arena, model, python, "sample", epochs=3, splits=[])
    steady_s = done["epoch_ends"][1] - done["epoch_ends"][0]  # the last one may validate
    overhead_s = done["seconds"] - 3 * steady_s
    epoch_s = steady_s * images / sampled
    while True:
        epochs = max(1, math.ceil((_PEER_TIME_FACTOR * 60 * minutes - overhead_s) / epoch_s))
        done = _train_peer(arena, model, python, "whole", epochs, list(HELD_OUT))
        ends = done["epoch_ends"]
        epoch_s = (ends[-1] - ends[0]) / (epochs - 1) if epochs > 1 else epoch_s
        overhead_s = done["seconds"] - epochs * epoch_s
        if done["seconds"] >= _MIN_PEER_TIME_FRACTION * 60 * minutes:
            break

    ids = list(arena.split("train").class_ids.values())
    return Result(
        parameters=done["parameters"],
        side=PEERS[model],
        epochs=epochs,
        seconds=done["seconds"],
        images_per_second=images / epoch_s,
        scores={
            split: arena.score(split, [r | {"category_id": ids[r["category_id"]]} for r in rows])
            for split, rows in done["detections"].items()
        },
    )


def install_peers(environment: Path) -> Path:
    """Install the peers in a virtual environment, and return its Python."""
    python = environment / "bin/python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    pip = [python, "-m", "pip", "--disable-pip-version-check", "install", "--quiet"]
    subprocess.run([*pip, "--requirement", _HERE / "peers/requirements.txt"], check=True)
    return python


def _train_peer(
    arena: Arena, model: str, python: Path, data: str, epochs: int, splits: list[str]
) -> dict:
    out = _fresh(arena.folder / f"{model}-{data}")
    request = {
        "model": model,
        "data": str(arena.folder / data / "data.yaml"),
        "classes": len(arena.split("train").class_ids),
        "side": PEERS[model],
        "start": str(fetch("yolox-nano")),
        "batch": BATCH,
        "epochs": epochs,
        "splits": splits,
        "out": str(out),
    }
    command = [python, _HERE / "peers/train.py", json.dumps(request)]
    began = time.time()
    run_logged(command, out, out / "log", peer_settings(out))
    result = read_json(out / "result.json")
    return result | {"seconds": result["ended"] - began}


def peer_settings(out: Path) -> dict[str, str]:
    """Return the environment in which a peer runs offline, on every core, with files in `out`."""
    # ultralytics downloads this font, for plots that are switched off, unless it finds one.
    (out / "Ultralytics").mkdir(exist_ok=True)
    (out / "Ultralytics/Arial.ttf").touch()
    return {
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": str(len(os.sched_getaffinity(0))),
        "YOLO_AUTOINSTALL": "false",
        "YOLO_CONFIG_DIR": str(out),
        "YOLO_OFFLINE": "true",
    }


def _fresh(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def run_logged(
    command: list, folder: Path, log: Path, settings: dict[str, str] | None = None
) -> None:
    inherited = {k: v for k, v in ENVIRONMENT.items() if not k.startswith("MLFLOW_")}
    with log.open("a") as output:
        done = subprocess.run(
            list(map(str, command)),
            cwd=folder,
            env=inherited | (settings or {}),
            stdout=output,
            stderr=output,
        )
    if done.returncode:
        sys.exit(f"Error: {command[0]} failed; see {log}")
