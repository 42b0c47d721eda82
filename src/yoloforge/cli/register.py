"""The command `register`."""

import re

from yoloforge.errors import ModelError, YoloforgeError
from yoloforge.integrations.mlflow import registry
from yoloforge.integrations.mlflow.sender import OutboxSender
from yoloforge.project.paths import Project
from yoloforge.utils import console

_TARGET = re.compile(r"([\w.-]+)(?:@(?!(?:latest|v\d+)$)([\w-]+))?", re.ASCII | re.IGNORECASE)


def register(target: str, int8: bool) -> None:
    if not (parts := _TARGET.fullmatch(target)):
        raise YoloforgeError(
            f"{target}: write NAME or NAME@ALIAS, in letters, digits, _ and -. MLflow keeps the "
            "aliases latest, v1, v2 and so on for itself"
        )
    name, alias = parts.groups("")
    project = Project()
    file = project.int8_file if int8 else project.exported_onnx
    if not file.exists():
        setting = "set export.int8 to true, and " if int8 else ""
        raise ModelError(f"there is no {file}; {setting}run `dvc repro`")
    sender = OutboxSender(project)
    if not sender.deliver():
        raise YoloforgeError("MLflow is away, so nothing was registered; try again once it is back")
    store = sender.store
    version = registry.register(store.client, store.experiment, file, name, alias)
    uri = f"models:/{name}@{alias}" if alias else f"models:/{name}/{version}"
    console.say(f"{file} is version {version} of {name}. Load it as {uri}")
