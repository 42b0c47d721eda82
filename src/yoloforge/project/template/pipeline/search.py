from yoloforge.stages.runner import run_stage

run_stage("search")
