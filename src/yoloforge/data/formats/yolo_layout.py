"""A YOLO dataset's class names and splits: from a YAML file, Darknet's .data file, or lists."""

import re
from typing import Any, NamedTuple

from yoloforge.data.records import SPLITS, Dataset, class_name
from yoloforge.data.source.files import File, casefolded
from yoloforge.data.source.index import SourceIndex, stem_and_suffix, written_parts
from yoloforge.data.source.split_names import split_named
from yoloforge.errors import DatasetError
from yoloforge.utils.yaml_files import parse_yaml

_NAME_LIST = re.compile(r"_?(predefined_)?(classes|labels|names|class_names|label_list)")
_TITLE = re.compile(r"(?i)#.+|.+:|(class(es)?|labels?|categor(y|ies))[ _]?(names?|list)?|names?")
_NUMBERED = re.compile(r"(\d+)(?:\s*[:,;=]\s*|\s+)(.+)")


def is_name_list(file: File, source: SourceIndex) -> bool:
    """Return whether a file is a list of class names, such as classes.txt or obj.names."""
    is_text_list = file.suffix == ".txt" and bool(_NAME_LIST.fullmatch(file.stem))
    return (is_text_list and not source.has_image_for(file)) or file.suffix in (".names", ".labels")


class YoloConfig(NamedTuple):
    """A dataset's data.yaml or Darknet .data file, if it has one."""

    file: File | None
    values: dict[str, Any]
    """The file's values, by lower-case key."""


def read_config(source: SourceIndex) -> YoloConfig:
    configs = []
    for file in source.offered(".yaml", ".yml"):
        might_be = re.search(r"""\bnames["']?\s*:""", file.sniff())
        if might_be and isinstance(found := parse_yaml(file.text(), file), dict):
            values = {str(key).lower(): value for key, value in found.items()}
            if "names" in values:
                configs.append(YoloConfig(file, values))
    for file in [] if configs else source.offered(".data"):
        if lines := re.findall(r"(?m)^\s*(train|valid|test|classes)\s*=(.*)", file.sniff(4096)):
            configs.append(
                YoloConfig(file, {k.replace("classes", "nc"): v.strip(' \t"') for k, v in lines})
            )
    if any(config.values != configs[0].values for config in configs):
        choices = " and ".join(str(config.file) for config in configs)
        raise DatasetError(f"{choices} describe different datasets; give one as the source")
    return configs[0] if configs else YoloConfig(None, {})


def read_names(config: YoloConfig, source: SourceIndex, dataset: Dataset) -> dict[int, str]:
    """Return the name of each class number, and declare them as the dataset's classes."""
    file = config.file
    names = config.values.get("names")
    if not file or names is None:
        file, names = _name_list(source, dataset)
    by_key = dict(enumerate(names)) if isinstance(names, list) else names
    pairs = [(str(key), name) for key, name in by_key.items()] if isinstance(by_key, dict) else []
    if not pairs or not all(key.isdecimal() and _is_name(name) for key, name in pairs):
        raise DatasetError(f"{file}: must list the names of the classes, one for each number")
    by_id = {int(key): class_name(name) for key, name in pairs}
    dataset.class_file = file.name
    count = str(config.values.get("nc"))
    if count.isdecimal() and int(count) != len(by_id):
        cause = f"counts {count} classes, but {file.name} names {len(by_id)}; fix one of them"
        dataset.fault(config.file, cause)
    for other in _name_lists(source) if source.is_whole and file is config.file else []:
        if not set(enumerate(_lines(other))) <= set(by_id.items()):
            cause = f"names other classes than {file.name}; give the right file as the source"
            dataset.fault(other, cause)
    for number, name in by_id.items():
        if (first := dataset.classes.setdefault(name, number)) != number:
            message = f"classes {first} and {number} are both {name!r}; merged"
            dataset.note("similar_classes", file.name, message)
    return by_id


def _is_name(value: object) -> bool:
    return not isinstance(value, list | dict | None) and bool(str(value).strip())


def _name_lists(source: SourceIndex) -> list[File]:
    """Return the lists of class names, or only the source if it is one."""
    files = [file for file in source.files if is_name_list(file, source)]
    return [file for file in files if file.path == str(source.path)] or files


def _lines(file: File) -> tuple[str, ...]:
    lines = (line.strip().strip('",;') for line in file.text().splitlines())
    return tuple(class_name(line) for line in lines if line.strip())


