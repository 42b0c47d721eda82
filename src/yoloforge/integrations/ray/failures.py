"""Says why a worker or a trial failed, and whether to start it again."""

import ray.exceptions

from yoloforge.errors import YoloforgeError
from yoloforge.integrations.ray import internals

_MAX_STARTS_WITHOUT_PROGRESS = 3
_LESS_MEMORY = "raise train.accumulate, or lower train.batch, model.resolution or model.width"


class RestartPolicy:
    """Gives a job up after three starts in a row that each saved nothing new."""

    def __init__(self, saved_steps: int) -> None:
        self._saved_steps = saved_steps
        self._starts_without_progress = 0

    def should_give_up(self, error: BaseException, saved_steps: int) -> bool:
        """Record a failed start, and return whether another would be pointless."""
        if saved_steps > self._saved_steps:
            self._starts_without_progress = 0
        else:
            self._starts_without_progress += 1
        self._saved_steps = saved_steps
        return would_repeat(error) or self._starts_without_progress >= _MAX_STARTS_WITHOUT_PROGRESS


def would_repeat(error: BaseException) -> bool:
    """Return whether a restart is bound to fail in the same way."""
    return isinstance(error, YoloforgeError) or _is_out_of_memory(error)


def describe(error: BaseException) -> str:
    """Return the cause of a failure, in words that are the same in every run.

    Ray's own messages hold addresses and ids.
    """
    if isinstance(error, YoloforgeError):
        return str(error)
    if _is_out_of_memory(error):
        return f"it ran out of memory; {_LESS_MEMORY}"
    if is_process_death(error):
        return f"its process was killed each time, most likely for want of memory; {_LESS_MEMORY}"
    return f"{type(error).__name__}: {error}"


def is_process_death(error: BaseException) -> bool:
    """Return whether the error means that a worker's process has died.

    Its peers may notice that before Ray does, as a connection that was reset or closed.
    """
    cause = internals.health_check_cause(error)
    return isinstance(cause, ray.exceptions.RayError) or " by peer" in str(error)


def _is_out_of_memory(error: BaseException) -> bool:
    """Return whether an allocation was refused, as opposed to the process being killed."""
    text = f"{type(error).__name__} {error}".lower()
    signs = ("memoryerror", "out of memory", "allocate memory")
    return not is_process_death(error) and any(sign in text for sign in signs)
