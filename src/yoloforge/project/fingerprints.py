"""Hashes the inputs that DVC cannot see: code, optional files, and edits that keep an mtime."""

from dataclasses import asdict
from pathlib import Path

from yoloforge.config.named_starts import NAMED_STARTS, no_such_weights
from yoloforge.config.schema import DataParams, ModelParams, PretrainParams
from yoloforge.data.formats.registry import READERS, readings
from yoloforge.data.images import IMAGE_SUFFIXES
from yoloforge.data.source.class_folders import class_folders
from yoloforge.data.source.files import File, files_in, is_archive
from yoloforge.data.source.guards import dataset_roots
from yoloforge.data.source.index import SourceIndex
from yoloforge.errors import DatasetError, ParamsError
from yoloforge.models.convert.downloads import users_file
from yoloforge.utils.code_hash import PACKAGE, code_hashes, reach
from yoloforge.utils.file_hashes import FileHashes
from yoloforge.utils.files import DIGEST_LENGTH, digest, file_digest

_BYSTANDERS = {
    *("filelock", "huggingface_hub", "joblib", "mlflow", "platformdirs", "psutil", "pyarrow"),
    *("pydantic", "ray", "rich", "typing_extensions"),
}
"""The libraries that only schedule, fetch, record, check or print. They change no output."""


class SourceAwayError(DatasetError):
    """The dataset is not here, as in a clone that has pulled only what was made of it."""


def data_fingerprint(params: DataParams, cache: Path) -> str:
    """Hash the content of all that `ingest` reads."""
    source = Path(params.source)
    if missing := [
        path for path in (params.source, params.images) if path and not Path(path).exists()
    ]:
        raise SourceAwayError(f"{missing[0]}: no such folder or file; check the dataset's path")
    files = [file for root in dataset_roots(params) for file in files_in(root)]
    hashes = FileHashes(cache / "hashes/data.json")
    if source.is_dir() or is_archive(source):
        value = digest([file.name for file in files], hashes.of(_on_disk(files)))
    elif any(file.suffix in IMAGE_SUFFIXES for file in files):
        # Its folder may hold much else, so only what it names counts.
        on_disk = _on_disk(files)
        value = hashes.derived(on_disk, asdict(params), lambda: _as_read(params, hashes))
    elif _is_the_demo(params):
        value = file_digest(source)
    else:
        raise SourceAwayError(
            f"{source}: has no images beside it; name their folder in data.images"
        )
    hashes.save()
    return value


def _is_the_demo(params: DataParams) -> bool:
    """Return whether the data is the demo, whose images are made from its recipe."""
    return bool(READERS["demo"].label_files(SourceIndex.of(params)))


def _as_read(params: DataParams, hashes: FileHashes) -> str:
    """Hash the labels as they are read, and the images that they name."""
    folder = SourceIndex.of(params)
    datasets = readings(folder, params.format)
    named = {record.file for dataset in datasets for record in dataset.records}
    return digest(
        [(dataset.classes, dataset.findings) for dataset in datasets],
        [
            digest(record._asdict() | {"read": None})
            for dataset in datasets
            for record in dataset.records
        ],
        hashes.of(_on_disk([image for image in folder.images if image.name in named])),
    )


def _on_disk(files: list[File]) -> list[str]:
    """Return the paths of these files, or of the archives that hold them, each once."""
    return list(dict.fromkeys(file.archive or file.path for file in files))


def refuse_output_as_weights(params: ModelParams, outputs: Path) -> None:
    file = params.weights_file
    if file and Path(file).resolve().is_relative_to(outputs.resolve()):
        raise ParamsError(
            f"model.weights: {params.weights} is an output, which this run would replace; "
            f"copy it out of {outputs}/ and name the copy"
        )


def weights_fingerprint(params: ModelParams) -> str | None:
    """Hash the weights' file. A named start that is to be downloaded has its published hash."""
    if not params.weights:
        return None
    if start := NAMED_STARTS.get(params.weights):
        own = users_file(params.weights)
        return file_digest(own) if own else start.sha256[:DIGEST_LENGTH]
    if not (path := Path(params.weights)).is_file():
        raise ParamsError(f"model.weights: {no_such_weights(path)}")
    return file_digest(path)


def pretrain_fingerprint(params: PretrainParams, cache: Path) -> str | None:
    if not (params.epochs and params.source):
        return None
    classes = class_folders(Path(params.source))
    hashes = FileHashes(cache / "hashes/pretrain.json")
    value = digest([hashes.of(list(map(str, paths))) for paths in classes.values()])
    hashes.save()
    return value


def code_fingerprint(module: str) -> dict[str, str]:
    """Return a hash of each of our files that a stage can reach, and each library's version."""
    files, libraries = reach(module)
    files.discard(PACKAGE / "release.py")
    if PACKAGE / "report/page.py" in files:
        files.update(PACKAGE.glob("report/templates/*.html"))
    return code_hashes(files, libraries - _BYSTANDERS)
