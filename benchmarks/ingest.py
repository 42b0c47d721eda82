"""Ingest at 10,000 and 100,000 generated images, against bare decoding of the same files.

    python benchmarks/ingest.py WORK [--sizes 10000 100000]

WORK needs 25 GB. The datasets are YOLO folders with no splits: 640 x 480 JPEG files with seven
boxes each, of which one in fifty is a shifted duplicate of another, to be found by the search.
"""

import argparse
import contextlib
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import joblib
import numpy as np
import psutil
from commands import ENVIRONMENT
from PIL import Image, ImageDraw

from yoloforge.config.schema import DataParams
from yoloforge.data.audit.ann_index import AnnIndex
from yoloforge.data.audit.scan import ImageScanner
from yoloforge.data.formats.registry import readings
from yoloforge.data.source.index import SourceIndex
from yoloforge.project import scaffold
from yoloforge.utils import console

SIZE = np.array([640, 480])
BOXES = 7
CLASSES = 20
DUPLICATE_EVERY = 50
SHIFT_PX = 12


class Cost(NamedTuple):
    seconds: float
    cores: float
    peak_mb: int
    """The peak memory of the process and all its children together."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--sizes", type=int, nargs="+", default=[10_000, 100_000])
    arguments = parser.parse_args()
    columns = [measure(arguments.work.resolve() / str(size), size) for size in arguments.sizes]
    rows = [(name, *(column[name] for column in columns)) for name in columns[0]]
    console.table(["images", *(f"{size:,}" for size in arguments.sizes)], rows)


def measure(work: Path, size: int) -> dict[str, object]:
    data = work / "data"
    project = work / "project"
    if not (data / "classes.txt").exists():
        on_all_cores(draw, [(data, index) for index in range(size)])
        (data / "classes.txt").write_text("".join(f"class {k}\n" for k in range(CLASSES)))
    shutil.rmtree(project, ignore_errors=True)
    settings = scaffold.params_with({"data.source": str(data)})[0]
    scaffold.create_project(project, settings, demo=False)
    os.sync()

    warm(data)
    began = time.perf_counter()
    on_all_cores(decode, [(path,) for path in (data / "images").iterdir()])
    bare = time.perf_counter() - began
    warm(data)
    ingest = cost(project, sys.executable, "pipeline/ingest.py")
    search_seconds, found, dense_seconds = search(data, project / ".yoloforge/cache")

    for output in ("build", "reports", ".yoloforge"):
        shutil.rmtree(project / output)
    first = cost(project, "dvc", "repro", "ingest")
    second = cost(project, "dvc", "repro", "ingest")
    with (data / "labels/000000.txt").open("a") as file:
        file.write(f"0 0.5 0.5 {np.random.default_rng().uniform(0.1, 0.9):.6f} 0.1\n")
    (cache,) = (project / ".yoloforge/cache/scans").iterdir()
    written = cache.stat().st_mtime_ns  # decoding any image would rewrite the cache
    edited = cost(project, "dvc", "repro", "ingest")
    return {
        "bare decoding, s": f"{bare:.1f}",
        "ingest, s": f"{ingest.seconds:.1f}",
        "ingest / bare": f"{ingest.seconds / bare:.2f}",
        "cores busy": f"{ingest.cores:.2f} of {joblib.cpu_count()}",
        "peak memory, MB": ingest.peak_mb,
        "near-duplicate search, s": f"{search_seconds:.2f}",
        "planted pairs found": f"{found:.1%}",
        "the search if all are alike, s": f"{dense_seconds:.2f}",
        "first dvc repro, s": f"{first.seconds:.1f}",
        "second dvc repro, s": f"{second.seconds:.1f}",
        "after a label edit, s": f"{edited.seconds:.1f}",
        "decoded again": "no" if cache.stat().st_mtime_ns == written else "YES",
        "peak memory with DVC, MB": max(first.peak_mb, edited.peak_mb),
    }


def on_all_cores(function, arguments: list[tuple]) -> None:
    joblib.Parallel(-1, batch_size=64)((function, each, {}) for each in arguments)


def warm(data: Path) -> None:
    """Read every file into the page cache, so that neither side gains by going second."""
    for path in data.glob("*/*"):
        path.read_bytes()


def decode(path: Path) -> None:
    with Image.open(path) as image:
        image.load()


def draw(data: Path, index: int) -> None:
    """Write an image and its labels: shapes on clouds, with grain to match a photograph's size."""
    is_duplicate = index % DUPLICATE_EVERY == 1
    rng = np.random.default_rng(index - is_duplicate)
    clouds = Image.fromarray(rng.integers(0, 200, (9, 12, 3), np.uint8))
    image = clouds.resize(tuple(SIZE), Image.Resampling.BILINEAR)
    corners = rng.uniform(0.03, 0.7, (BOXES, 2))
    sides = rng.uniform(0.04, 0.27, (BOXES, 2))
    for corner, side in zip(corners * SIZE, sides * SIZE, strict=True):
        colour = tuple(rng.integers(0, 220, 3).tolist())
        ImageDraw.Draw(image).ellipse([*corner, *(corner + side)], colour)
    grain = rng.integers(0, 16, (SIZE[1], SIZE[0], 1), np.uint8).repeat(3, 2)
    pixels = np.roll(np.asarray(image) + grain, SHIFT_PX * is_duplicate, axis=1)
    centres = corners + sides / 2 + (SHIFT_PX * is_duplicate / SIZE[0], 0)
    rows = np.column_stack([rng.integers(CLASSES, size=BOXES), centres, sides])
    for folder in ("images", "labels"):
        (data / folder).mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(data / f"images/{index:06}.jpg", quality=85)
    np.savetxt(data / f"labels/{index:06}.txt", rows, "%d %.6f %.6f %.6f %.6f")


def search(data: Path, cache: Path) -> tuple[float, float, float]:
    """Return the search's time, the share of planted pairs found, and its time if all are alike."""
    (dataset,) = readings(SourceIndex.of(DataParams(source=str(data))))
    signatures = [info.signature for info in ImageScanner(cache).scan(dataset.records)]
    everyone = range(len(signatures))

    def timed(signatures: list[bytes]) -> tuple[float, np.ndarray]:
        began = time.perf_counter()
        ann_index = AnnIndex(signatures)
        ann_index.nearest(everyone, everyone)
        return time.perf_counter() - began, ann_index.scenes

    seconds, scenes = timed(signatures)
    vectors = np.frombuffer(b"".join(signatures), np.int8).reshape(len(signatures), -1)
    alike = [row.tobytes() for row in vectors[0] // 2 + vectors // 16]
    return (
        seconds,
        np.mean(scenes[::DUPLICATE_EVERY] == scenes[1::DUPLICATE_EVERY]),
        timed(alike)[0],
    )


def cost(project: Path, *command: str) -> Cost:
    """Run a command in the project, and return its time, its use of cores and its peak memory."""
    os.sync()
    began = time.perf_counter()
    used = psutil.cpu_times()
    peak = 0
    process = subprocess.Popen(command, cwd=project, env=ENVIRONMENT, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            parent = psutil.Process(process.pid)
            family = [parent, *parent.children(recursive=True)]
            peak = max(peak, sum(member.memory_info().rss for member in family))
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(0.25)
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed")
    seconds = time.perf_counter() - began
    now = psutil.cpu_times()
    return Cost(seconds, (now.user + now.system - used.user - used.system) / seconds, peak >> 20)


if __name__ == "__main__":
    main()
