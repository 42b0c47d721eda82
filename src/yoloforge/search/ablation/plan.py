"""The file that names an ablation's variants."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from yoloforge.config.loading import flatten, with_settings
from yoloforge.config.schema import Params, SearchParams
from yoloforge.errors import ParamsError
from yoloforge.utils.yaml_files import read_yaml

BASELINE = "baseline"

_SECTIONS = ("model", "anchors", "pretrain", "train")
_MAX_SEEDS = 100
_EXAMPLE = "\n  seeds: 3\n  variants:\n    no mosaic: {train.augment.mosaic: 0}"


@dataclass(frozen=True)
class Variant:
    """A named set of changes to the project's settings."""

    name: str
    changes: dict[str, Any]
    """The settings that differ from the baseline, by dotted name."""
    params: Params


@dataclass(frozen=True)
class Plan:
    """An ablation: the variants, and the seeds that each is trained with."""

    seeds: range
    variants: list[Variant]
    """The baseline, which is params.yaml as it stands, followed by the other variants."""


def read_plan(path: Path, baseline: Params) -> Plan:
    """Read and check an ablation's YAML file, whose variants are changes to `baseline`."""
    if not path.is_file():
        raise ParamsError(f"{path}: no such file; write one that names the variants:{_EXAMPLE}")
    document = read_yaml(path)
    baseline = replace(baseline, search=SearchParams())  # an ablation runs no search
    variants = document.get("variants") if isinstance(document, dict) else None
    if not variants or not isinstance(variants, dict) or document.keys() - {"seeds", "variants"}:
        raise ParamsError(f"{path}: should hold `variants` and perhaps `seeds`, as in:{_EXAMPLE}")
    seeds = document.get("seeds", 3)
    if not str(seeds).isdecimal() or not 2 <= int(seeds) <= _MAX_SEEDS:
        raise ParamsError(
            f"{path}: seeds is {seeds!r}, but should be a count from 2 to {_MAX_SEEDS}"
        )
    others = [_variant(str(name), changes, baseline, path) for name, changes in variants.items()]
    seed_range = range(baseline.seed, baseline.seed + int(seeds))
    return Plan(seed_range, [Variant(BASELINE, {}, baseline), *others])


def _variant(name: str, changes: object, baseline: Params, path: Path) -> Variant:
    where = f"{path}: variant {name!r}"
    if name == BASELINE:
        raise ParamsError(f"{where}: the baseline is params.yaml, and is always trained; remove it")
    if not isinstance(changes, dict) or not all(isinstance(key, str) for key in changes):
        raise ParamsError(f"{where} should hold settings, as in:{_EXAMPLE}")
    settings = dict(flatten(changes))
    params = with_settings(baseline, settings, where)
    for key in settings:
        if key.partition(".")[0] not in _SECTIONS or key == "train.workers":
            raise ParamsError(
                f"{where} sets {key}, but variants share their data, seeds and scoring, and each "
                f"trains on one device. They may differ in {', '.join(_SECTIONS)}"
            )
    if params == baseline:
        raise ParamsError(f"{where} is the same as params.yaml; change a setting, or remove it")
    return Variant(name, settings, params)
