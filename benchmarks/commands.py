"""What commands that the benchmarks and tests start need, to use this environment's Python."""

import os
import sys
from pathlib import Path

ENVIRONMENT = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
