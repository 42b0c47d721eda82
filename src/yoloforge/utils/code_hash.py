"""The code that a module can reach, read from its source without running it."""

import ast
import sys
from collections.abc import Iterator
from functools import cache
from importlib import metadata
from pathlib import Path

from yoloforge import release
from yoloforge.utils.files import file_digest

SITE = Path(__file__).parents[2]
"""The folder that holds the package."""

_BYSTANDERS = {"filelock", "mlflow", "pydantic", "rich"}
"""These record, check and show. An upgrade of one changes no output, so it reruns nothing."""


def reach(module: str) -> tuple[set[Path], set[str]]:
    """Our files that `module` can import, and the top modules of the libraries that they do."""
    files: set[Path] = set()
    libraries, seen, pending = set(), set(), [module]
    while pending:
        top, *inner = (name := pending.pop()).split(".")
        if name in seen or top in sys.stdlib_module_names:
            continue
        seen.add(name)
        if top != "yoloforge":
            libraries.add(top)
            continue
        if inner:
            pending.append(name.rpartition(".")[0])  # importing a module runs its package too
        path = SITE.joinpath(top, *inner)
        source = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
        if source.name in _names_in(source.parent):  # else it names something inside a module
            files.update(_owned_by(source))
            pending += _imports(source)
    return files, libraries


def code_fingerprint(module: str) -> dict[str, str]:
    """A hash of each of our files that `module` can reach, and the version of each library."""
    files, libraries = reach(module)
    files.discard(Path(release.__file__))
    ours = {file.relative_to(SITE).as_posix(): file_digest(file) for file in files}
    names = (name for top in libraries - _BYSTANDERS for name in _distributions().get(top, []))
    return dict(sorted((ours | {name: _version(name) for name in names}).items()))


@cache
def _names_in(folder: Path) -> set[str]:
    """In their true letter case, even where the file system ignores it."""
    return {path.name for path in folder.glob("*.py")}


@cache
def _owned_by(source: Path) -> list[Path]:
    """Return a module's file, and for the report's page its templates."""
    templates = source.parent.glob("templates/*.html") if source.stem == "page" else ()
    return [source, *templates]


@cache
def _imports(source: Path) -> list[str]:
    def walk(node: ast.AST) -> Iterator[str]:
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module, names):
                yield from (f"{module}.{alias.name}" for alias in names)
            case ast.If(test=ast.Name("TYPE_CHECKING")) | ast.expr():
                pass
            case _:
                for child in ast.iter_child_nodes(node):
                    yield from walk(child)

    return list(walk(ast.parse(source.read_bytes())))


_distributions, _version = cache(metadata.packages_distributions), cache(metadata.version)
