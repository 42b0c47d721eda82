"""Reading YAML as DVC reads it (version 1.2), as plain values."""

from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from yoloforge.errors import YoloforgeError


def parse_yaml(text: str | bytes, where: object) -> Any:
    try:
        return YAML(typ="safe", pure=True).load(text)
    except (YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        line = f":{mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", error)
        raise YoloforgeError(f"{where}{line}: not valid YAML ({problem})") from None


def read_yaml(path: Path) -> Any:
    return parse_yaml(path.read_bytes(), path)
