"""Checks a user's settings against `yoloforge.config`, before any work starts."""

import difflib
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from yoloforge.config import Params, Shape
from yoloforge.conflicts import conflicts
from yoloforge.errors import ParamsError, listing
from yoloforge.yaml_files import parse_yaml, read_yaml

# Pydantic takes a config only for a type that has none of its own, hence the tuple.
_STRICT = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)
_PARAMS = TypeAdapter(tuple[Params], config=_STRICT)
_SHAPE = TypeAdapter(tuple[Shape], config=_STRICT)


def load_params(path: Path) -> Params:
    return check_params(read_yaml(path), str(path))


def check_params(document: object, where: str) -> Params:
    params = parse_params(document, where)
    _refuse(conflicts(params), where)
    return params


def parse_params(document: object, where: str) -> Params:
    """Checks each setting by itself, and reports every fault at once."""
    faults: list[str] = []
    try:
        (params,) = _PARAMS.validate_python([document])
    except ValidationError as error:
        faults += map(_explain, error.errors())
    else:
        search = params.search
        for depth, width, resolution in product(search.depth, search.width, search.resolution):
            try:
                _SHAPE.validate_python([{"depth": depth, "width": width, "resolution": resolution}])
            except ValidationError as error:
                faults += [f"search.{_explain(fault)}" for fault in error.errors()]
    _refuse(faults, where)
    return params


def _refuse(faults: list[str], where: str) -> None:
    if faults:
        raise ParamsError(f"{where} has settings to mend:{listing(list(dict.fromkeys(faults)))}")


def _explain(fault: Mapping[str, Any]) -> str:
    key = ".".join(str(part) for part in fault["loc"][1:] if isinstance(part, str))
    match fault["type"]:
        case "unexpected_keyword_argument" | "invalid_key":
            known = [name for name, _ in flatten(asdict(Params()))] + list(asdict(Params()))
            guess = difflib.get_close_matches(key.lower(), known, n=1, cutoff=0.75)
            advice = f"did you mean {guess[0]}?" if guess else "remove it"
            return f"{key}: there is no such setting; {advice}"
        case "value_error":
            return f"{key}: {fault['ctx']['error']}"
        case "dataclass_type":
            return f"{key or 'the file'}: is {fault['input']!r}, but should hold `key: value` lines"
        case "tuple_type" | "too_short":
            return f"{key}: is {fault['input']!r}, but should be a list of values, in [brackets]"
    return f"{key}: is {fault['input']!r}, but {fault['msg'].removeprefix('Input ')}"


def flatten(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each setting, by its dotted name."""
    for key, value in section.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def parse_assignments(assignments: list[str]) -> dict[str, Any]:
    """`key=value` arguments, whose values are YAML, by dotted name."""
    settings = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise ParamsError(f"--set {assignment}: write key=value, as in train.epochs=50")
        settings[key.strip()] = parse_yaml(value, f"--set {key}")
    return dict(flatten(settings))


def assign(document: MutableMapping[str, Any], settings: Mapping[str, Any]) -> None:
    """Writes settings into a nested document. `check_params` then finds any that do not belong."""
    for key, value in settings.items():
        *sections, name = key.split(".")
        section = document
        for part in sections:
            if not isinstance(section.get(part), MutableMapping):
                section[part] = {}
            section = section[part]
        section[name] = value
