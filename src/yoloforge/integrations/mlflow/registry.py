"""Exported models in MLflow: logged under their run, registered by name, and fetched again."""

import shutil
import tempfile
import warnings
from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import mlflow.pyfunc
from mlflow import MlflowClient
from mlflow.entities import LoggedModel, LoggedModelOutput, Run
from mlflow.exceptions import MlflowException
from mlflow.models import Model, ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema
from mlflow.types.schema import Array, DataType, Object, Property

from yoloforge.errors import ModelError
from yoloforge.utils.code_hash import PACKAGE, reach
from yoloforge.utils.files import digest, file_digest
from yoloforge.utils.processes import environment

_LOADER = "integrations.mlflow.pyfunc"
_REQUIREMENTS = (
    "mlflow",
    "numpy",
    "onnx",
    "onnxruntime",
    "opencv-python-headless",
    "pillow",
    "rich",
)
"""All that the loader needs of an environment that serves it."""
_FILE, _FILE_TAG = "model.onnx", "file_hash"


def log_model(client: MlflowClient, run: Run, file: Path, facts: Mapping[str, Any]) -> None:
    """Log an ONNX file as a model of the run, with the `confidence`, `params` and `tags` given."""
    experiment = run.info.experiment_id
    run_id = run.info.run_id
    earlier = (m for m in _logged(client, experiment, file) if m.source_run_id == run_id)
    model = next(earlier, None) or client.create_logged_model(
        experiment,
        name=file.stem.replace(".", "-"),
        source_run_id=run_id,
        tags={**facts["tags"], _FILE_TAG: file_digest(file)},
        params=run.data.params | facts["params"],
    )
    if model.status == "READY":
        return
    # It warns of a signature without an example, which here would be a user's photo.
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        folder = _packaged(file, facts["confidence"], model, Path(scratch))
        client.log_model_artifacts(model.model_id, str(folder))
    if not run.outputs or model.model_id not in [o.model_id for o in run.outputs.model_outputs]:
        client.log_outputs(run_id, [LoggedModelOutput(model.model_id, step=0)])
    client.finalize_logged_model(model.model_id, "READY")


def register(client: MlflowClient, experiment: str, file: Path, name: str, alias: str) -> str:
    """Register the logged model of a file, unless it is registered already. Return its version."""
    model = next((m for m in _logged(client, experiment, file) if m.status == "READY"), None)
    if model is None:
        raise ModelError(
            f"MLflow has not logged {file} from this folder, as in a project that was cloned or "
            "moved; run `dvc repro --force --single-item export` first"
        )
    try:
        with suppress(MlflowException):  # if it is not just that the name is taken, the next fails
            client.create_registered_model(name)
        versions = client.search_model_versions(f"run_id = '{model.source_run_id}'")
        same = (v for v in versions if (v.name, v.source) == (name, model.model_uri))
        # MLflow looks the model up in the store that the environment names, and not the client's.
        with environment({"MLFLOW_TRACKING_URI": client.tracking_uri}):
            version = next(same, None) or client.create_model_version(
                name, model.model_uri, model.source_run_id, model.tags, model_id=model.model_id
            )
        if alias:
            client.set_registered_model_alias(name, alias, version.version)
    except MlflowException as error:
        raise ModelError(f"MLflow refuses: {error.message}") from None
    return str(version.version)


def fetch(tracking_uri: str, uri: str, folder: Path) -> Path:
    """Download the ONNX file at a `models:/` address. None of the model's code is run."""
    try:
        mlflow.artifacts.download_artifacts(
            uri, dst_path=str(folder), tracking_uri=tracking_uri, registry_uri=tracking_uri
        )
    except MlflowException as error:
        raise ModelError(
            f"{uri}: {error.message.rstrip('.')}. Write models:/NAME@ALIAS or models:/NAME/VERSION,"
            " as `yoloforge register` gave it"
        ) from None
    if not (file := folder / "data" / _FILE).is_file():
        raise ModelError(
            f"{uri}: MLflow has no model of yoloforge's there. It keeps absolute paths, so if the "
            "project has moved, export and register again"
        )
    return file


def _logged(client: MlflowClient, experiment: str, file: Path) -> list[LoggedModel]:
    """Find the logged models of a file, the latest first."""
    return client.search_logged_models([experiment], f"tags.{_FILE_TAG} = '{file_digest(file)}'")


def _packaged(file: Path, confidence: float, logged: LoggedModel, scratch: Path) -> Path:
    """Package a model with the predictor's code, so that any later release gives its boxes.

    The copy has a name of its own, or it and an installed yoloforge would stand in for each other.
    """
    sources = reach(f"yoloforge.{_LOADER}").files
    package = f"yoloforge_{digest(sorted(map(file_digest, sources)))[:8]}"
    for source in sources:
        copy = scratch / package / source.relative_to(PACKAGE)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(source.read_bytes().replace(b"from yoloforge", f"from {package}".encode()))
    model = Model(run_id=logged.source_run_id, model_id=logged.model_id)
    model.add_flavor("onnx", data=f"data/{_FILE}", onnx_version=metadata.version("onnx"))
    folder = scratch / "model"
    mlflow.pyfunc.save_model(
        folder,
        loader_module=f"{package}.{_LOADER}",
        data_path=str(shutil.copyfile(file, scratch / _FILE)),
        code_paths=[str(scratch / package)],
        mlflow_model=model,
        signature=_signature(confidence),
        pip_requirements=[f"{name}=={metadata.version(name)}" for name in _REQUIREMENTS],
    )
    return folder


def _signature(confidence: float) -> ModelSignature:
    fields = {"label": DataType.string, "score": DataType.double, "box": Array(DataType.double)}
    detection = Object([Property(name, kind) for name, kind in fields.items()])  # type: ignore[arg-type]
    sizes = [ColSpec(DataType.long, name) for name in ("width", "height")]
    return ModelSignature(
        inputs=Schema([ColSpec(DataType.binary, "image")]),
        outputs=Schema([*sizes, ColSpec(Array(detection), "detections")]),
        params=ParamSchema([ParamSpec("confidence", DataType.double, confidence)]),
    )
