"""Servers that run on loopback for as long as a block does."""

import os
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from yoloforge.errors import YoloforgeError

LOOPBACK = "127.0.0.1"
_START_TIMEOUT_S = 90


@contextmanager
def serving(name: str, command: Sequence[str | Path], port: int, log: Path) -> Iterator[None]:
    """Run a server for a block, in a session of its own so that Ctrl-C does not stop it early."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("a") as output:
        server = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
    try:
        deadline = time.monotonic() + _START_TIMEOUT_S
        while not is_listening(port):
            if server.poll() is not None or time.monotonic() > deadline:
                raise YoloforgeError(f"{name} did not start; is it already open? See {log}")
            time.sleep(0.1)
        yield
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGTERM)
        server.wait()


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


def require_free_port(port: int) -> None:
    if is_listening(port):
        raise YoloforgeError(f"port {port} is in use; choose another with --port")


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        return probe.getsockname()[1]
