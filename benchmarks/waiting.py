"""Times a tiny `dvc repro`, nearly all of which is overhead, beside that of an earlier commit.

The two take turns, each in a new project. The processor time is the whole machine's, so run
nothing else. Libraries that only the earlier commit needs can be given in PYTHONPATH.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import psutil
from commands import ENVIRONMENT

from yoloforge.utils import console

REPOSITORY = Path(__file__).resolve().parents[1]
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
    parser.add_argument("commit", help="the earlier one")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    sys.path.append(str(REPOSITORY / "tests"))
    from support import easy_dataset

    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        data = easy_dataset(work / "data", {"train": 24, "val": 6, "test": 6})
        sources = {arguments.commit: checked_out(arguments.commit, work), "now": REPOSITORY / "src"}
        subprocess.run([sys.executable, "-m", "compileall", "-q", *sources.values()], check=True)
        timings = {name: [] for name in sources}
        for number in range(arguments.rounds):
            for name, source in sources.items():
                timings[name].append(timed_repro(source, data, work / f"{name}-{number}"))
                print(name, timings[name][-1], flush=True)

    earlier, now = (list(map(statistics.median, zip(*t, strict=True))) for t in timings.values())
    ratios = [new / old for old, new in zip(earlier, now, strict=True)]
    rows = [(arguments.commit, *earlier), ("now", *now), ("ratio", *ratios)]
    console.table(["medians", "seconds", "processor seconds", "longest silence"], rows)


def checked_out(commit: str, work: Path) -> Path:
    """Unpack a commit, and return its source folder."""
    archive = subprocess.check_output(["git", "archive", commit], cwd=REPOSITORY)
    (work / "earlier").mkdir()
    subprocess.run(["tar", "-x", "-C", work / "earlier"], input=archive, check=True)
    return work / "earlier/src"


def timed_repro(source: Path, data: Path, project: Path) -> Timing:
    paths = [str(source), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    environment = ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    init = ["yoloforge", "init", project, "--data", data, *(f"--set={s}" for s in SETTINGS)]
    subprocess.run(init, env=environment, check=True, capture_output=True)

    busy_before = busy_seconds()
    times = [time.monotonic()]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(["dvc", "repro"], cwd=project, env=environment, **pipes) as dvc:
        times += (time.monotonic() for _ in dvc.stdout)
    if dvc.returncode:
        sys.exit(f"dvc repro failed with {source}")
    seconds = time.monotonic() - times[0]
    silence = max(later - earlier for earlier, later in pairwise(times))
    return Timing(round(seconds, 1), round(busy_seconds() - busy_before, 1), round(silence, 1))


def busy_seconds() -> float:
    times = psutil.cpu_times()
    return times.user + times.nice + times.system


if __name__ == "__main__":
    main()
