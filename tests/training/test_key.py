"""A training is repeated only when something that decides its weights has changed."""

import shutil
import sys
from dataclasses import replace

import pytest
from support import REPOSITORY, easy_dataset, ingest, make_job, run, small_spec, write

from yoloforge.training.init_weights import StartingWeights

PRINT_KEYS = """
from yoloforge.training.key import code_key
print(*(code_key("yoloforge.training.loop", "yolov7", uses_timm=t) for t in (False, True)))
"""


@pytest.fixture(scope="module")
def usual_keys():
    return run(sys.executable, "-c", PRINT_KEYS).stdout.split()


@pytest.fixture
def site(tmp_path):
    """A folder that comes first on the path, with a copy of the package."""
    shutil.copytree(REPOSITORY / "src/yoloforge", tmp_path / "yoloforge")
    return tmp_path


def changed_keys(site, usual_keys):
    keys = run(sys.executable, "-c", PRINT_KEYS, env={"PYTHONPATH": str(site)}).stdout.split()
    return [key != usual for key, usual in zip(keys, usual_keys, strict=True)]


def upgrade(site, library):
    write(site / f"{library}-99.dist-info/METADATA", f"Name: {library}\nVersion: 99\n")


def test_docstrings_plumbing_other_families_and_other_libraries_leave_the_key(site, usual_keys):
    for file in site.rglob("*.py"):
        text = file.read_text().replace('."""', '. Edited."""').replace("\ndef ", "\n# New.\ndef ")
        write(file, text)
    plumbing = ("utils/console", "config/schema", "report/plots", "integrations/ray/workers")
    for name in (*plumbing, "models/families/yolov2", "models/losses/yolov2"):
        with (site / f"yoloforge/{name}.py").open("a") as file:
            file.write("EDITED = True\n")
    for library in ("psutil", "matplotlib", "ray", "mlflow", "scipy", "safetensors", "joblib"):
        upgrade(site, library)
    assert changed_keys(site, usual_keys) == [False, False]


@pytest.mark.parametrize(
    "module",
    ["models/losses/yolov7", "training/loader/augment", "structures/window", "data/images"],
)
def test_code_that_decides_the_weights_changes_the_key(site, usual_keys, module):
    with (site / f"yoloforge/{module}.py").open("a") as file:
        file.write("EDITED = True\n")
    assert changed_keys(site, usual_keys) == [True, True]


@pytest.mark.parametrize(("library", "without_backbone"), [("torch", True), ("timm", False)])
def test_a_library_changes_the_key_where_it_computes(site, usual_keys, library, without_backbone):
    upgrade(site, library)
    assert changed_keys(site, usual_keys) == [without_backbone, True]


def test_names_leave_the_key_and_a_box_or_a_pixel_changes_it(tmp_path):
    def key(name, names=("a", "b"), edit=lambda source: None):
        source = easy_dataset(tmp_path / name, {"train": 4, "val": 2, "test": 2}, names)
        edit(source)
        return make_job(ingest(source, tmp_path / f"{name}.ingested"), tmp_path).key

    def swap_class(split):
        def edit(source):
            label = source / f"labels/{split}/{split}0.txt"
            text = label.read_text()
            write(label, str(1 - int(text[0])) + text[1:])

        return edit

    def repaint(source):
        with (source / "images/train/train0.png").open("ab") as file:
            file.write(b"\0")

    usual = key("usual")
    assert key("renamed", names=("z", "b")) == key("test", edit=swap_class("test")) == usual
    others = [key(split, edit=swap_class(split)) for split in ("train", "val")]
    assert len({usual, *others, key("pixel", edit=repaint)}) == 4


def test_a_name_counts_where_it_picks_a_pretrained_class(easy, tmp_path):
    job = make_job(easy, tmp_path)
    start = StartingWeights(tmp_path, "hash", replace(small_spec(), classes=("red", "blue")))

    def key(*classes):
        return replace(job, start=start, spec=replace(job.spec, classes=classes)).key

    assert key("red", "green") == key("Red", "lime") != key("rose", "green")
