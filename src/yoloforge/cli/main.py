"""The commands and their arguments. Each imports its work when it runs, so `--help` is quick."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from yoloforge import __version__
from yoloforge.config.catalogue import ModelName
from yoloforge.config.schema import FormatName
from yoloforge.errors import YoloforgeError
from yoloforge.utils import console
from yoloforge.utils.processes import run_program

app = typer.Typer(
    help=f"yoloforge {__version__}: from a folder of labelled images to a deployable detector.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")]
Images = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The images, if they are not with the labels.")
]
Format = Annotated[
    FormatName | None,
    typer.Option("--format", case_sensitive=False, help="Needed only where two formats disagree."),
]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="A setting of params.yaml. Values are YAML."),
]
Model = Annotated[
    str,
    typer.Argument(
        help="An .onnx or .safetensors file, a start such as yolox-nano, or models:/NAME@ALIAS."
    ),
]
Port = Annotated[int, typer.Option(min=1, max=65535, help="The port to serve on, on loopback.")]


@app.callback()
def _show_progress(context: typer.Context) -> None:
    context.with_resource(console.ProgressBar(f"yoloforge {context.invoked_subcommand}"))


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    data: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Your dataset. Without it, the demo.")
    ] = None,
    images: Images = None,
    format_name: Format = None,
    settings: SetOption = None,
    minutes: Annotated[
        float | None, typer.Option(metavar="M", help="Fit the model and its epochs to this time.")
    ] = None,
    paper: Annotated[
        bool, typer.Option("--paper", help="Train by the recipe of the model's paper.")
    ] = False,
) -> None:
    """Make a git and DVC project that is ready for `dvc repro`."""
    from yoloforge.cli import projects

    projects.init(folder, data, _given(settings, format_name, images), minutes, paper)


@app.command()
def upgrade() -> None:
    """Bring a project that an earlier release made up to date."""
    from yoloforge.cli import projects

    projects.upgrade()


@app.command()
def check(
    path: Annotated[Path, typer.Argument(help="The dataset's folder, zip archive or label file.")],
    images: Images = None,
    format_name: Format = None,
    settings: SetOption = None,
    coco: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write the labels to DIR/<split>.json.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Read and audit a dataset, as the pipeline would."""
    from yoloforge.cli import check

    check.check(path, _given(settings, format_name, images), coco, as_json)


@app.command()
def summary(
    name: ModelName,
    classes: Annotated[int, typer.Option(min=1, max=100_000, help="The number of classes.")],
    settings: SetOption = None,
    as_json: AsJson = False,
) -> None:
    """Show a model's layers, size and cost."""
    from yoloforge.cli import models

    models.summarise(name, classes, _given(settings), as_json)


@app.command("import")
def import_weights(
    weights: Annotated[
        Path,
        typer.Argument(
            help="A start's name, or a YOLOv7 .pt, YOLOX .onnx or YOLOv2 .weights file."
        ),
    ],
    out: Annotated[Path, typer.Argument(help="The .safetensors or .onnx file to write.")],
    resolution: Annotated[
        int | None, typer.Option(metavar="S", help="The input's side, if not the published one.")
    ] = None,
    names: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The classes' names, one to a line.")
    ] = None,
    cfg: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Darknet's .cfg file, for its anchors.")
    ] = None,
) -> None:
    """Convert YOLOv7, YOLOX or Darknet weights, for `predict`."""
    from yoloforge.cli import models

    models.import_weights(weights, out, resolution, names, cfg)


@app.command()
def adopt(
    trial: Annotated[int | None, typer.Argument(help="Its number. Without it, the winner.")] = None,
) -> None:
    """Write a trial of the search into params.yaml, and switch search off."""
    from yoloforge.cli import adopt

    adopt.adopt(trial)


@app.command()
def ablate(file: Annotated[Path, typer.Argument(help="YAML that names the variants.")]) -> None:
    """Compare variants of this project, over several seeds."""
    from yoloforge.cli import ablate

    ablate.ablate(file)


@app.command()
def score(labels: Path, detections: Path, as_json: AsJson = False) -> None:
    """Score any model's COCO results against COCO labels, and give its errors' causes."""
    from yoloforge.cli import score

    score.score_files(labels, detections, as_json)


