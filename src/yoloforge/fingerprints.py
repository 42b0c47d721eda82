"""Hashes of the inputs that DVC cannot see: files outside a dependency, or that may be null."""

from pathlib import Path

from yoloforge.config import DataParams, ModelParams, PretrainParams
from yoloforge.data.class_folders import class_folders_digest
from yoloforge.data.examining import sha256_of
from yoloforge.data.folder import Folder
from yoloforge.data.reading import readings
from yoloforge.errors import ParamsError
from yoloforge.files import digest, file_digest


def data_is_away(params: DataParams) -> bool:
    """Or all that is here is a label file, without any of its images."""
    if not all(Path(path).exists() for path in (params.source, params.images) if path):
        return True
    return Path(params.source).is_file() and not Folder.of(params).images


def data_fingerprint(params: DataParams) -> str | None:
    """Covers what `ingest` reads beyond `data.source`, or is None if there is no such thing.

    That is `data.images`, the images beside a label file, and whatever lies behind a link.
    """
    folder = Folder.of(params)
    inside = folder.source.resolve()
    places = {file.archive or file.path.rpartition("/")[0] for file in folder.files + folder.images}
    is_alone = len(folder.files) == 1 and not folder.images
    if is_alone or all(Path(place).resolve().is_relative_to(inside) for place in places):
        return None
    datasets = readings(folder, params.format)
    return digest(
        [(dataset.classes, dataset.findings) for dataset in datasets],
        [
            digest(record._asdict() | {"read": sha256_of(record.read)})
            for dataset in datasets
            for record in dataset.records
        ],
    )


def refuse_output_as_weights(params: ModelParams, outputs: Path) -> None:
    if params.weights and Path(params.weights).resolve().is_relative_to(outputs.resolve()):
        raise ParamsError(
            f"model.weights: {params.weights} is an output, which this run would replace; "
            f"copy it out of {outputs}/ and name the copy"
        )


def weights_fingerprint(params: ModelParams) -> str | None:
    if not params.weights:
        return None
    if not (path := Path(params.weights)).is_file():
        raise ParamsError(f"model.weights: {path}: no such file")
    return file_digest(path)


def pretrain_fingerprint(params: PretrainParams) -> str | None:
    return class_folders_digest(Path(params.source)) if params.epochs and params.source else None
