"""The stages are declared once. dvc.yaml follows from that, for new projects and for old ones."""

import sys
from pathlib import Path

import pytest
from support import REPOSITORY, run, write, yoloforge

from yoloforge.config.loading import settings_in
from yoloforge.config.schema import Params
from yoloforge.project.dvc_file import TEMPLATE_VERSION, with_declared_stages
from yoloforge.project.paths import ProjectPaths
from yoloforge.project.pipeline import stages_of
from yoloforge.project.scaffold import template_files
from yoloforge.utils.files import digest
from yoloforge.utils.yaml_files import read_yaml

PATHS = ProjectPaths(Path())
STAGES = stages_of(PATHS).values()


@pytest.fixture
def project(tmp_path):
    yoloforge("init", tmp_path)
    return tmp_path


def test_every_setting_but_the_clusters_reruns_a_stage():
    declared = tuple(f"{name}." for stage in STAGES for name in stage.params)
    settings = settings_in(Params(), *Params.__dataclass_fields__)
    unused = {key.partition(".")[0] for key in settings if not f"{key}.".startswith(declared)}
    assert unused == {"cluster"}


def test_every_path_is_the_output_of_one_stage_which_runs_before_those_that_read_it():
    written = []
    for stage in STAGES:
        assert all(any(map(path.is_relative_to, written)) for path in stage.deps), stage.name
        written += stage.outs
    made = [path for path in PATHS.paths if {PATHS.build, PATHS.reports} & set(path.parents)]
    unowned = [path for path in made if sum(map(path.is_relative_to, written)) != 1]
    assert unowned == [PATHS.exported_int8, PATHS.ablations]  # a link, and a command's folder


def test_a_change_to_the_pipeline_comes_with_a_new_version(project):
    stages = read_yaml(project / "dvc.yaml")["stages"]
    assert {2: "ff0ac15e8ee7706b"}[TEMPLATE_VERSION] == digest(stages)


def test_the_demos_pipeline_is_a_new_projects(project):
    for name in template_files():
        if name.parts[0] in ("pipeline", "dvc.yaml", ".dvcignore"):
            assert (REPOSITORY / name).read_text() == (project / name).read_text(), name


def test_an_upgrade_restores_the_stages_and_keeps_what_the_user_added(project):
    file = project / "dvc.yaml"
    current = read_yaml(file)
    text = file.read_text().replace("yoloforge_template: 2", "owner: me")
    text = text.replace("      - build/export/model.dynamic.onnx\n", "")
    text = text.replace("- build/folds/train.json", "- build/folds")
    text = text.replace("- pipeline/train.py", "- pipeline/train.py\n      - notes.txt  # mine")
    write(file, text.replace("stages:\n", "stages:\n  # Ship it.\n  ship: {cmd: ./ship}\n"))
    (project / "pipeline/folds.py").unlink()
    assert "yoloforge upgrade" in run("dvc", "repro", "start", cwd=project, ok=False).stderr

    assert "git add pipeline/folds.py dvc.yaml" in yoloforge("upgrade", cwd=project).stdout
    stages = read_yaml(file)["stages"]
    assert stages.pop("ship") == {"cmd": "./ship"}
    assert stages["fingerprint"]["meta"].pop("owner") == "me"
    stages["train"]["deps"].remove("notes.txt")
    for each in (stages, current["stages"]):
        each["export"]["outs"].sort()
        each["inspect"]["deps"].sort()
    assert stages == current["stages"]
    assert "# Ship it." in file.read_text() and "# mine" in file.read_text()
    assert "up to date" in yoloforge("upgrade", cwd=project).stdout


def test_a_retired_folders_options_and_comments_pass_to_its_files(tmp_path):
    file = write(
        tmp_path / "dvc.yaml",
        """stages:
  train:
    outs:
      - build/train  # mine
      # Mine too.
      - reports/batch.jpg
  export:
    outs:
      - build/export:
          push: false  # private
""",
    )
    text = with_declared_stages(file)
    assert all(comment in text for comment in ("# mine", "# Mine too.", "# private"))
    outs = read_yaml(write(file, text))["stages"]["export"]["outs"]
    in_folder = [out for out in outs if "build/export" in str(out)]
    assert {"build/export/model.onnx": {"push": False}} in in_folder
    assert all([*out.values()] == [{"push": False}] for out in in_folder)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("yoloforge_template: 2", "yoloforge_template: 99", "upgrade yoloforge"),
        ("  fingerprint:", "  other:", "no `fingerprint` stage"),
        ("stages:", "stages: [", "not valid YAML"),
    ],
)
def test_an_upgrade_leaves_alone_what_it_does_not_understand(project, old, new, message):
    text = (project / "dvc.yaml").read_text().replace(old, new)
    write(project / "dvc.yaml", text)
    assert message in yoloforge("upgrade", cwd=project, ok=False).stderr
    assert (project / "dvc.yaml").read_text() == text


def test_a_stage_that_is_off_loads_no_pytorch(tmp_path):
    yoloforge("init", tmp_path, "--set=search.trials=0")
    script = """
import sys
from yoloforge.stages.runner import run_stage
for stage in ("fingerprint", "start", "search", "pretrain", "folds"):
    run_stage(stage)
assert not {"torch", "ray", "mlflow", "matplotlib"} & sys.modules.keys()
"""
    assert run(sys.executable, "-c", script, cwd=tmp_path).stdout.count(" is off ") == 2
