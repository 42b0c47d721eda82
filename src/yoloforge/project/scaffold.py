"""Makes a new git and DVC project from the template in this package."""

import io
import shutil
import subprocess
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from yoloforge.config.loading import assign
from yoloforge.errors import YoloforgeError, listing
from yoloforge.utils import console
from yoloforge.utils.yaml_files import parse_yaml

_TEMPLATE = Path(__file__).with_name("template")
_DEMO = "data/demo.yaml"


def template_files() -> list[Path]:
    files = (path for path in _TEMPLATE.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return sorted(path.relative_to(_TEMPLATE) for path in files)


def params_with(
    settings: dict[str, Any], file: Path = _TEMPLATE / "params.yaml"
) -> tuple[str, Any]:
    """The file with these settings in it: as text with its comments, and as plain values."""
    yaml, text = YAML(), io.StringIO()
    yaml.default_flow_style, yaml.width, yaml.preserve_quotes = None, 4096, True
    yaml.representer.add_representer(
        type(None), lambda dumper, _: dumper.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    document = yaml.load(file)
    assign(document, settings)
    yaml.dump(document, text)
    return text.getvalue(), parse_yaml(text.getvalue(), "--set")


def refuse_to_overwrite(folder: Path) -> None:
    outputs = [Path("build"), Path("reports")]  # DVC deletes a stage's outputs before it runs
    if taken := [str(path) for path in template_files() + outputs if (folder / path).exists()]:
        raise YoloforgeError(
            f"{folder} already has files that a project needs; choose a new folder:"
            + listing(taken, most=4)
        )


def path_from(folder: Path, data: Path) -> str:
    """Relative inside the project, and absolute outside it, so that the project can be moved."""
    folder, data = folder.resolve(), data.resolve()
    if folder.is_relative_to(data):
        raise YoloforgeError(f"{folder} is inside the dataset; make the project beside it")
    return str(data.relative_to(folder) if data.is_relative_to(folder) else data)


def create_project(folder: Path, params_text: str, *, demo: bool) -> None:
    """Ends with a commit of the new files alone, since `dvc exp run` needs one."""
    files = [path for path in template_files() if demo or path != Path(_DEMO)]
    for path in files:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(_TEMPLATE / path, folder / path)
    (folder / "params.yaml").write_text(params_text, "utf-8")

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
