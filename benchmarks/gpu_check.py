"""Tests and times the GPU path, and trains a dataset on it, in under eight minutes.

It needs no Ray, DVC, MLflow or FiftyOne. Without a GPU it makes the checks that a CPU can. Each
part is a process of its own, so the others go on if it crashes or runs out of time.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

REPOSITORY = Path(__file__).resolve().parents[1]
FORMAT = 1

DEADLINES_S = {"machine": 60, "tests": 200, "speed": 290, "training": 470}
"""From the start. So a part has the time that those before it have left."""
LEAST_SHARE, LEAST_GAIN = 0.85, 2

Record = Callable[..., None]
"""Adds its keywords to the part's results, at once."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a dataset, in any format that yoloforge reads")
    parser.add_argument("results", type=Path, help="the JSON file to write")
    parser.add_argument("--part", choices=DEADLINES_S, help="run this one alone, in this process")
    arguments = parser.parse_args()
    data, results_file = arguments.data.resolve(), arguments.results.resolve()
    results_file.parent.mkdir(parents=True, exist_ok=True)
    if arguments.part:
        run_part(arguments.part, data, results_file)
        return

    began, results = time.monotonic(), {}
    for part, deadline_s in DEADLINES_S.items():
        print(f"\n== {part}", flush=True)
        results[part] = in_a_process(part, data, began + deadline_s - time.monotonic())
        results_file.write_text(json.dumps({"format": FORMAT, **results}, indent=2) + "\n")
    print()
    for part, result in results.items():
        ending = "passed" if result.get("meets_targets", True) else "ran, but misses its targets"
        print(f"{part:10}{result['seconds']:4.0f} s  {result.get('failure', ending)}")
    print(f"The results are in {results_file}.")
    sys.exit(any("failure" in result for result in results.values()))


def in_a_process(part: str, data: Path, time_left_s: float) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        file, began = Path(scratch, "results.json"), time.monotonic()
        command = [sys.executable, __file__, data, file, "--part", part]
        try:
            done = subprocess.run(
                command, timeout=time_left_s, env=os.environ | {"TMPDIR": scratch}
            )
            ending = {"failure": f"ended with status {done.returncode}"} if done.returncode else {}
        except subprocess.TimeoutExpired:
            ending = {"failure": "ran out of time"}
        own = json.loads(file.read_text()) if file.exists() else {}
    return {"seconds": round(time.monotonic() - began, 1)} | ending | own


def run_part(part: str, data: Path, file: Path) -> None:
    sys.path.insert(0, str(REPOSITORY / "src"))
    sys.modules |= dict.fromkeys(("ray", "dvc", "mlflow", "fiftyone"))  # so that none creeps in
    results: dict[str, Any] = {}

    def record(**more: Any) -> None:
        results.update(more)
        (draft := file.with_suffix(".draft")).write_text(json.dumps(results))
        draft.replace(file)

    parts = {"machine": machine, "tests": tests, "speed": speed, "training": training}
    try:
        parts[part](record, data)
    except Exception as error:
        traceback.print_exc()
        record(failure=f"{type(error).__name__}: {error}".partition("\n")[0])
        sys.exit(1)


def machine(record: Record, _: Path) -> None:
    import torch

    from yoloforge.training.devices import Hardware, announced_gpus

    gpus, hardware = announced_gpus(), Hardware.here()
    record(
        gpus=[gpu._asdict() for gpu in gpus.usable],
        unusable_gpus=gpus.faults,
        processor=torch.cpu.get_capabilities()["cpu_name"],
        cores=hardware.cores,
        bfloat16=hardware.has_bfloat16,
        pytorch=torch.__version__,
    )
    print(gpus.usable[0].name if gpus.usable else "There is no GPU, so this is the CPU form.")


def tests(record: Record, _: Path) -> None:
    import pytest

    counts, failures = {"passed": 0, "failed": 0, "skipped": 0}, {}

    class Recorder:
        def pytest_runtest_logreport(self, report: Any) -> None:
            if report.when == "call" or not report.passed:
                counts[report.outcome] += 1
                if report.failed:
                    failures[report.head_line] = report.longreprtext[-1500:]
                record(**counts, failures=failures)

    folder = str(REPOSITORY / "tests/gpu")
    options = ["--confcutdir", folder, "--quiet", "--tb=short", "-k", "not compiled"]
    if status := pytest.main([folder, *options], [Recorder()]):
        record(failure=f"{len(failures)} tests failed" if failures else f"pytest: {status!r}")


def speed(record: Record, _: Path) -> None:
    import step

    model, train = step.MODELS[0]
    record(model=f"{model.name}, {model}", batch=train.batch)
    timings = step.timings(model, train, step.variants())
    share, gain = timings["default"].share, timings["default"].speed / timings["plain"].speed
    record(steps={name: timing._asdict() for name, timing in timings.items()})
    record(share_of_bare_pass=share, times_plain_speed=round(gain, 2))
    print(f"The step runs at {share:.0%} of a bare pass, and at {gain:.2f} times its plain speed.")
    if step.ON_GPU:
        record(meets_targets=share >= LEAST_SHARE and gain >= LEAST_GAIN)


def training(record: Record, data: Path) -> None:
    """Train, export and evaluate with `yoloforge.train`, for a minute or so."""
    import yoloforge
    from yoloforge.integrations.mlflow.outbox import Outbox
    from yoloforge.project.choices import default_start, suggest
    from yoloforge.project.paths import Project
    from yoloforge.training.devices import Hardware, best_device

    minutes = 1.5 if best_device().type == "cuda" else 1
    start = default_start.obtain(suggest.coco_start(Hardware.here(), minutes))
    settings = {"model.weights": start} if start else {"model.backbone": None}
    if not start:
        print("To need no other download, this check trains from scratch instead.")
    record(dataset=data.name)

    recorded: dict[str, Any] = {}

    def keep(entry: Any, _files: Path) -> bool:
        recorded.update(entry.results, **entry.tags, settings=entry.run["params"])
        return True

    with tempfile.TemporaryDirectory() as folder:
        metrics = yoloforge.train(data, folder, settings=settings, minutes=minutes).metrics
        Outbox(Project(Path(folder))).drain(keep)
    wanted = ("settings", "speed/", "export/", "went_without")
    record(**{name: value for name, value in recorded.items() if name.startswith(wanted)})
    record(**{split: {k: own[k] for k in ("ap", "ap50")} for split, own in metrics.items()})
    if not metrics["val"]["ap50"]:
        record(failure="the model has learnt nothing")


if __name__ == "__main__":
    main()
