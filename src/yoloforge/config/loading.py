"""Checks a user's settings against `yoloforge.config.schema`, before any work starts."""

import copy
import difflib
import json
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any

from yoloforge.config.cross_checks import conflicts
from yoloforge.config.schema import Params, SearchParams, Shape
from yoloforge.config.search_space import SHAPE_KEYS, Range, other_axes, shapes
from yoloforge.errors import ParamsError, listing
from yoloforge.utils.processes import environment
from yoloforge.utils.yaml_files import parse_yaml, read_yaml

NOT_FOR_TRIALS = tuple(
    f"train.{name}" for name in ("epochs", "workers", "sync_norm", "val_every", "patience")
)
"""The settings that a search overrides in its trials, so that its result ignores them."""
_NOT_SEARCHED = ("model.weights", *NOT_FOR_TRIALS)


def load_params(path: Path) -> Params:
    """Read a params.yaml, and check it as `check_params` does."""
    return check_params(read_yaml(path), str(path))


def check_params(document: object, where: str) -> Params:
    """Return the settings in `document`, checked one by one and against each other.

    `where` names the document in the `ParamsError` that lists its faults.
    """
    params = parse_params(document, where)
    _raise_if_any(conflicts(params), where)
    return params


def with_settings(params: Params, settings: Mapping[str, Any], where: str) -> Params:
    """Return `params` with the dotted `settings` applied, checked as those of one training."""
    return replace(check_params(_one_training(params, settings), where), search=params.search)


def search_inputs(params: Params) -> dict[str, str]:
    """Return the settings that a search's result depends on, as JSON text, by dotted name."""
    settings = settings_in(params, "seed", "model", "search", "train")
    return {key: json.dumps(value) for key, value in settings.items() if key not in NOT_FOR_TRIALS}


def settings_in(params: Params, *sections: str) -> dict[str, Any]:
    """Return every setting in these sections, by dotted name."""
    document = asdict(params)
    return dict(flatten({name: document[name] for name in sections}))


def _one_training(params: Params, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `params` as a nested document, with `settings` applied and the search off."""
    document = asdict(replace(params, search=SearchParams()))
    assign(document, settings)
    return document


def parse_params(document: object, where: str) -> Params:
    """Return the settings in `document`, each checked by itself. All faults are raised at once."""
    document = _choices_in_lower_case(document)
    _raise_if_any(_faults(Params, document), where)
    params: Params = _validator(Params)(document)
    prefix = "search.compound_steps: a scaled " if params.search.compound_steps else "search."
    faults = [prefix + fault for shape in shapes(params) for fault in _faults(Shape, asdict(shape))]
    for key, axis in other_axes(params.search.others).items():
        faults += [f"search.others: {fault}" for fault in _axis_faults(params, key, axis)]
    _raise_if_any(faults, where)
    return params


@cache
def _validator(schema: type) -> Callable[[object], Any]:
    """Return a function that makes a document into the dataclass `schema`, or raises.

    Pydantic is loaded here, so that a process which checks no settings does not wait for it.
    """
    from pydantic import ConfigDict, TypeAdapter

    config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)
    # Looking for plugins would read the metadata of every installed package.
    with environment({"PYDANTIC_DISABLE_PLUGINS": "true"}):
        # Pydantic takes a config only for a type that has none of its own, hence the tuple.
        adapter = TypeAdapter[Any](tuple[schema], config=config)  # type: ignore[valid-type]
    return lambda document: adapter.validate_python([document])[0]


def _errors(schema: type, document: object) -> Sequence[Mapping[str, Any]]:
    """Return pydantic's record of each way in which `document` does not fit `schema`."""
    from pydantic import ValidationError

    try:
        _validator(schema)(document)
    except ValidationError as error:
        return error.errors()
    return []


def _faults(schema: type, document: object) -> list[str]:
    """Return a line for each way in which `document` does not fit `schema`."""
    return [_explain(error) for error in _errors(schema, document)]


def _choices_in_lower_case(document: Any) -> Any:
    """Return a copy of `document` with choices such as `COCO` and `YOLOv7` in lower case."""
    document = copy.deepcopy(document)
    for error in _errors(Params, document):
        if error["type"] == "literal_error" and isinstance(error["input"], str):
            key = ".".join(map(str, error["loc"][1:]))
            assign(document, {key: error["input"].lower()})
    return document


def _axis_faults(params: Params, key: str, axis: object) -> list[str]:
    """Return a line for each reason why `key` cannot be searched over this list or range."""
    if key in SHAPE_KEYS:
        return [f"{key}: has a list of its own; use {key.replace('model', 'search')}"]
    if key in _NOT_SEARCHED or key.partition(".")[0] in asdict(params).keys() - {"model", "train"}:
        return [f"{key}: is the same for all trials; vary it with `dvc exp run -S`"]
    values = [axis.low, axis.high] if isinstance(axis, Range) else axis
    if not values or not isinstance(values, list | tuple) or isinstance(values[0], Mapping):
        return [f"{key}: is {axis!r}, but should be a [list], or a range with just `from` and `to`"]
    documents = [_one_training(params, {key: value}) for value in values]
    if faults := [fault for document in documents for fault in _faults(Params, document)]:
        return faults
    if isinstance(axis, Range):
        parsed = dict(flatten(asdict(_validator(Params)(documents[0]))))[key]
        if not isinstance(parsed, float):
            return [f"{key}: takes no fractions, so give it a list, in [brackets]"]
        if not all(isinstance(end, int | float) for end in values) or axis.low >= axis.high:
            return [f"{key}: a range goes from a lower number to a higher one"]
    return []


def _raise_if_any(faults: list[str], where: str) -> None:
    if faults:
        raise ParamsError(f"{where} has settings to fix:{listing(list(dict.fromkeys(faults)))}")


def _explain(fault: Mapping[str, Any]) -> str:
    """Word one of pydantic's errors as the setting, the cause and the remedy."""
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
    """Yield each setting with its dotted name. `data.classes` is one setting, not a section."""
    for key, value in section.items():
        if isinstance(value, Mapping) and f"{prefix}{key}" != "data.classes":
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def parse_assignments(assignments: list[str]) -> dict[str, Any]:
    """Parse `key=value` arguments, whose values are YAML, into settings by dotted name."""
    settings: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise ParamsError(f"--set {assignment}: write key=value, as in train.epochs=50")
        settings |= flatten({key.strip(): parse_yaml(value, f"--set {key}")})
    return settings


def assign(document: MutableMapping[str, Any], settings: Mapping[str, Any]) -> None:
    """Write dotted settings into a nested document, unchecked: `check_params` does that."""
    for key, value in settings.items():
        *sections, name = key.split(".")
        section = document
        for part in sections:
            if not isinstance(section.get(part), MutableMapping):
                section[part] = {}
            section = section[part]
        section[name] = value
