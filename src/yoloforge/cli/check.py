"""`check`."""

from pathlib import Path

from yoloforge import console
from yoloforge.config import FormatName, Params
from yoloforge.data.audit import audit
from yoloforge.data.records import SPLITS
from yoloforge.data.writing import coco_labels
from yoloforge.errors import YoloforgeError
from yoloforge.files import write_json
from yoloforge.params import assign, parse_assignments, parse_params
from yoloforge.stages.ingest import show

_SETTINGS = ("data.format", "data.classes", "data.group", "model.resolution")


def check(params: Params, coco: Path | None, as_json: bool) -> None:
    path = Path(params.data.source)
    outputs = {split: coco / f"{split}.json" for split in SPLITS} if coco else {}
    for output in outputs.values():
        if output.resolve().is_relative_to(path.resolve()):
            raise YoloforgeError(f"--coco {coco} would write into the dataset; use another folder")
        if output.exists() and b'"yoloforge_format"' not in output.read_bytes():
            raise YoloforgeError(f"--coco {coco} would overwrite {output}; use another folder")
    result = audit(params.data).at(params.model.resolution)
    for split, output in outputs.items():
        write_json(output, coco_labels(result, split), indent=None)
    if as_json:
        console.emit_json(result.summary())
        return
    show(result)
    if result.findings:
        console.say("Add --json for every finding.")
    if coco:
        console.say(f"Wrote the mended labels to {coco}.")
    console.say("The dataset is fit to train on. Next: yoloforge init DIR --data ...")


def dataset_params(
    path: Path, images: Path | None, format_name: FormatName | None, assignments: list[str]
) -> Params:
    settings = parse_assignments(assignments)
    if strays := [key for key in settings if not key.startswith(_SETTINGS)]:
        raise YoloforgeError(f"--set {strays[0]}: this command takes only {', '.join(_SETTINGS)}")
    document = {
        "data": {"source": str(path), "images": images and str(images), "format": format_name}
    }
    assign(document, settings)
    return parse_params(document, "--set")
