"""Test AP against wall time, for yoloforge and its peers, trained in turn and from scratch.

Finished runs are kept in the work folder, so that an interrupted benchmark goes on where it was.
"""

import argparse
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
from contenders import BATCH, PEERS, Arena, Result, install_peers, ours, peer
from matplotlib.figure import Figure

from yoloforge.integrations.ray.version import exact_version
from yoloforge.training.devices import best_device
from yoloforge.utils import console
from yoloforge.utils.files import digest, file_digest, read_json, write_json
from yoloforge.utils.processes import run_program

OURS = "yoloforge"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a folder for the runs and the results")
    parser.add_argument("datasets", nargs="+", metavar="PATH:SIDE", help="with the peers' input")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    arguments = parser.parse_args()
    work = arguments.work.resolve()
    minutes = arguments.minutes
    python = install_peers(work / "peers")

    by_dataset = {}
    for source, side in (dataset.rsplit(":", 1) for dataset in arguments.datasets):
        arena = Arena(Path(source).resolve(), work / Path(source).name, int(side))
        arena.prepare()
        runs = {model: partial(peer, arena, model, minutes, python) for model in arguments.peers}
        for name, fraction in (("quarter", 0.25), ("same-time", 1)):
            runs[name] = partial(ours, arena, name, fraction * minutes, [])
        if torch.cuda.is_available():  # for images per second, beside LibreYOLO's
            same = ["model.name=yolov7", "model.width=1", "model.depth=1", f"train.batch={BATCH}"]
            same += [f"model.resolution={side}", "train.augment.first_size=1"]
            runs["same-network"] = partial(ours, arena, "same-network", minutes / 4, same)
        results = [kept(arena, name, minutes, run) for name, run in runs.items()]
        by_dataset[arena.folder.name] = results
    for name, results in by_dataset.items():
        show(name, results)
    plot(by_dataset).savefig(work / "time_to_accuracy.png", dpi=130)
    console.say(f"The plot is {work / 'time_to_accuracy.png'}.")


def kept(arena: Arena, name: str, minutes: float, run: Callable[[], Result]) -> Result:
    """Return a run's stored result, or else run it and store that.

    A run is repeated once its trainer's code or pins change, or the device does.
    """
    peers = Path(__file__).with_name("peers")
    peer_files = [peers / "train.py", peers / "requirements.txt"]
    code = list(map(file_digest, peer_files)) if name in PEERS else exact_version()
    key = digest(str(arena.source), arena.peer_side, float(minutes), best_device().type, code)
    path = arena.folder / f"{name}-{key}.json"
    if path.exists():
        console.say(f"{arena.folder.name}: {name} is taken from {path.name}.")
    else:
        console.say(f"{arena.folder.name}: training {name}.")
        write_json(path, asdict(run()))
    return Result(**read_json(path))


def show(dataset: str, results: list[Result]) -> None:
    header = "params", "px", "epochs", "s", "images/s", "val AP", "test AP", "test AP50"
    rows = [
        (
            f"{r.trainer} {r.model}",
            f"{r.parameters / 1e6:.2f} M",
            *(r.side, r.epochs, round(r.seconds), round(r.images_per_second)),
            *(r.scores["val"]["ap"], r.scores["test"]["ap"], r.scores["test"]["ap50"]),
        )
        for r in results
    ]
    console.table([dataset, *header], rows)


def plot(by_dataset: dict[str, list[Result]]) -> Figure:
    figure = Figure((5.2 * len(by_dataset), 4.4), layout="constrained")
    panels = figure.subplots(1, len(by_dataset), squeeze=False)[0]
    for axes, (name, results) in zip(panels, by_dataset.items(), strict=True):
        for result, marker in zip(results, "osD^vP", strict=False):
            point = result.seconds, result.scores["test"]["ap"]
            label = f"{result.trainer} {result.model}, {result.parameters / 1e6:.2f} M"
            label += f": {point[1]:.3f} in {point[0]:,.0f} s"
            colour = "#1c4fd8" if result.trainer == OURS else "#d9730d"
            axes.plot(*point, marker, color=colour, clip_on=False, label=label)
        if peer_aps := [r.scores["test"]["ap"] for r in results if r.trainer != OURS]:
            axes.axhline(max(peer_aps), color="#d9730d", linewidth=0.8, linestyle="--")
        axes.set(title=name, xlabel="wall time with start-up, s", ylabel="test AP")
        axes.set_xlim(0, 1.15 * max(result.seconds for result in results))
        axes.set_ylim(0, 0.01 + 1.1 * max(result.scores["test"]["ap"] for result in results))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.18), frameon=False, fontsize=8)
    return figure


if __name__ == "__main__":
    run_program(main)
