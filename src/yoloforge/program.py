"""How a command or a stage runs as a program."""

import gc
import sys
from collections.abc import Callable

from yoloforge import console
from yoloforge.errors import YoloforgeError


def run_program(work: Callable[[], object]) -> None:
    """Ends with a message, not a traceback, on a failure that the user can mend."""
    gc.set_threshold(100_000)  # labels are millions of small objects, with no cycles to find
    try:
        work()
    except (YoloforgeError, OSError) as error:
        console.complain(f"Error: {error}")
        sys.exit(1)
    except KeyboardInterrupt:
        console.complain("Interrupted.")
        sys.exit(130)
    finally:
        gc.freeze()  # or Python takes a second to collect PyTorch's objects before it exits
