"""The project's one FiftyOne dataset, which every `view` brings up to date."""

import secrets
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import fiftyone as fo
from fiftyone.core.utils import SetAttributes
from filelock import FileLock

from yoloforge.data.fixes import HASH_DIGITS, Fix, read_fixes
from yoloforge.data.records import SPLITS
from yoloforge.data.shards import Split
from yoloforge.evaluation.errors_document import JudgedImage, Suspect, read_errors
from yoloforge.integrations.fiftyone import layout
from yoloforge.integrations.fiftyone.decisions import DROP, boxes_in, decisions, label_at
from yoloforge.integrations.fiftyone.samples import ImageState, refresh
from yoloforge.integrations.fiftyone.unpacking import picture_path, unpack
from yoloforge.project.paths import Project
from yoloforge.utils import console
from yoloforge.utils.files import digest, file_digest, read_json, write_bytes

FORMAT = 1


@contextmanager
def opened(project: Project) -> Iterator[fo.Dataset]:
    """Yield the project's dataset, under a lock, since `pull` can run while `view` does."""
    with (
        FileLock(project.viewer_database / "dataset.lock"),
        SetAttributes(fo.config, show_progress_bars=False),
    ):
        name = _name(project)
        if fo.dataset_exists(name):
            dataset = fo.load_dataset(name, reload=True)
            layout.keep_tile_tags(dataset)
        else:
            dataset = layout.new_dataset(name)
        yield dataset


def remember(dataset: fo.Dataset, **facts: object) -> None:
    """Store facts in the dataset's `info`."""
    dataset.info = dataset.info | facts  # FiftyOne may not notice a change in place.
    dataset.save()


def _name(project: Project) -> str:
    """Return the dataset's name, which moves with the project and is unique in any database."""
    file = project.viewer_database / "name"
    if not file.exists():
        write_bytes(file, f"{project.home.name[:40]} {secrets.token_hex(3)}".encode())
    return file.read_text("utf-8")


def up_to_date(project: Project) -> fo.Dataset:
    """Return the dataset, refreshed if the labels, the audit or errors.json have changed."""
    splits = [Split(project.dataset, name) for name in SPLITS]
    files = [file_digest(path) for path in (project.audit, project.errors) if path.exists()]
    key = digest(str(project.home), files, [split.digest for split in splits])
    unpack(splits, project.cache)
    with opened(project) as dataset:
        if dataset.info.get("key") != key:
            _refresh(dataset, project, splits)
            pulled = dataset.info.get("pulled", [])
            if pulled:  # A fix that is applied is forgotten here, so no pull can take it back.
                pulled = sorted({fix.line() for fix in all_decisions(dataset)}.intersection(pulled))
            classes = dict.fromkeys(name for split in splits for name in split.class_ids)
            layout.arrange(dataset, list(classes))
            remember(dataset, yoloforge_format=FORMAT, key=key, pulled=pulled)
    return dataset


def all_decisions(dataset: fo.Dataset) -> list[Fix]:
    """Return the user's decisions on every image that is in a split, as fixes."""
    shown = dataset.exists("split").exclude_fields("detections")
    samples = console.track(shown, "Reading decisions", len(shown))
    return [fix for sample in samples for fix in decisions(sample)]


def _refresh(dataset: fo.Dataset, project: Project, splits: list[Split]) -> None:
    """Update, remove and add samples to match the splits, and keep the user's work."""
    judged, suspects = _last_results(project, splits)
    findings = defaultdict(list)
    leaks: dict[str, str] = {}
    for finding in read_json(project.audit)["findings"]:
        for file in filter(None, (finding["file"], finding.get("other"))):
            findings[file].append(finding)
            if finding["kind"] in ("leak", "leaked_copy"):
                # Both images get the same value, so they sort side by side.
                leaks.setdefault(file, finding["other"])
    fixes = defaultdict(list)
    for fix in read_fixes(project.fixes):
        fixes[fix.sha256 or fix.image].append(fix)

    def describe(sample: fo.Sample, split: Split, index: int) -> fo.Sample:
        entry = split.images[index]
        sample.filepath = str(picture_path(entry, project.cache))
        file = entry["file_name"]
        sample["file"] = file
        sample["split"] = split.name
        sample["findings"] = sorted({finding["kind"] for finding in findings[file]})
        sample["leak"] = leaks.get(file)
        sample["audit"] = "\n".join(f"{f['file']}: {f['message']}" for f in findings[file]) or None
        image_fixes = fixes[entry["sha256"][:HASH_DIGITS]] + fixes[file]
        state = ImageState(
            split.labels[index], judged.get(file), suspects.get(file, ()), image_fixes
        )
        refresh(sample, state)
        return sample

    # The split and the position of each image that has no sample yet, by hash and then by file.
    unclaimed: dict[str, dict[str, tuple[Split, int]]] = defaultdict(dict)
    for split in splits:
        for index, entry in enumerate(split.images):
            unclaimed[entry["sha256"]][entry["file_name"]] = split, index
    stored_names = set(dataset.values("file"))
    gone = []
    stored = dataset.iter_samples(autosave=True)
    for sample in console.track(stored, "Updating images", len(dataset)):
        identical = unclaimed[sample.sha256]
        renamed = [file for file in identical if file not in stored_names]
        if sample.file in identical or renamed:
            file = sample.file if sample.file in identical else renamed[0]
            describe(sample, *identical.pop(file))
            continue
        if any(finding["kind"] == "dropped_image" for finding in findings[sample.file]):
            sample.tags = [tag for tag in sample.tags if tag.strip().lower() != DROP]
        if _has_users_work(sample):
            sample["split"] = sample["leak"] = None
            refresh(sample, ImageState(list(map(label_at, sample.ingested))))
        else:
            gone.append(sample.id)
    dataset.delete_samples(gone)
    if count := len(dataset.exists("split", False)):
        console.warn(
            f"{count:,} images with your tags or edits are no longer in the dataset; "
            "they stay in the viewer, with no split"
        )

    new = [image for identical in unclaimed.values() for image in identical.values()]
    samples = (
        describe(layout.new_sample(split.images[index]), split, index) for split, index in new
    )
    dataset.add_samples(console.track(samples, "Adding images", len(new)))


def _has_users_work(sample: fo.Sample) -> bool:
    boxes = (box for field in layout.BOX_FIELDS for box in boxes_in(sample, field))
    return bool(sample.tags or any(box.tags for box in boxes) or decisions(sample))


def _last_results(
    project: Project, splits: list[Split]
) -> tuple[dict[str, JudgedImage], dict[str, list[Suspect]]]:
    """Return the last run's verdicts and suspects by file, in splits whose labels are unchanged."""
    if not project.errors.exists():
        return {}, {}
    errors = read_errors(project.errors)
    current = {split.name for split in splits if errors["labels"].get(split.name) == split.digest}
    if len(current) < len(splits):
        console.warn("labels have changed since the last run; `dvc repro` brings its verdicts back")
    suspects = defaultdict(list)
    for suspect in errors["suspects"]:
        if suspect["split"] in current:
            suspects[suspect["file"]].append(suspect)
    judged = (split for name, split in errors["splits"].items() if name in current)
    return {image["file"]: image for split in judged for image in split["images"]}, suspects
