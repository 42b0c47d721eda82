"""What tells one copy of the package from another, even between releases."""

from functools import cache
from importlib import metadata
from pathlib import Path

from yoloforge import __version__
from yoloforge.utils.files import digest, file_digest


@cache
def exact_version() -> str:
    """With the libraries that decide what a worker computes."""
    package = Path(__file__).parents[2]
    sources = [
        path for path in package.rglob("*.py") if "template" not in path.relative_to(package).parts
    ]
    own = f"{__version__}+{digest(sorted(map(file_digest, sources)))[:8]}"
    names = "torch", "pillow", "opencv-python-headless"
    return f"{own} ({', '.join(f'{n} ' + metadata.version(n).partition('+')[0] for n in names)})"
