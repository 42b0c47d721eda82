"""From image file to boxes: our exports and ultralytics' nano models as ONNX, in turns.

It takes the models that time_to_accuracy.py has trained, and adds INT8 to our exports.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from contenders import PEERS, Arena, install_peers, run_logged, run_peer

from yoloforge import Detector, console
from yoloforge.deploy.runtimes import in_pytorch
from yoloforge.evaluation.detections import SCORING_CONFIDENCE
from yoloforge.files import read_json
from yoloforge.models.storage import load_network, read_card
from yoloforge.program import run_program
from yoloforge.scaffold import params_with

_TURNS = 7
_CONFIDENCE = 0.25


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="WORK/DATASET, as time_to_accuracy.py left it")
    parser.add_argument("side", type=int, help="the input that the peers were trained at")
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    arena, python = Arena(folder, folder, arguments.side), install_peers(folder.parent / "peers")
    files = sorted((folder / "whole/images/test").iterdir())

    turns: dict[str, Callable[[], dict]] = {}
    for name, load in exports_of(folder / "same-time").items():
        turns[f"yoloforge, {name}"] = partial(ours, load, arena, files)
    card = read_card(folder / "same-time/build/export/model.safetensors")
    size = [-(-round(share * arguments.side) // 32) * 32 for share in card.extent]
    for model in PEERS:
        if PEERS[model] == "ultralytics" and (out := folder / f"{model}-whole").exists():
            turns[f"{model}, ONNX"] = partial(theirs, out, size, python, arena, files)

    results: dict[str, list[dict]] = {name: [] for name in turns}
    for name in console.track(_TURNS * list(turns), "Timing", _TURNS * len(turns)):
        results[name].append(turns[name]())
    rows = [
        (
            name,
            "{} x {}".format(*own[0]["size"]),
            f"{arena.score('test', own[0]['detections'])['ap']:.4f}",
            *(
                f"{statistics.median(turn[key] for turn in own):.2f}"
                for key in ("network_ms", "ms")
            ),
        )
        for name, own in results.items()
    ]
    console.table(["model", "input", "test AP", "network, ms", "file to boxes, ms"], rows)


def exports_of(project: Path) -> dict[str, Callable[[], Detector]]:
    params = project / "params.yaml"
    params.write_text(params_with({"export.int8": True}, params)[0])
    run_logged(["dvc", "repro", "--single-item", "export"], project, project.with_suffix(".log"))
    files = {"fused": "model.safetensors", "ONNX": "model.onnx", "INT8": "model.int8.onnx"}
    loaders = {
        name: partial(Detector.load, project / "build/export" / f) for name, f in files.items()
    }

    def unfused() -> Detector:
        network = load_network(project / "build/train/weights.safetensors")
        network.card = loaders["fused"]().card
        return Detector(in_pytorch(network), network.card)

    return {"unfused": unfused, **loaders}


def ours(load: Callable[[], Detector], arena: Arena, files: list[Path]) -> dict:
    detector, ids, times, in_network = load(), arena.split("test").class_ids, [], []
    found = [detector(file, SCORING_CONFIDENCE).as_coco(int(file.stem), ids) for file in files]

    def timed(record: list[float], function: Callable, *arguments: object) -> object:
        began = time.perf_counter()
        result = function(*arguments)
        record.append(1000 * (time.perf_counter() - began))
        return result

    detector.runtime = partial(timed, in_network, detector.runtime)
    for file in 3 * files:
        timed(times, detector, file, _CONFIDENCE)
    return {
        "size": detector.card.input_size,
        "ms": statistics.median(times),
        "network_ms": statistics.median(in_network),
        "detections": [row for rows in found for row in rows],
    }


def theirs(out: Path, size: list[int], python: Path, arena: Arena, files: list[Path]) -> dict:
    order = {
        "weights": str(out / "train/weights/last.pt"),
        "height_and_width": size[::-1],
        "files": list(map(str, files)),
        "out": str(out / "timed.json"),
    }
    run_peer(python, "detect.py", order, out)
    result, ids = read_json(out / "timed.json"), list(arena.split("test").class_ids.values())
    rows = [row | {"category_id": ids[row["category_id"]]} for row in result["detections"]]
    return result | {"size": size, "detections": rows}


if __name__ == "__main__":
    run_program(main)
