"""Tells one copy of the package from another, even between releases."""

from functools import cache
from importlib import metadata
from pathlib import Path

from yoloforge import __version__
from yoloforge.utils.files import digest, file_digest

_LIBRARIES = "torch", "pillow", "opencv-python-headless"
"""The libraries that decide what a worker computes."""


@cache
def exact_version() -> str:
    """Return the package's version, a hash of its source, and the versions of `_LIBRARIES`."""
    package = Path(__file__).parents[2]
    sources = [
        path for path in package.rglob("*.py") if "template" not in path.relative_to(package).parts
    ]
    source_hash = digest(sorted(map(file_digest, sources)))[:8]
    libraries = [f"{name} {metadata.version(name).partition('+')[0]}" for name in _LIBRARIES]
    return f"{__version__}+{source_hash} ({', '.join(libraries)})"
