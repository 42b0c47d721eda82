"""Why a worker or a trial failed, and whether to start it again."""

import ray.exceptions

from yoloforge.errors import YoloforgeError

_FRUITLESS_STARTS = 3
_LESS_MEMORY = "raise train.accumulate, or lower train.batch, model.resolution or model.width"


class Restarts:
    """Gives a job up after three starts in a row that each saved nothing new."""

    def __init__(self, saved_steps: int) -> None:
        self._saved_steps, self._fruitless = saved_steps, 0

    def is_hopeless(self, error: BaseException, saved_steps: int) -> bool:
        self._fruitless = 0 if saved_steps > self._saved_steps else self._fruitless + 1
        self._saved_steps = saved_steps
        return would_repeat(error) or self._fruitless >= _FRUITLESS_STARTS


def would_repeat(error: BaseException) -> bool:
    return isinstance(error, YoloforgeError) or _is_refused_memory(error)


def reason(error: BaseException) -> str:
    """Ray's own messages hold addresses and ids, which differ from run to run."""
    if isinstance(error, YoloforgeError):
        return str(error)
    if _is_refused_memory(error):
        return f"it ran out of memory; {_LESS_MEMORY}"
    if is_death(error):
        return f"its process was killed each time, most likely for want of memory; {_LESS_MEMORY}"
    return f"{type(error).__name__}: {error}"


def is_death(error: BaseException) -> bool:
    """A worker's peers may notice it before Ray does."""
    cause = getattr(error, "health_check_failure", error)
    return isinstance(cause, ray.exceptions.RayError) or " by peer" in str(error)


def _is_refused_memory(error: BaseException) -> bool:
    text = f"{type(error).__name__} {error}".lower()
    signs = ("memoryerror", "out of memory", "allocate memory")
    return not is_death(error) and any(sign in text for sign in signs)
