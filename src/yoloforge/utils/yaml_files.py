"""Reads YAML as DVC reads it (version 1.2), and edits it with its comments kept."""

import io
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from yoloforge.errors import YoloforgeError


def parse_yaml(text: str | bytes, where: object) -> Any:
    """Parse YAML to plain values. An error names `where` the text came from."""
    try:
        return YAML(typ="safe", pure=True).load(text)
    except (YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        line = f":{mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", error)
        raise YoloforgeError(f"{where}{line}: not valid YAML ({problem})") from None


def read_yaml(path: Path) -> Any:
    return parse_yaml(path.read_bytes(), path)


def read_editable_yaml(path: Path) -> Any:
    """Read a document that remembers its comments and layout, for `dump_yaml`."""
    yaml = YAML()
    yaml.preserve_quotes = True
    return yaml.load(path)


def dump_yaml(document: object, *, inline: bool = False) -> str:
    """Return a document's text. With `inline`, a new list of plain values takes one line."""
    yaml = YAML()
    yaml.default_flow_style = None if inline else False
    yaml.width = 4096
    yaml.indent(sequence=4, offset=2)
    yaml.representer.add_representer(
        type(None), lambda dumper, _: dumper.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    text = io.StringIO()
    yaml.dump(document, text)
    return text.getvalue()
