"""A MongoDB for FiftyOne, which looks only for the `mongod` that its own installer downloads."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock, Timeout

from yoloforge.errors import YoloforgeError
from yoloforge.utils import console
from yoloforge.utils.files import write_bytes
from yoloforge.utils.processes import environment
from yoloforge.utils.servers import LOOPBACK, free_port, serving

_PREFIX = Path(sys.prefix) / "mongodb"
_INSTALL = ["micromamba", "create", "-qy", "-p", str(_PREFIX), "-c", "conda-forge", "mongodb"]
_HOW_TO_GET_ONE = (
    "the viewer needs MongoDB, and there is no `mongod` here. Either:\n"
    f"  run: {shlex.join(_INSTALL)}\n"
    "  or install MongoDB another way, with `mongod` on PATH\n"
    "  or set FIFTYONE_DATABASE_URI to a server of yours\n"
    "Everything else works without it, and reports/report.html shows the errors and suspects."
)


def fiftyone_has_mongod() -> bool:
    """Return whether FiftyOne came with a MongoDB of its own, without importing it."""
    package = find_spec("fiftyone")
    folders = (package and package.submodule_search_locations) or []
    return any(shutil.which("mongod", path=f"{folder}/db/bin") for folder in folders)


def find_mongod() -> str | None:
    """Return the `mongod` that `make install` fetched, or else the one on PATH."""
    return shutil.which("mongod", path=_PREFIX / "bin") or shutil.which("mongod")


@contextmanager
def fiftyone_database(folder: Path) -> Iterator[None]:
    """Give FiftyOne a database for a block, and start one in `folder` if it has none.

    FiftyOne must be imported inside the block, since it reads its settings as it loads.
    """
    if os.environ.get("FIFTYONE_DATABASE_URI") or fiftyone_has_mongod():
        yield
        return
    mongod = find_mongod()
    if mongod is None:
        raise YoloforgeError(_HOW_TO_GET_ONE)
    port_file = folder / "port"
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(folder / "lock", blocking=False))
        except Timeout:  # `view` is open, and `pull` shares its server.
            port = int(port_file.read_text())
        else:
            port = free_port()
            write_bytes(port_file, str(port).encode())
            address = ["--bind_ip", LOOPBACK, "--port", str(port), "--nounixsocket"]
            command: list[str | Path] = [mongod, "--dbpath", folder, *address]
            stack.enter_context(serving("MongoDB", command, port, folder / "mongod.log"))
        with environment({"FIFTYONE_DATABASE_URI": f"mongodb://{LOOPBACK}:{port}"}):
            yield


def install_mongod() -> None:
    """Fetch conda-forge's MongoDB for `make install`, if one is needed and micromamba is here."""
    if fiftyone_has_mongod() or find_mongod():
        return
    if not shutil.which("micromamba") or subprocess.run(_INSTALL, check=False).returncode:
        console.warn(_HOW_TO_GET_ONE)


if __name__ == "__main__":
    install_mongod()
