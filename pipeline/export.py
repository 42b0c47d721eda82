from yoloforge.stages import export
from yoloforge.stages.runner import run_stage

run_stage(export.run)
