from yoloforge.stages import start
from yoloforge.stages.runner import run_stage

run_stage(start.run)
