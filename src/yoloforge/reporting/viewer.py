"""The verdicts as a FiftyOne dataset. Import this only once its database is up."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import fiftyone as fo

from yoloforge import console
from yoloforge.data.store import Split
from yoloforge.evaluation.verdicts import JudgedBox, JudgedImage
from yoloforge.files import digest, file_digest, read_json, replacing
from yoloforge.project import Project

WORST_VIEW = "Worst images"

_VERDICT_COLOURS = {
    "hit": "#2fd27f",
    "miss": "#ffc21a",
    "false alarm": "#ff5470",
    "ignored": "#aab3bd",
}


def load_dataset(project: Project) -> fo.Dataset:
    """Each result gets a dataset of its own, so a new run leaves the user's tags on the old one."""
    fo.config.show_progress_bars = False
    errors = read_json(project.errors)
    splits = {name: Split(project.dataset, name) for name in errors["splits"]}
    key = digest(
        str(project.home), file_digest(project.errors), [s.digest for s in splits.values()]
    )
    name = f"{project.home.name[:40]} {key[:8]}"
    judged = [(splits[s], image) for s in splits for image in errors["splits"][s]["images"]]
    files = [  # made anew if the cache was deleted
        _picture_file(split, image["index"], project.cache)
        for split, image in console.track(judged, "Unpacking images", len(judged))
    ]
    if fo.dataset_exists(name):
        return fo.load_dataset(name)

    dataset = fo.Dataset()  # temporary until it is whole
    dataset.add_samples([_sample(*pair, file) for pair, file in zip(judged, files, strict=True)])
    dataset.add_dynamic_sample_fields()
    worst = dataset.sort_by("errors", reverse=True)
    dataset.save_view(WORST_VIEW, worst)
    for view, field, verdict in (
        ("Misses", "labels", "miss"),
        ("False alarms", "detections", "false alarm"),
    ):
        dataset.save_view(view, worst.filter_labels(field, fo.ViewField("verdict") == verdict))
    colours = [{"value": value, "color": colour} for value, colour in _VERDICT_COLOURS.items()]
    dataset.app_config.color_scheme = fo.ColorScheme(
        color_by="value",
        fields=[
            {"path": field, "colorByAttribute": "verdict", "valueColors": colours}
            for field in ("labels", "detections")
        ],
    )
    dataset.save()
    dataset.name, dataset.persistent = name, True
    return dataset


@contextmanager
def app(dataset: fo.Dataset, port: int) -> Iterator[None]:
    """Serves the app, on the worst images. `remote` only stops FiftyOne from opening a browser."""
    logging.getLogger("fiftyone").setLevel(logging.ERROR)
    # In a container FiftyOne ignores its own setting, and listens everywhere unless told here.
    address = fo.config.default_app_address
    fo.launch_app(dataset.load_saved_view(WORST_VIEW), port=port, address=address, remote=True)
    try:
        yield
    finally:
        fo.close_app()


def _picture_file(split: Split, index: int, cache: Path) -> Path:
    """The image upright and in RGB, so that every browser shows what the model saw."""
    path = cache / "pictures" / f"{split.images[index]['sha256'][:32]}.jpg"
    if not path.exists():
        with replacing(path) as draft:
            split.image(index).save(draft, quality=95)
    return path


def _sample(split: Split, image: JudgedImage, picture: Path) -> fo.Sample:
    width, height = split.size(image["index"])

    def detection(judged: JudgedBox) -> fo.Detection:
        x1, y1, x2, y2 = judged["box"]
        return fo.Detection(
            label=judged["label"],
            bounding_box=[x1 / width, y1 / height, (x2 - x1) / width, (y2 - y1) / height],
            confidence=judged.get("score"),
            verdict=judged["verdict"],
        )

    return fo.Sample(
        filepath=str(picture),
        tags=[split.name],
        metadata=fo.ImageMetadata(width=width, height=height),
        file=image["file"],
        labels=fo.Detections(detections=list(map(detection, image["labels"]))),
        detections=fo.Detections(detections=list(map(detection, image["detections"]))),
        errors=image["misses"] + image["false_alarms"],
        hits=image["hits"],
        misses=image["misses"],
        false_alarms=image["false_alarms"],
    )
