"""Runs first every time: checks the project, and hashes what the other stages depend on."""

from functools import partial
from pathlib import Path

from yoloforge.project import fingerprints
from yoloforge.project.dvc_file import refuse_stale
from yoloforge.project.outputs import link_int8, refuse_to_delete_strays
from yoloforge.project.paths import Project
from yoloforge.project.pipeline import stages_of
from yoloforge.utils import console
from yoloforge.utils.files import file_digest, write_json


def run(project: Project) -> None:
    refuse_stale(project.dvc_file)
    fingerprints.refuse_output_as_weights(project.params.model, project.build)
    refuse_to_delete_strays(project)
    link_int8(project)  # which `dvc pull` does not restore
    _write_sources(project)
    for name, path in (("adopted", project.adopted_search), ("fixes", project.fixes)):
        write_json(project.fingerprint(name), file_digest(path) if path.exists() else None)
    for name, stage in stages_of(project).items():
        if stage.module != __name__:
            write_json(project.fingerprint(name), fingerprints.code_fingerprint(stage.module))


def _write_sources(project: Project) -> None:
    """Hash the user's data and weights. A clone that lacks them keeps the hashes that it pulled."""
    params = project.params
    try:
        of_data = fingerprints.data_fingerprint(params.data, project.cache)
        write_json(project.fingerprint("data"), of_data)
    except fingerprints.SourceAwayError:
        if not project.fingerprint("data").exists():
            raise
    if _is_away(params.data.source):
        console.warn(
            f"data.source ({params.data.source}) is not here; to work from pulled shards, use "
            "`dvc repro --allow-missing`"
        )

    of_weights = partial(fingerprints.weights_fingerprint, params.model)
    of_pretrain = partial(fingerprints.pretrain_fingerprint, params.pretrain, project.cache)
    for name, source, fingerprint in (
        ("weights", params.model.weights_file, of_weights),
        ("pretrain_data", params.pretrain.source, of_pretrain),
    ):
        if not (_is_away(source) and project.fingerprint(name).exists()):
            write_json(project.fingerprint(name), fingerprint())


def _is_away(path: str | None) -> bool:
    return path is not None and not Path(path).exists()
