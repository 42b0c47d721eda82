"""The time from image file to boxes of our exports and of ultralytics' yolo11n as ONNX.

They run in turns. It takes the models that suite.py has trained, and trains a small YOLOv7 from
scratch at the peer's input size.
"""

import argparse
import json
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from subprocess import PIPE, Popen
from typing import NamedTuple

import numpy as np
from contenders import PEERS, Arena, install_peers, ours, peer_settings
from suite import kept

from yoloforge import Detector
from yoloforge.inference.postprocessing import SCORING_CONFIDENCE
from yoloforge.inference.runtimes import in_pytorch
from yoloforge.models.weights import load_network
from yoloforge.utils import console
from yoloforge.utils.processes import run_program

_TURNS = 30
_CONFIDENCE = 0.25
_SETTLING_S = 0.2
"""The pause before each turn, in which the last contender's threads stop spinning."""


class Contender(NamedTuple):
    """A model that is ready to be timed, with its COCO results on the test images."""

    size: Sequence[int]
    detections: list[dict]
    one_pass: Callable[[], list[float]]
    """A function that gives the median milliseconds of the network, and from file to boxes."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="as suite.py left it")
    parser.add_argument("dataset", type=Path, help="as it was given there")
    parser.add_argument("--minutes", type=float, default=10, help="that the peers were given")
    arguments = parser.parse_args()
    work = arguments.work.resolve()
    folder = work / arguments.dataset.name
    arena = Arena(arguments.dataset.resolve(), folder)
    python = install_peers(work / "peers")
    files = sorted(folder.glob("whole/images/test/*"))
    settings = ["model.backbone=null", f"model.resolution={PEERS['yolo11n']}", "export.int8=true"]
    train = partial(ours, arena, "same-input", settings=settings)
    trained = kept(arena, "same-input", arguments.minutes, train)
    console.say(f"Ours trained for {trained.epochs} epochs in {trained.seconds:.0f} s.")

    exports = exports_of(folder / "same-input")
    for name in ("full", "release"):
        exports[f"the default, {name}"] = Detector.load(folder / name / "build/export/model.onnx")
    contenders = {
        name: export_contender(detector, arena, files) for name, detector in exports.items()
    }
    size = exports["ONNX"].spec.input_size
    with peer_contender(folder / "yolo11n-whole", size, python, arena, files) as peer:
        contenders["yolo11n"] = peer
        times: dict[str, list[list[float]]] = {name: [] for name in contenders}
        for name in console.track(_TURNS * list(times), "Timing", _TURNS * len(times)):
            time.sleep(_SETTLING_S)
            times[name].append(contenders[name].one_pass())

    rows = []
    for name, (size, detections, _) in contenders.items():
        ratios = np.array(times[name])[:, 1] / np.array(times["ONNX"])[:, 1]
        rows.append(
            (
                name,
                "{} x {}".format(*size),
                f"{arena.score('test', detections)['ap']:.4f}",
                *(f"{ms:.2f}" for ms in np.median(times[name], 0)),
                "{:.2f} ({:.2f} to {:.2f})".format(*np.percentile(ratios, (50, 25, 75))),
            )
        )
    header = "test AP", "network, ms", "file to boxes, ms", "times our ONNX (quartiles)"
    console.table(["model", "input", *header], rows)


def exports_of(project: Path) -> dict[str, Detector]:
    """Load each of a project's exported files, and its unfused model."""
    files = {"fused": "model.safetensors", "ONNX": "model.onnx", "INT8": "model.int8.onnx"}
    loaded = {name: Detector.load(project / "build/export" / file) for name, file in files.items()}
    unfused = load_network(project / "build/train/weights.safetensors")
    unfused.spec = loaded["fused"].spec
    return {"unfused": Detector(in_pytorch(unfused), unfused.spec), **loaded}


def export_contender(detector: Detector, arena: Arena, files: list[Path]) -> Contender:
    """Return one of our exports as a contender."""

    def timed(record: list[float], function: Callable, *arguments: object) -> object:
        began = time.perf_counter()
        result = function(*arguments)
        record.append(1000 * (time.perf_counter() - began))
        return result

    def one_pass() -> list[float]:
        in_network = []
        whole = []
        watched = Detector(partial(timed, in_network, detector.runtime), detector.spec)
        for file in files:
            timed(whole, watched, file, _CONFIDENCE)
        return list(map(statistics.median, (in_network, whole)))

    ids = arena.split("test").class_ids
    results = [detector(file, SCORING_CONFIDENCE).as_coco(int(file.stem), ids) for file in files]
    return Contender(detector.spec.input_size, [row for rows in results for row in rows], one_pass)


@contextmanager
def peer_contender(
    out: Path, size: Sequence[int], python: Path, arena: Arena, files: list[Path]
) -> Iterator[Contender]:
    """Yield a peer as a contender, which runs in a process of its own environment."""

    def one_pass() -> list[float]:
        print(_CONFIDENCE, file=peer.stdin, flush=True)
        return json.loads(peer.stdout.readline())

    order = {
        "weights": str(out / "train/weights/last.pt"),
        "height_and_width": size[::-1],
        "files": list(map(str, files)),
    }
    command = [python, Path(__file__).with_name("peers") / "detect.py", json.dumps(order)]
    settings = os.environ | peer_settings(out)
    ids = list(arena.split("test").class_ids.values())
    with (
        (out / "log").open("a") as log,
        Popen(command, stdin=PIPE, stdout=PIPE, stderr=log, text=True, env=settings) as peer,
    ):
        rows = json.loads(peer.stdout.readline())
        yield Contender(size, [r | {"category_id": ids[r["category_id"]]} for r in rows], one_pass)


if __name__ == "__main__":
    run_program(main)