@app.command()
def evaluate(
    model: Model,
    path: Annotated[Path, typer.Argument(help="The dataset's folder, zip archive or label file.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the report and its files.")] = Path(
        "evaluation"
    ),
    images: Images = None,
    format_name: Format = None,
    settings: SetOption = None,
    as_json: AsJson = False,
) -> None:
    """Score an exported model on another labelled dataset, with a report."""
    from yoloforge.cli import evaluate

    evaluate.evaluate(model, path, _given(settings, format_name, images), out, as_json)


@app.command()
def compare(
    first: Annotated[str, typer.Argument(help="A run's name, a project, or a COCO results file.")],
    second: Annotated[str, typer.Argument(help="Likewise. `.` is this project as it stands.")],
    labels: Annotated[
        Path | None, typer.Option(metavar="FILE", help="For results files, if not this project's.")
    ] = None,
    split: Annotated[Literal["val", "test"] | None, typer.Option(help="If not val.")] = None,
    as_json: AsJson = False,
) -> None:
    """Give the difference between two models, its interval, and the images that changed."""
    from yoloforge.cli import compare

    compare.compare(first, second, labels, split, as_json)


@app.command()
def predict(
    model: Model,
    sources: Annotated[list[Path], typer.Argument(help="Images, folders and videos.")],
    confidence: Annotated[
        float | None,
        typer.Option(min=0, max=1, help="The lowest score to keep, if not the model's own."),
    ] = None,
    resolution: Annotated[
        int | None, typer.Option(metavar="S", help="Another input side, for a .safetensors model.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write drawn copies and detections.json.")
    ] = None,
    labels: Annotated[
        Literal["coco", "yolo"] | None,
        typer.Option(case_sensitive=False, help="Make DIR a dataset that the model has labelled."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Detect objects with an exported model."""
    from yoloforge.api import load_detector
    from yoloforge.cli import predict

    predict.predict(load_detector(model, resolution), sources, confidence, out, labels, as_json)


@app.command()
def register(
    name: Annotated[str, typer.Argument(metavar="NAME[@ALIAS]", help="As in cells@production.")],
    int8: Annotated[bool, typer.Option("--int8", help="The INT8 export.")] = False,
) -> None:
    """Put this project's exported model in MLflow's registry."""
    from yoloforge.cli import register

    register.register(name, int8)


@app.command()
def view(port: Port = 5151) -> None:
    """Open this project's labels, errors and suspects in FiftyOne."""
    from yoloforge.cli import servers

    servers.view(port)


@app.command()
def pull() -> None:
    """Write what you tagged and edited in FiftyOne into fixes.yaml."""
    from yoloforge.cli import labels

    labels.pull()


@app.command("labels")
def export_labels(
    out: Annotated[Path, typer.Argument(metavar="DIR")],
    label_format: Annotated[
        Literal["coco", "yolo"], typer.Option("--format", case_sensitive=False)
    ] = "coco",
) -> None:
    """Export this project's images with their repaired and fixed labels."""
    from yoloforge.cli import labels

    labels.export_labels(out, label_format)


@app.command()
def runs(
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="The port on loopback, if not 5000.")
    ] = None,
) -> None:
    """Open this project's runs in MLflow."""
    from yoloforge.cli import servers

    servers.runs(port)


@app.command()
def node(
    join: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="The head. Without it, this is one.")
    ] = None,
    ip: Annotated[str | None, typer.Option(help="Its own, where it has several.")] = None,
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="For a head to listen on, if not 6379.")
    ] = None,
    cpus: Annotated[
        int | None, typer.Option(min=0, help="If not all. With 0 it takes no work.")
    ] = None,
) -> None:
    """Make this machine a node of a Ray cluster, until Ctrl-C."""
    if join and port:
        raise YoloforgeError("--port is the head's own; with --join, give it as HOST:PORT")
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"  # lets Ray listen beyond loopback
    from yoloforge.integrations.ray.node import run_node

    with console.NoProgress():
        run_node(join, ip, port or 6379, cpus)


def _given(
    settings: list[str] | None, format_name: FormatName | None = None, images: Path | None = None
) -> dict[str, Any]:
    """Return the settings of `--set`, with those that have options of their own."""
    from yoloforge.config.loading import parse_assignments

    given = parse_assignments(settings or [])
    for name, value in (("format", format_name), ("images", images)):
        if value and f"data.{name}" in given:
            raise YoloforgeError(f"--{name} and --set data.{name} are one setting; give one")
        if value:
            given[f"data.{name}"] = str(value)
    return given


def main() -> None:
    run_program(app)
