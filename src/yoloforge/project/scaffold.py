"""Writes a project's own files from the template: for a new project, or for an upgrade."""

import shutil
import subprocess
from pathlib import Path
from typing import Any

from yoloforge.config.loading import assign
from yoloforge.errors import YoloforgeError, listing
from yoloforge.project.dvc_file import template_version, with_declared_stages
from yoloforge.project.paths import ProjectPaths
from yoloforge.project.pipeline import stages_of
from yoloforge.utils import console
from yoloforge.utils.files import write_bytes
from yoloforge.utils.yaml_files import dump_yaml, parse_yaml, read_editable_yaml

_TEMPLATE = Path(__file__).with_name("template")
_DEMO = Path("data/demo.yaml")
_SCRIPT = 'from yoloforge.stages.runner import run_stage\n\nrun_stage("{}")\n'


def template_files() -> list[Path]:
    """List the files of a new project, by their paths in it."""
    copied = (path for path in _TEMPLATE.rglob("*") if path.is_file() and path.suffix != ".pyc")
    scripts = (Path(stage.script) for stage in stages_of(ProjectPaths(Path())).values())
    return sorted({*(path.relative_to(_TEMPLATE) for path in copied), *scripts})


def params_with(
    settings: dict[str, Any], file: Path = _TEMPLATE / "params.yaml"
) -> tuple[str, Any]:
    """Return a params.yaml with these settings in it: as text with its comments, and as values."""
    document = read_editable_yaml(file)
    assign(document, settings)
    text = dump_yaml(document, inline=True)
    return text, parse_yaml(text, file)


def require_room(folder: Path) -> None:
    """Raise unless a project can be made in `folder`, with nothing overwritten."""
    if not shutil.which("git"):
        raise YoloforgeError("a project needs git, which is not on PATH; install it")
    if files := [path for path in (folder, *folder.parents) if path.is_file()]:
        raise YoloforgeError(f"{files[0]} is a file; name a folder for the project")
    paths = ProjectPaths(folder)
    needed = [folder / path for path in template_files()]
    needed += [paths.build, paths.reports]  # DVC deletes a stage's outputs before it runs
    if taken := [paths.relative(path) for path in needed if path.exists()]:
        raise YoloforgeError(
            f"{folder} already has files that a project needs; choose a new folder:"
            + listing(taken, most=4)
        )


def path_from(folder: Path, data: Path) -> str:
    """Return a path for params.yaml: relative inside the project, so that it can be moved."""
    folder = folder.resolve()
    data = data.resolve()
    if folder.is_relative_to(data):
        raise YoloforgeError(f"{folder} is inside the dataset; make the project beside it")
    return str(data.relative_to(folder) if data.is_relative_to(folder) else data)


def create_project(folder: Path, params_text: str, *, demo: bool) -> None:
    """Write a new project, and commit its files alone, since `dvc exp run` needs a commit."""
    files = [path for path in template_files() if demo or path != _DEMO]
    for path in files:
        if (_TEMPLATE / path).exists():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(_TEMPLATE / path, folder / path)
    paths = ProjectPaths(folder)
    paths.params_file.write_text(params_text, "utf-8")
    _write_pipeline(paths)
    _commit(folder, files)


def upgrade_project(paths: ProjectPaths) -> list[Path]:
    """Bring a project's pipeline up to date, and return the files that changed."""
    template_version(paths.dvc_file)  # refuses a later release's
    return _write_pipeline(paths)


def _write_pipeline(paths: ProjectPaths) -> list[Path]:
    """Write the scripts that are missing, and then dvc.yaml, which holds the version."""
    written = []
    for name, stage in stages_of(paths).items():
        if not (script := paths.root / stage.script).exists():
            write_bytes(script, _SCRIPT.format(name).encode())
            written.append(script)
    text = with_declared_stages(paths.dvc_file)
    if parse_yaml(text, paths.dvc_file) != parse_yaml(paths.dvc_file.read_bytes(), paths.dvc_file):
        write_bytes(paths.dvc_file, text.encode())
        written.append(paths.dvc_file)
    return written


def _commit(folder: Path, files: list[Path]) -> None:
    def git(*arguments: str | Path, check: bool = True) -> str:
        done = subprocess.run(["git", "-C", folder, *arguments], capture_output=True, text=True)
        if check and done.returncode:
            raise YoloforgeError(f"{folder} is ready but for its first commit: {done.stderr}")
        return done.stdout.strip()

    git("init", "--quiet")
    for key, stand_in in (("user.name", "yoloforge"), ("user.email", "yoloforge@localhost")):
        if not git("config", key, check=False):
            git("config", key, stand_in)
            console.warn(f"git has no {key}, so this project uses {stand_in}; see `git config`")
    git("add", "--force", *files)
    git("commit", "--quiet", "--message", "Start a yoloforge project", *files)
