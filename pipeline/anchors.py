from yoloforge.stages import anchors
from yoloforge.stages.runner import run_stage

run_stage(anchors.run)
