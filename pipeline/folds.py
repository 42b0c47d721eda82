from yoloforge.stages import folds
from yoloforge.stages.runner import run_stage

run_stage(folds.run)
