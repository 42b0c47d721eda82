"""Times a tiny `dvc repro`, nearly all of which is overhead, beside that of release 0.1.0.

The two take turns, each in a new project. The processor time is the whole machine's, so run
nothing else.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import psutil
from commands import ENVIRONMENT, REPOSITORY, released

from yoloforge.utils import console

SETTINGS = (
    "model={name: yolov7-tiny, width: 0.125, resolution: 64}",
    "train={epochs: 4, batch: 8, workers: 1}",
)


class Timing(NamedTuple):
    seconds: float
    processor_seconds: float
    longest_silence: float


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    sys.path.append(str(REPOSITORY / "tests"))
    from support import easy_dataset

    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        data = easy_dataset(work / "data", {"train": 24, "val": 6, "test": 6})
        sources = {"release": released(work / "release"), "now": {}}
        subprocess.run([sys.executable, "-m", "compileall", "-q", REPOSITORY / "src"], check=True)
        timings = {name: [] for name in sources}
        for number in range(arguments.rounds):
            for name, variables in sources.items():
                timings[name].append(timed_repro(variables, data, work / f"{name}-{number}"))
                print(name, timings[name][-1], flush=True)

    earlier, now = (list(map(statistics.median, zip(*t, strict=True))) for t in timings.values())
    ratios = [new / old for old, new in zip(earlier, now, strict=True)]
    rows = [("release", *earlier), ("now", *now), ("ratio", *ratios)]
    console.table(["medians", "seconds", "processor seconds", "longest silence"], rows)


def timed_repro(variables: dict[str, str], data: Path, project: Path) -> Timing:
    environment = ENVIRONMENT | variables
    init = ["yoloforge", "init", project, "--data", data, *(f"--set={s}" for s in SETTINGS)]
    subprocess.run(init, env=environment, check=True, capture_output=True)

    busy_before = busy_seconds()
    times = [time.monotonic()]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(["dvc", "repro"], cwd=project, env=environment, **pipes) as dvc:
        times += (time.monotonic() for _ in dvc.stdout)
    if dvc.returncode:
        sys.exit(f"dvc repro failed for {project.name}")
    seconds = time.monotonic() - times[0]
    silence = max(later - earlier for earlier, later in pairwise(times))
    return Timing(round(seconds, 1), round(busy_seconds() - busy_before, 1), round(silence, 1))


def busy_seconds() -> float:
    times = psutil.cpu_times()
    return times.user + times.nice + times.system


if __name__ == "__main__":
    main()
