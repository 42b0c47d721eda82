"""A log of the processor time that a file in the cache took to make, kept beside that file.

Processor time depends far less than the clock does on what else the machine is doing.
"""

from pathlib import Path


def record_seconds(path: Path, epoch: int, seconds: float) -> None:
    """Add one epoch's processor time to the log beside `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".seconds").open("a") as log:
        log.write(f"{epoch} {seconds:.3f}\n")


def seconds_spent(path: Path) -> float:
    """Return the processor time logged for `path`. An epoch that was repeated counts once."""
    log = path.with_suffix(".seconds")
    if not log.exists():  # a run may be killed before it writes its log
        return 0
    by_epoch = dict(map(str.split, log.read_text().splitlines()))
    return sum(map(float, by_epoch.values()))
