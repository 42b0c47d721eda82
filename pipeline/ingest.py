from yoloforge.stages import ingest
from yoloforge.stages.runner import run_stage

run_stage(ingest.run)
