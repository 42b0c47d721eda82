"""Hashes of what DVC cannot see: the code that a module imports, and files outside a dependency."""

import ast
import sys
from collections.abc import Iterator
from functools import cache
from importlib import metadata
from pathlib import Path

from yoloforge.config import DataParams, ModelParams, PretrainParams
from yoloforge.data.class_folders import class_folders_digest
from yoloforge.data.examining import sha256_of
from yoloforge.data.folder import Folder
from yoloforge.data.reading import readings
from yoloforge.errors import ParamsError
from yoloforge.files import digest, file_digest

_PACKAGE = Path(__file__).parent
_BYSTANDERS = {"filelock", "mlflow", "pydantic", "rich"}
"""These record, check and show. An upgrade of one changes no output, so it reruns nothing."""


def code_fingerprint(module: str) -> dict[str, str]:
    """A hash of each of our files that `module` can reach, and the version of each library."""
    fingerprint: dict[str, str] = {}
    seen, pending = set(), [module]
    while pending:
        name = pending.pop()
        top, *inner = name.split(".")
        if name in seen or top in sys.stdlib_module_names or top in _BYSTANDERS:
            continue
        seen.add(name)
        if top != _PACKAGE.name:
            fingerprint |= _library_versions(top)
            continue
        if inner:
            pending.append(name.rpartition(".")[0])  # importing a module runs its package too
        path = _PACKAGE.joinpath(*inner)
        source = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
        if source.name in _names_in(source.parent):  # else it names something inside a module
            for file in source.parent.glob(f"{source.stem}.*"):  # report.py owns report.html
                fingerprint[file.relative_to(_PACKAGE.parent).as_posix()] = file_digest(file)
            pending += _imports(source)
    return dict(sorted(fingerprint.items()))


def _names_in(folder: Path) -> set[str]:
    """In their true letter case, even where the file system ignores it."""
    return {path.name for path in folder.glob("*.py")}


@cache
def _imports(source: Path) -> list[str]:
    def walk(node: ast.AST) -> Iterator[str]:
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module, names):
                yield from (f"{module}.{alias.name}" for alias in names)
            case ast.If(test=ast.Name("TYPE_CHECKING")):
                pass
            case _:
                for child in ast.iter_child_nodes(node):
                    yield from walk(child)

    return list(walk(ast.parse(source.read_bytes())))


@cache
def _library_versions(top_module: str) -> dict[str, str]:
    return {name: metadata.version(name) for name in _distributions().get(top_module, [])}


_distributions = cache(metadata.packages_distributions)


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
