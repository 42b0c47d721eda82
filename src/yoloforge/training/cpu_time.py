"""The processor time that a file in the cache took to make. It lies beside that file.

Processor time depends far less than the clock does on what else the machine is doing.
"""

from pathlib import Path


def record_seconds(path: Path, epoch: int, seconds: float) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".seconds").open("a") as log:
        log.write(f"{epoch} {seconds:.3f}\n")


def seconds_spent(path: Path) -> float:
    """An epoch that was repeated after an interruption counts once."""
    log = path.with_suffix(".seconds")  # which a run that was killed may not have got to write
    by_epoch = dict(map(str.split, log.read_text().splitlines() if log.exists() else []))
    return sum(map(float, by_epoch.values()))
