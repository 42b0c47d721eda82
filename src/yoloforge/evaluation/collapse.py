"""The detection of a training run whose val AP rose and then collapsed."""

from collections.abc import Sequence

LEARNT = 0.05
"""The val AP below which its ups and downs are noise."""
_COLLAPSED_SHARE = 0.5
"""A run has collapsed if it ends with less than this share of its best val AP."""


def collapse(val_aps: Sequence[float | None]) -> str | None:
    """Return a warning if the run has collapsed, given each epoch's val AP."""
    best, epoch = max((ap or 0, number) for number, ap in enumerate(val_aps, 1))
    last = val_aps[-1] or 0
    if best < LEARNT or last >= _COLLAPSED_SHARE * best:
        return None
    return (
        f"val AP collapsed from {best:.3f} in epoch {epoch} to {last:.3f} at the end, so the "
        "earlier weights are kept; lower train.lr"
    )
