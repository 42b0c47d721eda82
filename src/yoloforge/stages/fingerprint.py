"""Runs before every `dvc repro`: checks the params, and writes what the other stages depend on."""

from functools import partial
from pathlib import Path

from yoloforge.integrations.mlflow.outbox import Outbox
from yoloforge.project.fingerprints import (
    SourceAwayError,
    data_fingerprint,
    pretrain_fingerprint,
    refuse_output_as_weights,
    weights_fingerprint,
)
from yoloforge.project.outputs import link_int8, refuse_to_delete_strays
from yoloforge.project.paths import Project
from yoloforge.utils import console
from yoloforge.utils.code_hash import code_fingerprint
from yoloforge.utils.files import file_digest, write_json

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
    data, model, pretrain = params.data, params.model, params.pretrain
    refuse_output_as_weights(model, project.build)
    refuse_to_delete_strays(project)
    link_int8(project)  # as after `dvc pull`
    try:
        write_json(project.fingerprint("data"), data_fingerprint(data, project.cache))
    except SourceAwayError:
        if not project.fingerprint("data").exists():
            raise
    of_pretrain = partial(pretrain_fingerprint, pretrain, project.cache)
    for name, is_away, fingerprint in (
        ("weights", _is_away(model.weights), partial(weights_fingerprint, model)),
        ("pretrain_data", _is_away(pretrain.source), of_pretrain),
    ):
        # A clone may have pulled what was made from a source that it lacks.
        if not (is_away and project.fingerprint(name).exists()):
            write_json(project.fingerprint(name), fingerprint())
    if _is_away(data.source):
        console.warn(
            f"data.source ({data.source}) is not here; to work from pulled shards, use "
            "`dvc repro --allow-missing`"
        )
    for name, path in (("adopted", project.adopted_search), ("fixes", project.fixes)):
        write_json(project.fingerprint(name), file_digest(path) if path.exists() else None)
    write_json(project.fingerprint("trial"), code_fingerprint("yoloforge.integrations.ray.trials"))
    for stage in STAGES:
        write_json(project.fingerprint(stage), code_fingerprint(f"yoloforge.stages.{stage}"))
    if Outbox(project).waiting():
        from yoloforge.integrations.mlflow.tracking import (
            OutboxSender,  # which takes seconds to load
        )

        if OutboxSender(project).deliver() and not Outbox(project).waiting():
            console.say("MLflow now has the record that was waiting for it.")


def _is_away(path: str | None) -> bool:
    return path is not None and not Path(path).exists()
