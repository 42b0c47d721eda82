"""Runs before every `dvc repro`: checks the params, and writes what the other stages depend on."""

from yoloforge.files import file_digest, write_json
from yoloforge.fingerprints import (
    code_fingerprint,
    data_fingerprint,
    pretrain_fingerprint,
    weights_fingerprint,
)
from yoloforge.project import Project

STAGES = (
    "start",
    "ingest",
    "anchors",
    "search",
    "pretrain",
    "train",
    "export",
    "evaluate",
    "folds",
    "inspect",
)


def run(project: Project) -> None:
    params = project.params
    write_json(project.fingerprint("data"), data_fingerprint(params.data))
    write_json(project.fingerprint("weights"), weights_fingerprint(params.model, project.build))
    write_json(project.fingerprint("pretrain_data"), pretrain_fingerprint(params.pretrain))
    for name, path in (("adopted", project.adopted_search), ("fixes", project.fixes)):
        write_json(project.fingerprint(name), file_digest(path) if path.exists() else None)
    write_json(project.fingerprint("trial"), code_fingerprint("yoloforge.cluster.trials"))
    for stage in STAGES:
        write_json(project.fingerprint(stage), code_fingerprint(f"yoloforge.stages.{stage}"))