def _name_list(source: SourceIndex, dataset: Dataset) -> tuple[File, list[str] | dict[str, str]]:
    """Return the dataset's one list of class names: its file, and the names in it."""
    lists = {_lines(file): file for file in _name_lists(source)}
    if len(lists) != 1:
        found = " and ".join(map(str, lists.values())) + " disagree" if lists else "found none"
        raise DatasetError(
            f"{source.path}: YOLO labels need one list of class names ({found}); "
            "add classes.txt with a name on each line, or data.yaml with `names`"
        )
    ((lines, file),) = lists.items()
    if len(lines) > 1 and _TITLE.fullmatch(lines[0]):
        if not re.search(r"[#: ]|s$", lines[0]):
            raise DatasetError(
                f"{file}: its first line, {lines[0]!r}, could be a title or class 0; "
                "remove it, or name the classes in data.yaml"
            )
        dataset.note("heading_row", file.name, f"line 1, {lines[0][:40]!r}, is no class; skipped")
        lines = lines[1:]
    numbered = {match[1]: match[2] for match in map(_NUMBERED.fullmatch, lines) if match}
    if lines[1:] and list(numbered) == [str(number + 1) for number in range(len(lines))]:
        raise DatasetError(
            f"{file}: its lines seem to be numbered from 1, but YOLO's classes count from 0; "
            "name the classes in data.yaml"
        )
    is_numbered = len(set(numbered.values())) == len(lines) and "0" in numbered
    return file, numbered if is_numbered else list(lines)


def listed_splits(config: YoloConfig, source: SourceIndex, dataset: Dataset) -> dict[File, str]:
    """Return the split that the config, or a list such as train.txt, gives each image."""
    entries = [
        (split, str(entry))
        for key, value in config.values.items()
        if (split := split_named(key)) and value
        for entry in (value if isinstance(value, list) else [value])
    ]
    configured = {split for split, _ in entries}
    entries += [
        (split, file.name)
        for file in source.with_suffix(".txt")
        if not source.has_image_for(file)
        and (split := source.split_named(file.stem))
        and split not in configured
        and any(stem_and_suffix(line.strip())[1] for line in file.sniff(4096).splitlines())
    ]
    listed: dict[File, str] = {}
    base = config.values.get("path") or ""
    for split, entry in sorted(entries, key=lambda pair: SPLITS.index(pair[0])):
        images = _images_in(f"{base}/{entry}", split, source, dataset)
        earlier_splits = set(listed.values()) - {split}
        left_over = {listed[image] for image in listed.keys() - images}
        if not images:
            message = f"is given as {split}, but has no images here; passed over"
            dataset.note("missing_folder", entry, message)
        elif earlier_splits - left_over:
            message = f"{split} repeats images of another split; a {split} split is made instead"
            dataset.note("repeated_split", entry, message)
        else:
            for image in images:
                if (earlier := listed.setdefault(image, split)) != split:
                    message = f"is listed in {earlier} and in {split}; kept in {split} alone"
                    dataset.note("repeated_image", image.name, message)
                    listed[image] = split
    return listed


def _images_in(entry: str, split: str, source: SourceIndex, dataset: Dataset) -> list[File]:
    """Return the images of a folder or list, found by the longest tail of its path that exists."""
    parts = written_parts(entry)
    is_list = entry.strip().lower().endswith(".txt")
    files = source.files if is_list else source.images
    names = {file: f"/{casefolded(file.name)}/" for file in files}
    found = [] if parts else files  # as in `train: .`
    for skipped in range(len(parts)):
        tail = f"/{'/'.join(parts[skipped:])}/"
        found = [file for file, name in names.items() if name.startswith(tail)]
        if parts[skipped + 1 :] or split_named(parts[-1].removesuffix(".txt")):
            found = found or [file for file, name in names.items() if tail in name]
        elif skipped and set(map(source.split, found)) - {None, split}:
            found = []  # `images`, which is all that is left of `valid/images`, holds every split
        if found:
            break
    if not (is_list and found):
        return found
    images = []
    for line in filter(None, (line.strip(' \t",;') for line in found[0].text().splitlines())):
        if image := source.image_named(line, found[0], split):
            images.append(image)
        else:
            message = f"listed in {found[0].name}, but there is no such image; left out"
            dataset.note("missing_image", line, message)
    return images
