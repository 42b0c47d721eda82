"""A run that learnt, and then lost it."""

from collections.abc import Sequence

LEARNT = 0.05
"""Below this val AP, its ups and downs are noise."""
_COLLAPSED = 0.5


def collapse(val_aps: Sequence[float | None]) -> str | None:
    """A warning, from each epoch's score."""
    best, epoch = max((ap or 0, number) for number, ap in enumerate(val_aps, 1))
    if best < LEARNT or (last := val_aps[-1] or 0) >= _COLLAPSED * best:
        return None
    return (
        f"val AP collapsed from {best:.3f} in epoch {epoch} to {last:.3f} at the end, so the "
        "earlier weights are kept; lower train.lr"
    )
