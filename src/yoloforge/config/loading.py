"""Checks a user's settings against `yoloforge.config.schema`, before any work starts."""

import copy
import difflib
import json
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from yoloforge.config.cross_checks import conflicts
from yoloforge.config.schema import Params, SearchParams, Shape
from yoloforge.config.search_space import SHAPE_KEYS, Range, other_axes, shapes
from yoloforge.errors import ParamsError, listing
from yoloforge.utils.yaml_files import parse_yaml, read_yaml

# Pydantic takes a config only for a type that has none of its own, hence the tuple.
_STRICT = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)
_PARAMS = TypeAdapter(tuple[Params], config=_STRICT)
_SHAPE = TypeAdapter(tuple[Shape], config=_STRICT)
NOT_FOR_TRIALS = tuple(
    f"train.{name}" for name in ("epochs", "workers", "sync_norm", "val_every", "patience")
)
_NOT_SEARCHED = ("model.weights", *NOT_FOR_TRIALS)


def load_params(path: Path) -> Params:
    return check_params(read_yaml(path), str(path))


def check_params(document: object, where: str) -> Params:
    params = parse_params(document, where)
    _refuse(conflicts(params), where)
    return params


def changed(params: Params, settings: Mapping[str, Any], where: str) -> Params:
    """With these settings, by dotted name, checked as those of one training."""
    return replace(check_params(_one_training(params, settings), where), search=params.search)


def search_inputs(params: Params) -> dict[str, str]:
    """The settings that a search's result depends on, as text, by dotted name."""
    settings = settings_in(params, "seed", "model", "search", "train")
    return {key: json.dumps(value) for key, value in settings.items() if key not in NOT_FOR_TRIALS}


def settings_in(params: Params, *sections: str) -> dict[str, Any]:
    """By dotted name."""
    document = asdict(params)
    return dict(flatten({name: document[name] for name in sections}))


def _one_training(params: Params, settings: Mapping[str, Any]) -> dict[str, Any]:
    document = asdict(replace(params, search=SearchParams()))
    assign(document, settings)
    return document


def parse_params(document: object, where: str) -> Params:
    """Checks each setting by itself, and reports every fault at once."""
    document = _choices_in_lower_case(document)
    faults = _faults(_PARAMS, document)
    if not faults:
        (params,) = _PARAMS.validate_python([document])
        prefix = "search.compound_steps: a scaled " if params.search.compound_steps else "search."
        faults += [prefix + f for shape in shapes(params) for f in _faults(_SHAPE, asdict(shape))]
        for key, axis in other_axes(params.search.others).items():
            faults += [f"search.others: {fault}" for fault in _axis_faults(params, key, axis)]
    _refuse(faults, where)
    return params


def _choices_in_lower_case(document: Any) -> Any:
    """People write `COCO`, `YOLOv7` and `SGD`."""
    try:
        _PARAMS.validate_python([document])
    except ValidationError as error:
        document = copy.deepcopy(document)
        for fault in error.errors():
            if fault["type"] == "literal_error" and isinstance(fault["input"], str):
                assign(document, {".".join(map(str, fault["loc"][1:])): fault["input"].lower()})
    return document


def _faults(kind: TypeAdapter[Any], document: object) -> list[str]:
    try:
        kind.validate_python([document])
    except ValidationError as error:
        return list(map(_explain, error.errors()))
    return []


def _axis_faults(params: Params, key: str, axis: object) -> list[str]:
    if key in SHAPE_KEYS:
        return [f"{key}: has a list of its own; use {key.replace('model', 'search')}"]
    if key in _NOT_SEARCHED or key.partition(".")[0] in asdict(params).keys() - {"model", "train"}:
        return [f"{key}: is the same for all trials; vary it with `dvc exp run -S`"]
    values = [axis.low, axis.high] if isinstance(axis, Range) else axis
    if not values or not isinstance(values, list | tuple) or isinstance(values[0], Mapping):
        return [f"{key}: is {axis!r}, but should be a [list], or a range with just `from` and `to`"]
    documents = [_one_training(params, {key: value}) for value in values]
    if faults := [fault for document in documents for fault in _faults(_PARAMS, document)]:
        return faults
    if isinstance(axis, Range):
        parsed = dict(flatten(asdict(_PARAMS.validate_python(documents[:1])[0])))[key]
        if not isinstance(parsed, float):
            return [f"{key}: takes no fractions, so give it a list, in [brackets]"]
        if not all(isinstance(end, int | float) for end in values) or axis.low >= axis.high:
            return [f"{key}: a range goes from a lower number to a higher one"]
    return []


def _refuse(faults: list[str], where: str) -> None:
    if faults:
        raise ParamsError(f"{where} has settings to mend:{listing(list(dict.fromkeys(faults)))}")


def _explain(fault: Mapping[str, Any]) -> str:
    key = ".".join(str(part) for part in fault["loc"][1:] if isinstance(part, str))
    match fault["type"]:
        case "unexpected_keyword_argument" | "invalid_key":
            known = [name for name, _ in flatten(asdict(Params()))] + list(asdict(Params()))
            if key.startswith(("search.model", "search.train")):
                return f"{key}: there is no such setting; move it under search.others"
            guess = [name for name in reversed(known) if name.endswith(f".{key}")]
            guess += difflib.get_close_matches(key.lower(), known, n=1, cutoff=0.75)
            advice = f"did you mean {guess[0]}?" if guess else "remove it"
            return f"{key}: there is no such setting; {advice}"
        case "value_error":
            return f"{key}: {fault['ctx']['error']}"
        case "dataclass_type":
            return f"{key or 'the file'}: is {fault['input']!r}, but should hold `key: value` lines"
        case "dict_type":
            return f"{key}: is {fault['input']!r}, but should be {{key: value}} pairs, in braces"
        case "tuple_type" | "too_short":
            return f"{key}: is {fault['input']!r}, but should be a list of values, in [brackets]"
    return f"{key}: is {fault['input']!r}, but {fault['msg'].removeprefix('Input ')}"


def flatten(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each setting, by its dotted name. The keys of `data.classes` are no settings."""
    for key, value in section.items():
        if isinstance(value, Mapping) and f"{prefix}{key}" != "data.classes":
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def parse_assignments(assignments: list[str]) -> dict[str, Any]:
    """`key=value` arguments, whose values are YAML, by dotted name."""
    settings: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise ParamsError(f"--set {assignment}: write key=value, as in train.epochs=50")
        settings |= flatten({key.strip(): parse_yaml(value, f"--set {key}")})
    return settings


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
