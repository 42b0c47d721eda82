"""Small builders that the tests share."""

import json
import os
import re
import subprocess
from contextlib import chdir, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from commands import ENVIRONMENT
from PIL import Image, ImageDraw
from torch import nn
from typer.testing import CliRunner

from yoloforge.cli.main import app
from yoloforge.config.catalogue import ASSIGNERS_OF, PUBLISHED, rescaled
from yoloforge.config.schema import ArchConfig, DataParams, TrainParams
from yoloforge.data.audit import auditor as auditing
from yoloforge.data.shard_writer import write_dataset
from yoloforge.data.shards import Split
from yoloforge.errors import YoloforgeError
from yoloforge.models.heads import Implicit
from yoloforge.models.network import Network
from yoloforge.models.spec import ModelSpec
from yoloforge.structures.targets import Targets
from yoloforge.training.job import Job
from yoloforge.utils import console
from yoloforge.utils.gpus import find_gpus

REPOSITORY = Path(__file__).parents[1]
CPU = torch.device("cpu")
COLOURS = {"red": (230, 30, 30), "green": (30, 230, 30)}


def require(thing, what):
    """Skip where something from outside is missing, but fail in CI, which must have it."""
    if not thing:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}")
    return thing


def shared(path):
    found = REPOSITORY.parent / "shared" / path
    require(found.exists(), f"../shared/{path}")
    return found


def run(*command, cwd=None, ok=True, env=None):
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=ENVIRONMENT | (env or {}),
        capture_output=True,
        text=True,
    )
    assert (done.returncode == 0) == ok, done.stdout + done.stderr
    return done


def yoloforge(*arguments, cwd=".", ok=True):
    """Run a command in this process, which saves the seconds that PyTorch takes to load."""
    with chdir(cwd):
        done = CliRunner().invoke(app, list(map(str, arguments)))
    if not (done.exception is None or isinstance(done.exception, YoloforgeError | SystemExit)):
        raise done.exception
    stderr = done.stderr + str(done.exception or "")
    assert (done.exit_code == 0) == ok, done.stdout + stderr
    return SimpleNamespace(stdout=done.stdout, stderr=stderr)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text if isinstance(text, str) else json.dumps(text))
    return path


