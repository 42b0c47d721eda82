"""Writes the declared stages into a dvc.yaml, around whatever its owner has added."""

from pathlib import Path
from typing import Any

from ruamel.yaml.comments import CommentedMap

from yoloforge.errors import YoloforgeError
from yoloforge.project.paths import ProjectPaths
from yoloforge.project.pipeline import Stage, stages_of
from yoloforge.utils.yaml_files import dump_yaml, read_editable_yaml, read_yaml

TEMPLATE_VERSION = 2
"""Raise it whenever dvc.yaml or pipeline/ changes. A project that names none has version 1."""

_VERSION_KEY = "yoloforge_template"
_RETIRED = ("build/train", "build/export", "build/folds", "reports/predictions", "reports/plots")
"""The entries of earlier versions that no stage has now."""
_PATHS = ProjectPaths(Path())


def template_version(file: Path) -> int:
    """Return the version that a dvc.yaml records, and refuse one that is too new."""
    try:
        meta = read_yaml(file)["stages"]["fingerprint"].get("meta") or {}
        version = int(meta.get(_VERSION_KEY, 1))
    except (FileNotFoundError, LookupError, TypeError, AttributeError, ValueError):
        raise YoloforgeError(
            f"{file}: is missing, or has no `fingerprint` stage of yoloforge's; restore it from git"
        ) from None
    if version > TEMPLATE_VERSION:
        raise YoloforgeError(f"{file}: is for a later release of yoloforge; upgrade yoloforge")
    return version


def refuse_stale(file: Path) -> None:
    """Raise if the project is an earlier release's, whose stages would miss or delete files."""
    if template_version(file) < TEMPLATE_VERSION:
        raise YoloforgeError(
            "an earlier release made this project; run `yoloforge upgrade` in it, which keeps "
            "your settings, fixes, tags and MLflow history"
        )


def with_declared_stages(file: Path) -> str:
    """Return the text of a dvc.yaml, with its comments and its owner's stages and entries kept."""
    document = read_editable_yaml(file)
    stages = document["stages"] = document["stages"] or CommentedMap()
    for name, stage in stages_of(_PATHS).items():
        if stages and name not in stages:
            stages.yaml_set_comment_before_after_key(name, before="\n")
        entry = stages.setdefault(name, CommentedMap())
        for key, declared in _entry(stage).items():
            if isinstance(declared, list):
                _merge(entry.setdefault(key, []), declared)
            elif isinstance(declared, dict):
                if key not in entry:
                    entry.insert(0, key, {})  # the last key holds the comment on the next stage
                entry[key].update(declared)
            else:
                entry.setdefault(key, declared)
    return dump_yaml(document)


def _entry(stage: Stage) -> dict[str, Any]:
    command = {"cmd": f"python {stage.script}"}
    outs = [_output(path, stage) for path in stage.outs]
    if stage.name == "fingerprint":
        meta = {_VERSION_KEY: TEMPLATE_VERSION}
        return {"meta": meta, **command, "always_changed": True, "outs": outs}
    deps = [stage.script, *map(_PATHS.relative, [_PATHS.fingerprint(stage.name), *stage.deps])]
    if stage.name == "ingest":
        deps.append("${data.source}")
    return {**command, "deps": deps, "params": list(stage.params), "outs": outs}


def _output(path: Path, stage: Stage) -> object:
    name = _PATHS.relative(path)
    if stage.persists:
        return {name: {"persist": True}}
    return {name: {"cache": False}} if path == _PATHS.metrics else name  # which git keeps


def _merge(entries: list[Any], declared: list[Any]) -> None:
    """Add the declared entries that are missing, in place of the retired ones."""
    present = set(map(_name_of, entries))
    missing = [entry for entry in declared if _name_of(entry) not in present]
    for index in reversed(range(len(entries))):
        if (name := _name_of(entries[index])) in _RETIRED:
            heirs = [entry for entry in missing if Path(_name_of(entry)).is_relative_to(name)]
            missing = [entry for entry in missing if entry not in heirs]
            _replace(entries, index, heirs)
    # The last entry holds the comment on whatever follows the list, so it stays last.
    end = max(0, len(entries) - 1)
    for entry in reversed(missing):
        entries.insert(end, entry)


def _replace(entries: list[Any], index: int, heirs: list[str]) -> None:
    """Put the files of a retired folder in its place, with its comments and options."""
    if not heirs:
        del entries[index]
        return
    retired = entries[index]
    options = None if isinstance(retired, str) else retired[_name_of(retired)]
    *others, last = heirs
    entries[index] = {last: options} if options else last
    for heir in reversed(others):
        entries.insert(index, {heir: dict(options)} if options else heir)


def _name_of(entry: Any) -> str:
    return entry if isinstance(entry, str) else next(iter(entry))
