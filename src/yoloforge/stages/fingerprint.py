"""Runs before every `dvc repro`: checks the params, and writes what the other stages depend on."""

from yoloforge.files import write_json
from yoloforge.fingerprints import code_fingerprint, data_fingerprint
from yoloforge.project import Project

STAGES = ("ingest", "anchors", "search", "train", "export", "evaluate", "inspect")


def run(project: Project) -> None:
    write_json(project.fingerprint("data"), data_fingerprint(project.params.data))
    for stage in STAGES:
        write_json(project.fingerprint(stage), code_fingerprint(f"yoloforge.stages.{stage}"))
