"""What tells one copy of the package from another, even between releases."""

from functools import cache
from importlib import metadata
from pathlib import Path

from yoloforge import __version__
from yoloforge.files import digest, file_digest


@cache
def exact_version() -> str:
    """With the two libraries that decide what a worker computes."""
    package = Path(__file__).parent
    sources = [path for path in package.rglob("*.py") if package / "template" not in path.parents]
    own = f"{__version__}+{digest(sorted(map(file_digest, sources)))[:8]}"
    torch, pillow = (metadata.version(name).partition("+")[0] for name in ("torch", "pillow"))
    return f"{own} (torch {torch}, pillow {pillow})"
