"""Ends Ray's processes once the program that started them has gone, however it went.

Most end by themselves, but Ray's agents go on for minutes, trying to report what happened.
"""

import secrets
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

_MARK = "YOLOFORGE_RAY"


@contextmanager
def reaper() -> Iterator[dict[str, str]]:
    """Yield environment variables, and after the block kill every process that inherited them.

    A process of its own does that, so it happens even if this one is killed.
    """
    mark = secrets.token_hex(8)
    command = [sys.executable, "-P", __file__, mark]
    with subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0):  # Ctrl-C spares it
        # Without SPT_NOENV, a process that changes its title overwrites its environment.
        yield {_MARK: mark, "SPT_NOENV": "1"}


def _reap(mark: str) -> None:
    sys.stdin.read()  # returns when the parent closes the pipe, or dies
    for _ in range(2):  # a process may have been starting another during the first pass
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(_MARK) == mark:
                    process.kill()


if __name__ == "__main__":
    _reap(sys.argv[1])
