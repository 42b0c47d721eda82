"""Ends Ray's processes once the program that started them has gone, however it went.

Most end by themselves, but its agents go on for minutes, trying to report what happened.
"""

import os
import secrets
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from unittest import mock

import psutil

_MARK = "YOLOFORGE_RAY"


@contextmanager
def reaped() -> Iterator[None]:
    """Covers every process that is started inside the block."""
    mark = secrets.token_hex(8)
    marks = {_MARK: mark, "SPT_NOENV": "1"}  # or a new title would overwrite the environment
    command = [sys.executable, "-P", __file__, mark]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0),  # out of Ctrl-C's way
        mock.patch.dict(os.environ, marks),
    ):
        yield


def _reap(mark: str) -> None:
    sys.stdin.read()  # until the other end closes
    for _ in range(2):  # one may have been starting another
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(_MARK) == mark:
                    process.kill()


if __name__ == "__main__":
    _reap(sys.argv[1])