def picture(path, size=(64, 48), boxes=(), seed=None, **options):
    """A dark image, unlike any other, with each (colour, box) filled in."""
    rng = np.random.default_rng(list(path.name.encode()) if seed is None else seed)
    image = Image.fromarray(rng.integers(0, 30, (size[1], size[0], 3), np.uint8))
    for name, (x1, y1, x2, y2) in boxes:
        ImageDraw.Draw(image).rectangle((x1, y1, x2 - 1, y2 - 1), COLOURS.get(name, "white"))
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def easy_boxes(rng, size):
    """A red and a green box, one in each half of the image."""
    boxes = []
    for half, name in enumerate(rng.permutation(list(COLOURS)).tolist()):
        width = rng.integers(size[0] // 4, size[0] // 2 - 2)
        height = rng.integers(16, size[1] - 8)
        x = half * size[0] // 2 + rng.integers(1, size[0] // 2 - width)
        y = rng.integers(0, size[1] - height)
        boxes.append((name, tuple(map(int, (x, y, x + width, y + height)))))
    return boxes


def yolo_rows(boxes, size, names):
    return "".join(
        f"{names.index(name)} {(x1 + x2) / 2 / size[0]:.8f} {(y1 + y2) / 2 / size[1]:.8f} "
        f"{(x2 - x1) / size[0]:.8f} {(y2 - y1) / size[1]:.8f}\n"
        for name, (x1, y1, x2, y2) in boxes
    )


def easy_dataset(folder, counts, names=tuple(COLOURS)):
    """A YOLO dataset of coloured boxes, in images of several proportions."""
    write(folder / "classes.txt", "\n".join(names))
    for number, (split, count) in enumerate(counts.items()):
        for index in range(count):
            size = [(64, 64), (96, 64), (64, 80)][index % 3]
            boxes = easy_boxes(np.random.default_rng([number, index]), size)
            picture(folder / "images" / split / f"{split}{index}.png", size, boxes)
            rows = yolo_rows(boxes, size, list(COLOURS))
            write(folder / "labels" / split / f"{split}{index}.txt", rows)
    return folder


def coco_document(images, annotations, categories):
    """Build COCO from (id, file, size), (image id, category id, xywh, crowd) and {id: name}."""
    return {
        "images": [{"id": i, "file_name": f, "width": w, "height": h} for i, f, (w, h) in images],
        "annotations": [
            {"id": n, "image_id": i, "category_id": c, "bbox": list(box), "iscrowd": crowd}
            for n, (i, c, box, crowd) in enumerate(annotations)
        ],
        "categories": [{"id": i, "name": name} for i, name in categories.items()],
    }


def audit(source, images=None, format=None, cache=None, fixes=(), **settings):
    images = images and str(images)
    data = DataParams(source=str(source), images=images, format=format, **settings)
    return auditing.audit(data, cache, fixes)


def ingest(source, folder):
    write_dataset(audit(source), folder)
    return folder


def small_spec(classes=2, name="yolov7-tiny", resolution=64, **changes):
    """Return a small model's spec, whose anchors suit boxes that fill much of the input."""
    family = PUBLISHED[name]
    stretch = 4 if family.resolution == 640 else 1
    design = ArchConfig(name=name, width=0.125, resolution=resolution)
    spec = ModelSpec.of(
        replace(design, anchor_free=changes.get("anchor_free", False)),
        classes=tuple(f"class {k}" for k in range(classes)),
        anchors=rescaled(family.anchors, family.resolution, stretch * resolution),
    )
    return replace(spec, **changes)


HEADS = {
    "yolov7": {},
    "yolov2": {"name": "yolov2"},
    "yolox": {"name": "yolox-nano"},
    "anchor-free": {"anchor_free": True},
}
PAIRINGS = [(head, assigner) for head, names in ASSIGNERS_OF.items() for assigner in names]


def pad(boxes, classes, ignored=None):
    """Per-image lists -> targets, with spare room that holds junk."""
    room = max(map(len, boxes)) + 2
    junk = [[3.0, 5, 40, 30], [0.0, 0, 0, 0]] * room
    return Targets(
        boxes=torch.tensor([[*b, *junk][:room] for b in boxes]),
        classes=torch.tensor([[*c, *[0] * (room - len(c))] for c in classes]),
        valid=torch.tensor([[i < len(b) for i in range(room)] for b in boxes]),
        ignored=torch.zeros(len(boxes), 1, 4) if ignored is None else torch.tensor(ignored),
    )


def random_targets(seed, size, batch=3, count=9, classes=3):
    """Boxes from 2 px to nearly the image, some of them padding, and two exactly alike."""
    torch.manual_seed(seed)
    size = torch.tensor(size)
    extent = (
        2 * (0.45 * size) ** torch.rand(batch, count, 1) * (1 + torch.rand(batch, count, 2)) / 2
    )
    corner = torch.rand(batch, count, 2) * (size - extent)
    boxes = torch.cat([corner, corner + extent], -1)
    labels = torch.randint(classes, (batch, count))
    boxes[:, 1], labels[:, 1] = boxes[:, 0], labels[:, 0]
    return Targets(boxes, labels, torch.rand(batch, count) < 0.85, torch.zeros(batch, 1, 4))


def terms_of(loss, logits, targets, warming_up=0.0):
    return loss(logits, targets, loss.assign(logits, targets), torch.tensor(warming_up))


def make_job(dataset, cache, seed=0, spec=None, **params):
    spec = replace(spec or small_spec(aux=True), classes=tuple(Split(dataset, "train").class_ids))
    return Job(
        dataset=dataset, cache=cache, spec=spec, params=TrainParams(**params), seed=seed, code=""
    )


def stopped_at(step, job):
    """Work for a worker: training that saves after this step, and goes no further."""

    def work(device):
        from unittest import mock

        from yoloforge.training import loop
        from yoloforge.training.checkpoint import CheckpointStore

        def put(checkpoint_store, checkpoint):
            if checkpoint.steps == step:
                save(checkpoint_store, checkpoint)

        def sides(sampler, index):
            if index == step:
                raise InterruptedError
            return side(sampler, index)

        save = CheckpointStore.put
        side = type(job.sampler).side
        with (
            mock.patch.object(CheckpointStore, "put", put),
            mock.patch.object(type(job.sampler), "side", sides),
            mock.patch.object(loop, "_SAVING_SHARE", 1e9),
            suppress(InterruptedError),
        ):
            yield from loop.train(replace(job, checkpoint_seconds=0), device)

    return work


@torch.no_grad()
def used_network(spec):
    """Return a network as if trained, since fresh statistics would hide mistakes in fusing."""
    torch.manual_seed(0)
    network = Network(spec)
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.weight.uniform_(1.0, 2.0)
            module.running_var.uniform_(0.5, 1.0)
            module.bias.normal_(0, 0.2)
            module.running_mean.normal_(0, 0.2)
        elif isinstance(module, Implicit):
            module.shift.normal_(0, 0.5)
            module.scale.uniform_(0.5, 1.5)
    return network.eval()


def blotches(size, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (12, 12, 3), np.uint8)
    return Image.fromarray(coarse).resize(size)


def export_to(folder, network, opset=18, nms=False):
    from yoloforge.export.exporter import (
        ExportFiles,  # which takes seconds to load
        export,
    )
    from yoloforge.export.onnx_file import graph_of

    images = list(map(blotches, [(1280, 720), (333, 500), (17, 900)]))
    files = ExportFiles(
        *(folder / f"model.{kind}" for kind in ("safetensors", "onnx", "dynamic.onnx"))
    )
    export(network, graph_of(network.fused(), opset), images, files, nms=nms)
    return folder


@contextmanager
def unusable_gpu():
    """PyTorch counts a GPU and calls it available, but no kernel runs, as with an old card."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "99")
        patch.setattr(torch.cuda, "device_count", lambda: 1)
        patch.setattr(torch.cuda, "is_available", lambda: True)
        find_gpus.cache_clear()
        console.warn_once.cache_clear()
        yield
    find_gpus.cache_clear()


def rewrite_keeping_size_and_mtime(path, content):
    """Rewrite a file as `unzip -o` does, with an archive of fixed timestamps."""
    before = path.stat()
    assert len(content) == before.st_size and content != path.read_bytes()
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def manual_block(page, words):
    """Return the first block of code on that page that holds these words."""
    blocks = re.findall(r"(?ms)^```\w+\n(.*?)^```", (REPOSITORY / page).read_text())
    return next(block for block in blocks if words in block)


def repro(project, *arguments, prefix=()):
    """Run `dvc repro`, and return the stages that ran, other than the fingerprint."""
    output = run(*prefix, "dvc", "repro", *arguments, cwd=project).stdout
    return set(re.findall(r"Running stage '(\w+)'", output)) - {"fingerprint"}


def stale(project):
    """Return the stages whose own dependencies have changed."""
    return set(json.loads(run("dvc", "status", "--json", cwd=project).stdout)) - {"fingerprint"}


def load(path):
    return json.loads(path.read_text())


def runs_of(project):
    from mlflow import MlflowClient  # which takes seconds to load

    client = MlflowClient(f"sqlite:///{project}/mlflow.db")
    return client, client.search_runs([e.experiment_id for e in client.search_experiments()])
