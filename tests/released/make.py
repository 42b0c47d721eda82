"""Makes project.tar.xz and expected.json: a project as the first release leaves it.

    git worktree add /some/where b4dd202
    python tests/released/make.py /some/where

Only the checkout's code runs, on generated images. It needs MongoDB, and takes about two minutes.
"""

import argparse
import getpass
import json
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import chdir
from fnmatch import fnmatch
from pathlib import Path

import archive
import numpy as np
from PIL import Image, ImageDraw

COMMIT = "b4dd202"
COLOURS = {"red": (230, 30, 30), "green": (30, 230, 30)}
IMAGES = 40
SIZE = (96, 48)
SETTINGS = {
    "model": "{backbone: null, depth: 0.5, width: 0.125, resolution: 64}",
    "search.trials": "0",
    "train": "{epochs: 60, val_every: 20, batch: 8}",
}
USERS_STAGE = """\
  # Our server reads this file.
  deploy:
    cmd: cp build/export/model.onnx deployed.onnx
    deps: [build/export/model.onnx]
    outs: [deployed.onnx]

"""
LEFT_OUT = (
    ".dvc/cache/*",
    ".dvc/tmp/*",
    ".git/hooks/*",
    ".yoloforge/cache/*",
    ".yoloforge/viewer/*",
    "mlflow.db*",
    "*/__pycache__/*",
    "*lock",
    # The pictures, and the report that embeds them, would add half again to the archive.
    "*/anchors.png",
    "*/batch.jpg",
    "*/report.html",
)
KEPT = (".yoloforge/viewer/name", "dvc.lock")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    checkout = parser.parse_args().checkout.resolve()
    if not run("git", "-C", checkout, "rev-parse", "HEAD").startswith(COMMIT):
        sys.exit(f"{checkout} is not at {COMMIT}")
    forbidden = [str(checkout), sys.prefix, f"{Path.home()}/", f"{tempfile.gettempdir()}/"]
    for name in (getpass.getuser(), socket.gethostname()):
        forbidden += [f"'{name}'", f'"{name}"']  # unquoted, a short name could occur by chance
    use_only(checkout)
    with tempfile.TemporaryDirectory() as scratch:
        project = Path(scratch).resolve() / "cells"
        draw_dataset(project / "photos")
        with chdir(project):
            train_and_register()
            expected = {"commit": COMMIT, "boxes": released_boxes(), **tag_in_the_viewer(project)}
        archive.dump_mlflow(project)
        archive.pack(project, files_to_keep(project), forbidden)
    archive.EXPECTED.write_text(json.dumps(expected, indent=1) + "\n")
    print(f"Wrote {archive.ARCHIVE}, of {archive.ARCHIVE.stat().st_size:,} bytes.")


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def use_only(checkout):
    """Make this process and its children run the checkout's code, with no one's own settings."""
    sys.path.insert(0, str(checkout / "src"))
    for name in [name for name in os.environ if name.startswith(("MLFLOW_", "FIFTYONE_", "GIT_"))]:
        del os.environ[name]
    os.environ |= {
        "PYTHONPATH": str(checkout / "src"),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "GIT_CONFIG_GLOBAL": os.devnull,
        "GIT_CONFIG_SYSTEM": os.devnull,
        "LOGNAME": "someone",
    }


def draw_dataset(folder):
    """Write a YOLO dataset with no splits: a red and a green box on a plain ground.

    Plain images take a few hundred bytes each.
    """
    folder.mkdir(parents=True)
    (folder / "classes.txt").write_text("\n".join(COLOURS))
    for index in range(IMAGES):
        rng = np.random.default_rng(index)
        image = Image.new("RGB", SIZE, tuple(rng.integers(0, 60, 3).tolist()))
        rows = []
        for half, number in enumerate(rng.permutation(len(COLOURS)).tolist()):
            width, height = rng.integers(18, 40, 2).tolist()
            x = half * SIZE[0] // 2 + int(rng.integers(1, SIZE[0] // 2 - width))
            y = int(rng.integers(0, SIZE[1] - height))
            colour = list(COLOURS.values())[number]
            ImageDraw.Draw(image).rectangle((x, y, x + width - 1, y + height - 1), colour)
            box = np.array([x + width / 2, y + height / 2, width, height]) / (SIZE * 2)
            rows.append(" ".join([str(number), *(f"{value:.6f}" for value in box)]))
        image.save(folder / f"{index:02}.png")
        (folder / f"{index:02}.txt").write_text("\n".join(rows))


def replace_in(file, old, new):
    text = Path(file).read_text()
    if text.count(old) != 1:
        sys.exit(f"{file} should have {old!r} once")
    Path(file).write_text(text.replace(old, new))


def train_and_register():
    """Do what a user does first: make a project, adapt it, run it, tag it and register it."""
    options = [f"--set={key}={value}" for key, value in SETTINGS.items()]
    run("yoloforge", "init", ".", "--data", "photos", *options)
    replace_in("params.yaml", "seed: 0\n", "# Agreed with the lab.\nseed: 7  # our lucky number\n")
    replace_in("dvc.yaml", "metrics:\n", f"{USERS_STAGE}metrics:\n")
    run("dvc", "repro")
    run("git", "add", "--all")
    run("git", "commit", "--message", "Train the first model")
    run("git", "tag", "v1")
    run("yoloforge", "register", "cells@production")


def released_boxes():
    """Return what the released `Detector` finds in a few images, with each model file."""
    from yoloforge import Detector

    photos = [f"photos/{index:02}.png" for index in range(3)]
    boxes = {}
    for model in ("build/export/model.onnx", "build/export/model.safetensors"):
        detector = Detector.load(model)
        boxes[model] = {photo: detector(photo).as_json() for photo in photos}
        if not all(boxes[model].values()):
            sys.exit(f"{model} finds nothing in an image; train for longer")
    return boxes


def tag_in_the_viewer(project):
    """Tag and edit training images, pull, and tag one more. Return which image had what."""
    from yoloforge.reporting.database import fiftyone_database

    from yoloforge.project import Project

    with fiftyone_database(Project().viewer_database):
        from yoloforge.reporting.viewer.dataset import up_to_date

        dataset = up_to_date(Project())
        dropped, reduced, moved, blurry, unpulled = dataset.match({"split": "train"})[:5]
        dropped.tags = ["drop"]
        reduced.labels.detections[0].tags = ["drop"]
        moved.labels.detections[0].bounding_box = [0.125, 0.25, 0.25, 0.5]
        blurry.tags = ["blurry"]
        blurry.labels.detections[0].tags = ["ask the lab"]
        for sample in (dropped, reduced, moved, blurry):
            sample.save()
        run("yoloforge", "pull")
        unpulled.tags = ["drop"]
        unpulled.save()
        archive.dump_viewer(project, os.environ["FIFTYONE_DATABASE_URI"])
        return {
            "image_dropped": dropped.file,
            "label_dropped": reduced.file,
            "label_moved": moved.file,
            "own_tags": blurry.file,
            "not_pulled": unpulled.file,
        }


def files_to_keep(project):
    names = {path: path.relative_to(project).as_posix() for path in project.rglob("*")}
    return [
        path
        for path, name in names.items()
        if path.is_file()
        and (name in KEPT or not any(fnmatch(name, pattern) for pattern in LEFT_OUT))
    ]


if __name__ == "__main__":
    main()
