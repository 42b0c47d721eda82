# Not inspect.py, which would hide the standard module from every script in this folder.
from yoloforge.stages import inspect
from yoloforge.stages.runner import run_stage

run_stage(inspect.run)
