import sys
from importlib.util import find_spec

# DVC runs whichever `python` is first on PATH, which need not be the one that DVC itself runs in.
if find_spec("yoloforge") is None:
    sys.exit(f"Error: {sys.executable} has no yoloforge; activate the environment that has it")

from yoloforge.stages.runner import run_stage

run_stage("fingerprint")
