"""Hashes the code that a module can reach, by reading its source without running it."""

import ast
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from yoloforge.utils.files import digest, file_digest

PACKAGE = Path(__file__).parents[1]

_DISTRIBUTIONS = {
    "PIL": ("pillow",),
    "cv2": ("opencv-python-headless", "opencv-python", "opencv-contrib-python"),
    "onnxruntime": ("onnxruntime", "onnxruntime-gpu", "onnxruntime-openvino"),
    "ruamel": ("ruamel.yaml",),
}
"""The names under which a library is installed, where they are not its module's."""


class Reach(NamedTuple):
    """All that a module imports, directly or through our other modules."""

    files: set[Path]
    libraries: set[str]
    """Top-level modules, without the standard library's."""


def reach(module: str, without: Iterable[str] = ()) -> Reach:
    """Follow a module's imports, those inside functions too, but not into the modules `without`."""
    reached = Reach(set(), set())
    seen = set(without)
    pending = [module]
    while pending:
        name = pending.pop()
        top, *inner = name.split(".")
        if name in seen or top in sys.stdlib_module_names:
            continue
        seen.add(name)
        if top != PACKAGE.name:
            reached.libraries.add(top)
            continue
        if inner:
            pending.append(name.rpartition(".")[0])  # importing a module runs its package too
        path = PACKAGE.joinpath(*inner)
        source = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
        if source.name in _modules_in(source.parent):  # else it names something inside a module
            reached.files.add(source)
            pending += _imports(source)
    return reached


def code_hashes(files: Iterable[Path], libraries: Iterable[str]) -> dict[str, str]:
    """Return a hash of each of our files, by its path, and the version of each library."""
    hashes = {file.relative_to(PACKAGE).as_posix(): source_hash(file) for file in files}
    for library in libraries:
        for name in _DISTRIBUTIONS.get(library, (library,)):
            with suppress(metadata.PackageNotFoundError):
                hashes[name] = _version(name)
    return dict(sorted(hashes.items()))


@cache
def source_hash(path: Path) -> str:
    """Hash what a file does: in Python, its docstrings, comments and formatting do not count."""
    if path.suffix != ".py":
        return file_digest(path)
    return digest(ast.unparse(_without_docstrings(path)))


@cache
def _without_docstrings(path: Path) -> ast.Module:
    tree = ast.parse(path.read_bytes())
    for node in _statements(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = [statement for statement in node.body if not _is_docstring(statement)]
    return tree


def _is_docstring(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(ast.Constant(str())):
            return True
    return False


def _statements(node: ast.AST) -> Iterator[ast.AST]:
    """Yield a node and the statements in it, but for those that only a type checker reads."""
    match node:
        case ast.If(test=ast.Name("TYPE_CHECKING")) | ast.expr():
            return
    yield node
    for child in ast.iter_child_nodes(node):
        yield from _statements(child)


@cache
def _imports(path: Path) -> list[str]:
    names = []
    for node in _statements(_without_docstrings(path)):
        match node:
            case ast.Import(aliases):
                names += [alias.name for alias in aliases]
            case ast.ImportFrom(module, aliases):
                names += [f"{module}.{alias.name}" for alias in aliases]
    return names


@cache
def _modules_in(folder: Path) -> set[str]:
    """List a folder's modules in their true letter case, even where the file system ignores it."""
    return {path.name for path in folder.glob("*.py")}


_version = cache(metadata.version)
