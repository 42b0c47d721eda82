from yoloforge.stages import train
from yoloforge.stages.runner import run_stage

run_stage(train.run)
