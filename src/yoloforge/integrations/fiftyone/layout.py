"""The dataset's fields, saved views and colours, and the app that shows them."""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from typing import Any

import fiftyone as fo
from fiftyone import ViewField as F

from yoloforge.evaluation.error_causes import CAUSES
from yoloforge.evaluation.label_issues import KINDS

WORST_VIEW, SUSPECTS_VIEW = "Worst images", "Suspects"

_JUDGED = {"verdict": fo.StringField, "cause": fo.StringField, "iou": fo.FloatField}
BOX_FIELDS = {
    "labels": _JUDGED
    | {"suspect": fo.FloatField, "iscrowd": fo.BooleanField, "ingested": fo.StringField},
    "detections": _JUDGED,
    "suspects": dict.fromkeys(("kind", "proposed", "ingested"), fo.StringField),
    "earlier": {},
}
_SAMPLE_FIELDS = {
    **dict.fromkeys(("split", "file", "audit", "leak", "sha256"), fo.StringField),
    **dict.fromkeys(("errors", "hits", "misses", "false_alarms"), fo.IntField),
    "suspect": fo.FloatField,
}
_LIST_FIELDS = ("findings", "ingested")
_VERDICT_COLOURS = {
    "hit": "#2fd27f",
    "miss": "#ffc21a",
    "false alarm": "#ff5470",
    "ignored": "#aab3bd",
}


def new_dataset(name: str) -> fo.Dataset:
    """Create an empty dataset with the viewer's fields, saved views, colours and sidebar."""
    dataset = fo.Dataset()  # It stays temporary, with no name of ours, until it is complete.
    for field, attributes in BOX_FIELDS.items():
        dataset.add_sample_field(field, fo.EmbeddedDocumentField, embedded_doc_type=fo.Detections)
        for attribute, kind in attributes.items():
            dataset.add_sample_field(f"{field}.detections.{attribute}", kind)
    for field, kind in _SAMPLE_FIELDS.items():
        dataset.add_sample_field(field, kind)
    for field in _LIST_FIELDS:
        dataset.add_sample_field(field, fo.ListField, subfield=fo.StringField)
    for title, view in _views(dataset).items():
        dataset.save_view(title, view)

    verdicts = [{"value": value, "color": colour} for value, colour in _VERDICT_COLOURS.items()]
    doubts = [{"value": kind, "color": "#3dc7ff"} for kind in KINDS]
    dataset.app_config.color_scheme = fo.ColorScheme(
        color_by="value",
        fields=[
            {"path": "labels", "colorByAttribute": "verdict", "valueColors": verdicts},
            {"path": "detections", "colorByAttribute": "verdict", "valueColors": verdicts},
            {"path": "suspects", "colorByAttribute": "kind", "valueColors": doubts},
        ],
    )
    dataset.app_config.active_fields = fo.ActiveFields(paths=["labels", "detections", "suspects"])
    dataset.app_config.sidebar_groups = [
        fo.SidebarGroupDocument(
            name=group, paths=paths, expanded=group not in ("metadata", "other")
        )
        for group, paths in {
            "tags": ["tags", "_label_tags"],
            "boxes": list(BOX_FIELDS),
            "image": ["split", "file", "errors", "hits", "misses", "false_alarms", "suspect"],
            "audit": ["findings", "audit", "leak"],
            "metadata": [f"metadata.{name}" for name in fo.ImageMetadata().field_names],
            "other": ["filepath", "sha256", "ingested", "id", "created_at", "last_modified_at"],
        }.items()
    ]
    dataset.save()
    dataset.name = name
    dataset.persistent = True
    return dataset


def new_sample(entry: Mapping[str, Any]) -> fo.Sample:
    """Return an empty sample for an image's COCO entry."""
    metadata = fo.ImageMetadata(width=entry["width"], height=entry["height"])
    empty = dict.fromkeys([*BOX_FIELDS, *_LIST_FIELDS])
    return fo.Sample("unset.jpg", metadata=metadata, sha256=entry["sha256"], **empty)


def _views(dataset: fo.Dataset) -> dict[str, fo.DatasetView]:
    """Return the saved views by title, each worst first. Among the worst images, val's lead."""
    views = {WORST_VIEW: dataset.exists("split").sort_by([("split", -1), ("errors", -1)])}
    for cause in CAUSES:
        field = "labels" if cause == "missed" else "detections"
        view = dataset.filter_labels(field, F("cause") == cause)
        views[f"Cause: {cause}"] = view.sort_by(F(f"{field}.detections").length(), reverse=True)
    return views | {
        "Images with suspects": dataset.exists("suspect").sort_by("suspect", reverse=True),
        "Audit findings": dataset.exists("audit").sort_by(F("findings").length(), reverse=True),
        "Leaks": dataset.exists("leak").sort_by("leak"),
    }


def arrange(dataset: fo.Dataset, classes: list[str]) -> None:
    """Save the Suspects view anew, with a tile for each, and set the classes to annotate with."""
    if dataset.has_saved_view(SUSPECTS_VIEW):
        dataset.delete_saved_view(SUSPECTS_VIEW)
    tiles = dataset.to_patches("suspects", other_fields=["split", "file"])
    dataset.save_view(SUSPECTS_VIEW, tiles.sort_by("suspects.confidence", reverse=True))
    keep_tile_tags(dataset)
    schema = {"type": "detections", "component": "dropdown", "classes": classes, "attributes": []}
    dataset.update_label_schema("labels", schema)
    if "labels" not in dataset.active_label_schemas:
        dataset.activate_label_schemas("labels")


def keep_tile_tags(dataset: fo.Dataset) -> None:
    """Move tags from the tiles of the Suspects view to their boxes.

    The app tags a tile unless told to tag its label, and tiles are made anew at any time, each
    with the tags of its image.
    """
    if not dataset.has_saved_view(SUSPECTS_VIEW):
        return
    tiles = dataset.load_saved_view(SUSPECTS_VIEW)
    for tag in tiles.distinct("tags"):
        ids, image_ids = tiles.match_tags(tag).values(["id", "sample_id"])
        images = set(dataset.match_tags(tag).values("id"))
        tagged = [tile for tile, image in zip(ids, image_ids, strict=True) if image not in images]
        tiles.select(tagged).tag_labels(tag, "suspects")
        tiles.select(ids).untag_samples(tag)


@contextmanager
def app(dataset: fo.Dataset, port: int) -> Iterator[None]:
    """Serve the app for a block, open on the worst images."""
    # In a container FiftyOne ignores its own setting, and listens everywhere unless told here.
    address = fo.config.default_app_address
    view = dataset.load_saved_view(WORST_VIEW) if dataset.has_saved_view(WORST_VIEW) else dataset
    # FiftyOne prints each wait for its server. `remote` only stops it from opening a browser.
    with redirect_stdout(io.StringIO()):
        fo.launch_app(view, port=port, address=address, remote=True)
    try:
        yield
    finally:
        fo.close_app()
