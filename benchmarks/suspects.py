"""Plant label errors in train, and measure how they are found and what fixing them gains.

    python benchmarks/suspects.py WORK DATASET --peers PYTHON [--set key=value]...

Each of the four kinds goes into 5% of the training boxes. PYTHON is that of an environment with
benchmarks/peers/requirements.txt. The reviewer is simulated: it accepts the proposed fix of each
listed suspect that is a planted error.
"""

import argparse
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from commands import ENVIRONMENT
from pycocotools import mask

from yoloforge.config.loading import parse_assignments
from yoloforge.config.schema import DataParams
from yoloforge.data.audit.auditor import Audit, audit
from yoloforge.data.fixes import Fix, edit_fixes
from yoloforge.data.label_export import export_dataset
from yoloforge.data.records import SPLITS, CheckedImage, Label
from yoloforge.data.shard_writer import write_dataset
from yoloforge.data.shards import Split
from yoloforge.evaluation.errors_document import read_errors
from yoloforge.evaluation.label_issues import KINDS
from yoloforge.project import scaffold
from yoloforge.structures.box_formats import Box, to_xywh
from yoloforge.utils import console
from yoloforge.utils.files import read_json
from yoloforge.utils.processes import run_program

SHARE = 0.05
FOLDS = 4


class Planted(NamedTuple):
    """A label error that was put into train."""

    file: str
    kind: str
    box: Box
    """The box of the wrong label, or of the missing one."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("dataset")
    parser.add_argument("--peers", required=True)
    parser.add_argument("--set", action="append", default=[])
    arguments = parser.parse_args()
    work = arguments.work.resolve()
    settings = parse_assignments(arguments.set)

    dataset = audit(DataParams(source=arguments.dataset))
    planted = plant(dataset, np.random.default_rng(0))
    project = trained(work / "planted", dataset, settings | {"inspect.folds": FOLDS})
    files = project / "build/dataset/train.json", project / "build/folds/train.json"
    script = Path(__file__).parent / "peers/cleanlab_scores.py"
    subprocess.run([arguments.peers, script, *files, work / "cleanlab.json"], check=True)
    errors = read_errors(project / "reports/errors.json")
    suspects = [suspect for suspect in errors["suspects"] if suspect["split"] == "train"]
    show_rankings(suspects, read_json(work / "cleanlab.json"), planted)

    named = errors_named(suspects, planted)
    accepted = [suspect for suspect, error in zip(suspects, named, strict=True) if error]
    projects = {
        "with the planted errors": project,
        f"after {len(accepted):,} fixes": trained(
            work / "fixed", dataset, settings, map(as_fix, accepted)
        ),
        "with the original labels": trained(
            work / "clean", audit(DataParams(source=arguments.dataset)), settings
        ),
    }
    scores = {name: read_json(path / "reports/metrics.json") for name, path in projects.items()}
    rows = [
        (name, metrics["val"]["ap"], metrics["test"]["ap"], metrics["test"]["ap50"])
        for name, metrics in scores.items()
    ]
    console.table(["trained", "val AP", "test AP", "test AP50"], rows)


def iou(first: Box, second: Box) -> float:
    return mask.iou([to_xywh(first)], [to_xywh(second)], [0]).item()


def plant(dataset: Audit, rng: np.random.Generator, share: float = SHARE) -> list[Planted]:
    """Plant errors in the labels of train, in place, and return them."""
    images = dataset.splits["train"]
    names = list(dataset.classes)
    boxes = [(image, label) for image in images for label in image.labels]
    chosen = rng.permutation(len(boxes))[: len(KINDS) * round(share * len(boxes))]
    planted = []
    for number, (image, label) in enumerate(boxes[index] for index in chosen):
        kind = KINDS[number % len(KINDS)]
        wrong = label
        if kind == "class":
            wrong = label._replace(name=str(rng.choice([n for n in names if n != label.name])))
        elif kind == "location":
            while not 0.3 <= iou(wrong.box, label.box) <= 0.6:
                wrong = label._replace(box=_shaken(label.box, image, rng))
        elif kind == "spurious":  # It has a true box's class and size, and lies on no label.
            image = images[rng.integers(len(images))]
            candidates = (label._replace(box=_anywhere(label.box, image, rng)) for _ in range(100))
            wrong = min(
                candidates, key=lambda x: max([0.1, *(iou(x.box, y.box) for y in image.labels)])
            )
        kept = [other for other in image.labels if other != label or kind == "spurious"]
        image.labels = tuple(kept) if kind == "missing" else (*kept, wrong)
        planted.append(Planted(Path(image.file).name, kind, wrong.box))
    return planted


def _shaken(box: Box, image: CheckedImage, rng: np.random.Generator) -> Box:
    sides = np.tile(np.subtract(box[2:], box[:2]), 2)
    corners = (box + rng.uniform(-0.4, 0.4, 4) * sides).clip(0, image.size * 2)
    return tuple(corners.round(1).tolist())


def _anywhere(box: Box, image: CheckedImage, rng: np.random.Generator) -> Box:
    sides = np.minimum(np.subtract(box[2:], box[:2]), image.size)
    corner = rng.uniform(0, image.size - sides)
    return tuple(np.concatenate([corner, corner + sides]).round(1).tolist())


def trained(folder: Path, dataset: Audit, settings: dict, fixes=()) -> Path:
    """Run a project on these labels, and return its folder. A rerun does only what has changed."""
    project = folder / "project"
    if not project.exists():
        write_dataset(dataset, folder / "ingested")
        export_dataset(
            [Split(folder / "ingested", name) for name in SPLITS], "coco", folder / "data"
        )
        settings = {"data.source": str(folder / "data"), "search.trials": 0} | settings
        scaffold.create_project(project, scaffold.params_with(settings)[0], demo=False)
    (project / "fixes.yaml").unlink(missing_ok=True)
    edit_fixes(project / "fixes.yaml", list(fixes))
    subprocess.run(["dvc", "repro"], cwd=project, env=ENVIRONMENT, check=True, stdout=sys.stderr)
    return project


def as_fix(suspect: dict) -> Fix:
    was = suspect["label"] and Label(suspect["label"], tuple(suspect["box"]))
    now = suspect["proposed"] and Label(
        suspect["proposed"]["label"], tuple(suspect["proposed"]["box"])
    )
    return Fix(suspect["file"], None, was, now)


def errors_named(
    suspects: list[dict], planted: list[Planted], any_kind: bool = False
) -> list[Planted | None]:
    """Return, for each suspect, the planted error of its kind that it is the first to name."""
    left = defaultdict(list)
    for error in planted:
        left[error.file].append(error)

    def take(suspect: dict) -> Planted | None:
        in_image = left[Path(suspect["file"]).name]
        for error in in_image:
            is_label = suspect["kind"] != "missing"
            fits = error.kind == suspect["kind"] or (
                any_kind and is_label == (error.kind != "missing")
            )
            if fits and iou(error.box, suspect["box"]) >= (0.99 if is_label else 0.5):
                in_image.remove(error)
                return error
        return None

    return list(map(take, suspects))


def ranking(is_right: list[object], total: int) -> tuple[float, float, float]:
    """Return precision and recall in the first 2 * total, and AP over the whole list."""
    right = np.array([bool(each) for each in is_right], float)
    first = right[: 2 * total]
    precisions = right.cumsum() / np.arange(1, len(right) + 1)
    return first.sum() / max(1, len(first)), first.sum() / total, (precisions * right).sum() / total


def show_rankings(
    suspects: list[dict], cleanlab: dict[str, list[dict]], planted: list[Planted]
) -> None:
    """Print how well yoloforge and cleanlab rank each kind of error.

    cleanlab gets its best threshold for each row, and for spurious labels its best score.
    """

    def of_kind(listed: list[dict], kind: str | None) -> list[dict]:
        return [suspect for suspect in listed if kind in (suspect["kind"], None)]

    rows = []
    for kind in (*KINDS, None):
        errors = [error for error in planted if kind in (error.kind, None)]
        cleanlab_kinds = ["class", "location"] if kind == "spurious" else [kind]
        cleanlab_scores = [
            ranking(errors_named(of_kind(listed, each), errors, any_kind=True), len(errors))
            for listed in cleanlab.values()
            for each in cleanlab_kinds
        ]
        cleanlab_best = max(cleanlab_scores, key=lambda scores: scores[2])
        named = errors_named(of_kind(suspects, kind), errors, any_kind=not kind)
        title = kind or "all, in one list"
        rows.append((title, len(errors), *ranking(named, len(errors)), *cleanlab_best))
    console.table(["planted", "N", "P at 2N", "R at 2N", "AP", "cleanlab P", "R", "AP"], rows)


if __name__ == "__main__":
    run_program(main)
