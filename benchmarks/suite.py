"""Test AP against wall time on a suite of datasets, for yoloforge, its last release and its peers.

Finished runs are kept in the work folder, so that an interrupted benchmark goes on where it was.
"""

import argparse
import statistics
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
from commands import RELEASE, REPOSITORY, released
from contenders import PEERS, Arena, Result, install_peers, ours, peer
from matplotlib.figure import Figure

from yoloforge.integrations.ray.version import exact_version
from yoloforge.training.devices import best_device
from yoloforge.utils import console
from yoloforge.utils.files import digest, file_digest, read_json, write_json
from yoloforge.utils.processes import run_program

SUITE = ("aquarium", "bccd", "chess-pieces", "hit-uav", "nuclei")
CONTENDERS = {
    "quarter": "yoloforge, a quarter",
    "full": "yoloforge",
    "release": "release 0.1.0",
    "yolo11n": "ultralytics yolo11n, from scratch",
    "yolox": "LibreYOLO YOLOX-nano, from COCO",
}
"""The title of each contender, by its name."""

ResultsByName = dict[str, Result]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a folder for the runs and the results")
    parser.add_argument("datasets", nargs="*", type=Path, help="by default, those of ../shared")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    arguments = parser.parse_args()
    work = arguments.work.resolve()
    sources = arguments.datasets or [REPOSITORY.parent / "shared/datasets" / name for name in SUITE]

    by_dataset = {}
    for source in sources:
        arena = Arena(source.resolve(), work / source.name)
        arena.prepare()
        by_dataset[source.name] = {
            name: kept(arena, name, arguments.minutes, partial(train, arena, name))
            for name in arguments.only
        }
    for name, results in by_dataset.items():
        show(name, results)
    show_means(by_dataset)
    plot(by_dataset).savefig(work / "suite.png", dpi=110)
    console.say(f"The plot is {work / 'suite.png'}.")


def train(arena: Arena, name: str, minutes: float) -> Result:
    work = arena.folder.parent
    if name in PEERS:
        return peer(arena, name, minutes, install_peers(work / "peers"))
    if name == "release":
        return ours(arena, name, minutes, environment=released(work / "release"))
    return ours(arena, name, minutes / 4 if name == "quarter" else minutes)


def kept(arena: Arena, name: str, minutes: float, run: Callable[[float], Result]) -> Result:
    """Return a run's stored result, or else run it for those minutes and store that.

    A run is repeated once its trainer's code or pins change, or the hardware does.
    """
    peers = Path(__file__).with_name("peers")
    of_peers = [file_digest(peers / file) for file in ("train.py", "requirements.txt")]
    code = of_peers if name in PEERS else RELEASE if name == "release" else exact_version()
    hardware = best_device().type, torch.cpu.get_capabilities()["cpu_name"]
    path = arena.folder / f"{name}-{digest(str(arena.source), float(minutes), hardware, code)}.json"
    if path.exists():
        console.say(f"{arena.folder.name}: {name} is taken from {path.name}.")
    else:
        console.say(f"{arena.folder.name}: training {name}.")
        write_json(path, asdict(run(minutes)))
    return Result(**read_json(path))


def show(dataset: str, results: ResultsByName) -> None:
    header = "params", "px", "epochs", "s", "images/s", "val AP", "test AP", "test AP50"
    rows = [
        (
            CONTENDERS[name],
            f"{r.parameters / 1e6:.2f} M",
            *(r.side, r.epochs, round(r.seconds), round(r.images_per_second)),
            *(r.scores["val"]["ap"], r.scores["test"]["ap"], r.scores["test"]["ap50"]),
        )
        for name, r in results.items()
    ]
    console.table([dataset, *header], rows)


def show_means(by_dataset: dict[str, ResultsByName]) -> None:
    rows = []
    for name in next(iter(by_dataset.values())):
        runs = [results[name] for results in by_dataset.values()]
        aps = [run.scores["test"]["ap"] for run in runs]
        seconds = round(statistics.mean(run.seconds for run in runs))
        rows.append((CONTENDERS[name], *aps, statistics.mean(aps), seconds))
    console.table(["test AP", *by_dataset, "mean", "mean s"], rows)


def plot(by_dataset: dict[str, ResultsByName]) -> Figure:
    figure = Figure((max(7, 2.4 * len(by_dataset)), 3.8), layout="constrained")
    panels = figure.subplots(1, len(by_dataset), squeeze=False, sharex=True)[0]
    blue, grey, orange = "#1c4fd8", "#8d99a6", "#d9730d"
    styles = [("o", blue), ("s", blue), ("s", grey), ("^", orange), ("D", orange)]
    style_of = dict(zip(CONTENDERS, styles, strict=True))
    for axes, (dataset, results) in zip(panels, by_dataset.items(), strict=True):
        for name, result in results.items():
            marker, colour = style_of[name]
            point = result.seconds, result.scores["test"]["ap"]
            axes.plot(*point, marker, color=colour, label=CONTENDERS[name])
        axes.set(title=dataset, xlabel="wall time, s")
        axes.update_datalim([(0, 0)])
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("test AP")
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=3, frameon=False)
    return figure


if __name__ == "__main__":
    run_program(main)
