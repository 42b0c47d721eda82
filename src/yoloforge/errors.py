"""Failures that a user can fix. Each message gives the place, the cause and the remedy."""

from collections.abc import Sequence


class YoloforgeError(Exception):
    """The base of our errors. A command shows one as a message, with no traceback."""


class ParamsError(YoloforgeError):
    """A setting is unknown or impossible."""


class DatasetError(YoloforgeError):
    """Images or labels cannot be read, or can be read in more than one way."""


class ModelError(YoloforgeError):
    """A model file cannot be loaded, or a model does not behave as it must."""


class DownloadError(ModelError):
    """Pretrained weights cannot be had. Its arguments are the cause and the remedy."""

    def __str__(self) -> str:
        return "\n".join(self.args)


class MachineError(YoloforgeError):
    """A disk, a cluster or its storage cannot do what is asked."""


def listing(lines: Sequence[str], most: int = 20) -> str:
    """Format lines as an indented list, with a count in place of those past `most`."""
    rest = [f"... and {len(lines) - most} more"] if len(lines) > most else []
    return "".join(f"\n  {line}" for line in [*lines[:most], *rest])


def few(names: Sequence[str]) -> str:
    """Format the first dozen names on one line."""
    return ", ".join(names[:12]) + (", ..." if len(names) > 12 else "")
