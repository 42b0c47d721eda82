"""What commands that the benchmarks and tests start need, to use this environment's Python."""

import os
import sys
from pathlib import Path

from yoloforge.utils.libraries import SETTINGS

ENVIRONMENT = (
    SETTINGS | os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
)
