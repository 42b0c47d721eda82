"""The `summary` and `import` commands."""

import re
import shlex
from collections import Counter
from dataclasses import asdict, astuple, replace
from pathlib import Path
from typing import Any

from yoloforge.config.catalogue import PUBLISHED, ModelName
from yoloforge.config.cross_checks import size_faults
from yoloforge.config.loading import assign, check_params
from yoloforge.config.named_starts import NAMED_STARTS, with_credit
from yoloforge.data.source.files import as_text
from yoloforge.errors import ModelError, ParamsError, few
from yoloforge.models.convert.darknet import ASSUMPTION, read_cfg_anchors, takes_cfg_anchors
from yoloforge.models.convert.loading import read_weights
from yoloforge.models.cost import cost_by_part
from yoloforge.models.spec import ModelSpec
from yoloforge.models.weights import require_detector, save_network
from yoloforge.utils import console
from yoloforge.utils.files import atomic_write

_IMPORTED = re.compile(rb'"imported\\?": true')
"""The mark of an import in a spec, as either kind of model file holds it."""


def summarise(name: ModelName, classes: int, settings: dict[str, Any], as_json: bool) -> None:
    """Print the cost of each part of a published model, with these `model.*` settings."""
    published = PUBLISHED[name]
    document: dict[str, Any] = {
        "model": {"name": name, "resolution": published.resolution, "aux": published.aux}
    }
    for key in settings:
        if not key.startswith("model.") or key in ("model.name", "model.weights"):
            raise ParamsError(
                f"--set {key}: a summary takes a model's layers, as in model.width=0.5"
            )
    assign(document, settings)
    model = check_params(document, "--set").model
    costs = cost_by_part(ModelSpec.of(model, ("",) * classes, published.anchors))
    if as_json:
        console.emit_json(asdict(costs["total"]))
        return
    console.say(
        f"{model.name}: {model}, {classes} classes, aux heads {'on' if model.aux else 'off'}"
    )
    rows = [(part, *astuple(cost)) for part, cost in costs.items()]
    console.table(["part", "parameters", "once exported", "GFLOPs"], rows)


def import_weights(
    source: Path, out: Path, resolution: int | None, names: Path | None, cfg: Path | None
) -> None:
    """Convert a weights file to a safetensors or ONNX model, without training."""
    if out.suffix.lower() not in (".safetensors", ".onnx"):
        raise ModelError(f"{out}: the model to write must end in .safetensors or .onnx")
    content = out.read_bytes() if out.exists() else b""
    if content and not _IMPORTED.search(content):
        raise ModelError(f"{out}: exists, and is no earlier import; choose another name")
    weights = read_weights(source)
    spec = replace(weights.spec, imported=True)
    if resolution is not None:
        if faults := size_faults("--resolution", spec, resolution):
            raise ParamsError(faults[0])
        spec = replace(spec, resolution=resolution)
    if names:
        spec = replace(spec, classes=_read_names(names, len(spec.classes)))
    if cfg:
        if not takes_cfg_anchors(spec):
            raise ParamsError(f"--cfg is for YOLOv2's anchors, and {source} holds {spec.name}")
        spec = replace(spec, anchors=read_cfg_anchors(cfg))

    network = require_detector(replace(weights, spec=spec), source)
    if out.suffix.lower() == ".onnx":
        # Importing the exporter takes seconds, which a safetensors file does not need.
        from yoloforge.export.onnx_file import graph_of, save_onnx

        fused = network.fused()
        with atomic_write(out) as draft:
            save_onnx(graph_of(fused), fused.spec, draft)
    else:
        save_network(network, out)

    console.say(f"{spec.name}: {spec.shape}. Classes ({len(spec.classes)}): {few(spec.classes)}")
    if str(source) in NAMED_STARTS:
        console.say(f"These are the weights of {with_credit(str(source))}.")
    if source.suffix.lower() == ".weights":
        assumed = [what for what, given in (("--names", names), ("--cfg", cfg)) if not given]
        if assumed:
            console.say(f"{ASSUMPTION} For your own, give {' and '.join(assumed)}.")
    console.say(f"Wrote {out}. Next: yoloforge predict {shlex.quote(str(out))} IMAGES --out DIR")


def _read_names(path: Path, count: int) -> tuple[str, ...]:
    """Read a Darknet .names file, which must have `count` distinct names."""
    names = tuple(filter(None, map(str.strip, as_text(path.read_bytes(), path).splitlines())))
    if len(names) != count:
        raise ModelError(
            f"{path}: has {len(names)} names, one to a line, but the model has {count}"
        )
    if repeated := [name for name, times in Counter(names).items() if times > 1]:
        raise ModelError(f"{path}: names {few(repeated)} more than once; give each class its own")
    return names
