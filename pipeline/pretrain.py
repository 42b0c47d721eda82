from yoloforge.stages import pretrain
from yoloforge.stages.runner import run_stage

run_stage(pretrain.run)
