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
    by_epoch = dict(line.split() for line in path.with_suffix(".seconds").read_text().splitlines())
    return sum(map(float, by_epoch.values()))
