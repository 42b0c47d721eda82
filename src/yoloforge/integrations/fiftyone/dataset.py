"""The project's one FiftyOne dataset, which every `view` brings up to date."""

import secrets
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import fiftyone as fo
from filelock import FileLock

from yoloforge.data.fixes import HASH_DIGITS, Fix, read_fixes
from yoloforge.data.records import SPLITS
from yoloforge.data.shards import Split
from yoloforge.integrations.fiftyone import layout
from yoloforge.integrations.fiftyone.decisions import DROP, boxes_in, decisions, label_at
from yoloforge.integrations.fiftyone.samples import State, refresh
from yoloforge.integrations.fiftyone.unpacking import picture_path, unpack
from yoloforge.project.paths import Project
from yoloforge.utils import console
from yoloforge.utils.files import digest, file_digest, read_json, write_bytes

FORMAT = 1


@contextmanager
def opened(project: Project) -> Iterator[fo.Dataset]:
    """For one process at a time, since `pull` can run while `view` does."""
    fo.config.show_progress_bars = False
    with FileLock(project.viewer_database / "dataset.lock"):
        if fo.dataset_exists(name := _name(project)):
            layout.keep_tile_tags(dataset := fo.load_dataset(name, reload=True))
        else:
            dataset = layout.new_dataset(name)
        yield dataset


def remember(dataset: fo.Dataset, **facts: object) -> None:
    dataset.info = dataset.info | facts  # FiftyOne may not notice a change in place
    dataset.save()


def _name(project: Project) -> str:
    """It moves with the project, and differs from that of any other in a shared database."""
    if not (file := project.viewer_database / "name").exists():
        write_bytes(file, f"{project.home.name[:40]} {secrets.token_hex(3)}".encode())
    return file.read_text("utf-8")


def up_to_date(project: Project) -> fo.Dataset:
    splits = [Split(project.dataset, name) for name in SPLITS]
    files = [file_digest(path) for path in (project.audit, project.errors) if path.exists()]
    key = digest(str(project.home), files, [split.digest for split in splits])
    unpack(splits, project.cache)
    with opened(project) as dataset:
        if dataset.info.get("key") != key:
            _refresh(dataset, project, splits)
            if pulled := dataset.info.get("pulled", []):  # what is applied can't be taken back
                pulled = sorted({fix.line() for fix in all_decisions(dataset)}.intersection(pulled))
            layout.arrange(dataset, list({name: 0 for split in splits for name in split.class_ids}))
            remember(dataset, yoloforge_format=FORMAT, key=key, pulled=pulled)
    return dataset


def all_decisions(dataset: fo.Dataset) -> list[Fix]:
    shown = dataset.exists("split").exclude_fields("detections")
    samples = console.track(shown, "Reading decisions", len(shown))
    return [fix for sample in samples for fix in decisions(sample)]


def _refresh(dataset: fo.Dataset, project: Project, splits: list[Split]) -> None:
    judged, suspects = _last_results(project, splits)
    findings = defaultdict(list)
    leaks: dict[str, str] = {}
    for finding in read_json(project.audit)["findings"]:
        for file in filter(None, (finding["file"], finding.get("other"))):
            findings[file].append(finding)
            if finding["kind"] in ("leak", "leaked_copy"):
                leaks.setdefault(file, finding["other"])  # which sorts a pair side by side
    fixes = defaultdict(list)
    for fix in read_fixes(project.fixes):
        fixes[fix.sha256 or fix.image].append(fix)

    def describe(sample: fo.Sample, split: Split, index: int) -> fo.Sample:
        entry = split.images[index]
        sample.filepath = str(picture_path(entry, project.cache))
        file = entry["file_name"]
        sample["file"], sample["split"] = file, split.name
        sample["findings"], sample["leak"] = (
            sorted({f["kind"] for f in findings[file]}),
            leaks.get(file),
        )
        sample["audit"] = "\n".join(f"{f['file']}: {f['message']}" for f in findings[file]) or None
        own_fixes = fixes[entry["sha256"][:HASH_DIGITS]] + fixes[file]
        refresh(sample, State(split.labels[index], judged.get(file), suspects[file], own_fixes))
        return sample

    places: dict[str, dict[str, tuple[Split, int]]] = defaultdict(dict)
    for split in splits:
        for index, entry in enumerate(split.images):
            places[entry["sha256"]][entry["file_name"]] = split, index
    stored_names, gone = set(dataset.values("file")), []
    for sample in console.track(
        dataset.iter_samples(autosave=True), "Updating images", len(dataset)
    ):
        own = places[sample.sha256]
        renamed = [file for file in own if file not in stored_names]
        if place := own.pop(sample.file, None) or (renamed and own.pop(renamed[0])):
            describe(sample, *place)
            continue
        if any(finding["kind"] == "dropped_image" for finding in findings[sample.file]):
            sample.tags = [tag for tag in sample.tags if tag.strip().lower() != DROP]
        if _has_users_work(sample):
            sample["split"] = sample["leak"] = None
            refresh(sample, State(list(map(label_at, sample.ingested))))
        else:
            gone.append(sample.id)
    dataset.delete_samples(gone)
    if count := len(dataset.exists("split", False)):
        console.warn(
            f"{count:,} images with your tags or edits are no longer in the dataset; "
            "they stay in the viewer, with no split"
        )

    new = [place for own in places.values() for place in own.values()]
    samples = (
        describe(layout.new_sample(split.images[index]), split, index) for split, index in new
    )
    dataset.add_samples(console.track(samples, "Adding images", len(new)))


def _has_users_work(sample: fo.Sample) -> bool:
    boxes = (box for field in layout.BOX_FIELDS for box in boxes_in(sample, field))
    return bool(sample.tags or any(box.tags for box in boxes) or decisions(sample))


def _last_results(project: Project, splits: list[Split]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Verdicts and suspects by file, but for splits whose labels have changed since."""
    errors = read_json(project.errors) if project.errors.exists() else {}
    current = {s.name for s in splits if errors.get("labels", {}).get(s.name) == s.digest}
    if errors and len(current) < len(splits):
        console.warn("labels have changed since the last run; `dvc repro` brings its verdicts back")
    suspects = defaultdict(list)
    for suspect in errors.get("suspects", []):
        if suspect["split"] in current:
            suspects[suspect["file"]].append(suspect)
    judged = (errors["splits"][name] for name in current if name in errors["splits"])
    return {image["file"]: image for split in judged for image in split["images"]}, suspects
