"""The project's one FiftyOne dataset, which every `view` brings up to date."""

import secrets
from collections import defaultdict
from typing import Any

import fiftyone as fo

from yoloforge import console
from yoloforge.data.fixes import Fix
from yoloforge.data.records import SPLITS
from yoloforge.data.store import Split
from yoloforge.files import digest, file_digest, read_json, write_bytes
from yoloforge.project import Project
from yoloforge.reporting.viewer import layout
from yoloforge.reporting.viewer.decisions import DROP, boxes_in, decisions, tags_of
from yoloforge.reporting.viewer.samples import State, refresh
from yoloforge.reporting.viewer.unpacking import picture_path, unpack

FORMAT = 1


def stored(project: Project) -> fo.Dataset | None:
    fo.config.show_progress_bars = False
    name = _name(project)
    if not fo.dataset_exists(name):
        return None
    layout.keep_tile_tags(dataset := fo.load_dataset(name, reload=True))
    return dataset


def _name(project: Project) -> str:
    """It moves with the project, and differs from that of any other in a shared database."""
    if not (file := project.viewer_database / "name").exists():
        write_bytes(file, f"{project.home.name[:40]} {secrets.token_hex(3)}".encode())
    return file.read_text("utf-8")


def up_to_date(project: Project) -> fo.Dataset:
    splits = [Split(project.dataset, name) for name in SPLITS]
    files = [file_digest(path) for path in (project.audit, project.errors) if path.exists()]
    key = digest(str(project.home), files, [split.digest for split in splits])
    if (dataset := stored(project)) is None:
        dataset = layout.new_dataset(_name(project))
    unpack(splits, project.cache)
    if dataset.info.get("key") != key:
        _refresh(dataset, project, splits)
        pending = (
            {fix.line() for fix in all_decisions(dataset)} if dataset.info.get("pulled") else set()
        )
        pulled = [line for line in dataset.info.get("pulled", []) if line in pending]
        layout.arrange(dataset, list({name: None for split in splits for name in split.class_ids}))
        dataset.info |= {"yoloforge_format": FORMAT, "key": key, "pulled": pulled}
        dataset.save()
    return dataset


def all_decisions(dataset: fo.Dataset) -> list[Fix]:
    samples = console.track(dataset.exclude_fields("detections"), "Reading decisions", len(dataset))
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
        refresh(sample, State(split.labels[index], judged.get(file), suspects[file]))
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
        elif _has_users_work(sample):
            sample["split"] = sample["leak"] = None
            refresh(sample, State([], None, []))
        else:
            gone.append(sample.id)
    dataset.delete_samples(gone)

    new = [place for own in places.values() for place in own.values()]
    samples = (
        describe(layout.new_sample(split.images[index]), split, index) for split, index in new
    )
    dataset.add_samples(console.track(samples, "Adding images", len(new)))


def _has_users_work(sample: fo.Sample) -> bool:
    """Other than the tag that dropped it."""
    boxes = (box for field in layout.BOX_FIELDS for box in boxes_in(sample, field))
    is_edited = DROP not in tags_of(sample) and bool(decisions(sample))
    return (
        is_edited
        or bool(tags_of(sample) - {DROP})
        or any(box.tags for box in boxes)
        or (sample.split is None)
    )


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
