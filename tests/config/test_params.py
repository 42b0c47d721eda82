import ast
import inspect
import re
import sys
from dataclasses import asdict
from itertools import pairwise

import pytest
from support import REPOSITORY, run, write

from yoloforge.config import schema
from yoloforge.config.loading import flatten, load_params, parse_assignments
from yoloforge.config.schema import Params
from yoloforge.errors import YoloforgeError
from yoloforge.utils.yaml_files import read_yaml

SETTINGS = dict(flatten(asdict(Params())))


def undocumented_fields(source):
    """Return the fields of the classes in `source` that no docstring follows."""
    classes = [node for node in ast.parse(source).body if isinstance(node, ast.ClassDef)]
    return [
        f"{section.name}.{node.target.id}"
        for section in classes
        for node, following in pairwise([*section.body, None])
        if isinstance(node, ast.AnnAssign) and not isinstance(following, ast.Expr)
    ]


def test_the_schema_the_template_and_the_docs_describe_every_setting():
    assert undocumented_fields("class A:\n a: int\n b: int\n 'B.'\n c: int") == ["A.a", "A.c"]
    assert undocumented_fields(inspect.getsource(schema)) == []
    assert dict(flatten(read_yaml(REPOSITORY / "params.yaml"))).keys() == SETTINGS.keys()
    documented = re.findall(
        r"(?m)^\| `([a-z_.\d]+)` \|",
        (REPOSITORY / "docs/params.md").read_text().partition("\n## ")[0],
    )
    assert sorted(documented) == sorted(SETTINGS)


def test_pydantic_is_not_loaded_until_settings_are_checked():
    code = "import sys, yoloforge.config.loading; assert 'pydantic' not in sys.modules"
    run(sys.executable, "-c", code, cwd=REPOSITORY)


def test_the_template_has_the_default_recipe():
    train = load_params(REPOSITORY / "params.yaml").train
    default = Params().train
    assert (train.lr, train.augment, train.loss) == (default.lr, default.augment, default.loss)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "train: {epocs: 3}",
            r"train\.epocs: there is no such setting; did you mean train\.epochs",
        ),
        ("trian: {epochs: 3}", "trian: there is no such setting; did you mean train"),
        ("train: {augment: {mosiac: 1}}", r"did you mean train\.augment\.mosaic"),
        ("train: {epochs: many}", r"train\.epochs: is 'many', but should be a valid integer"),
        ("train: {epochs: 0, lr: -1}", r"(?s)train\.epochs: is 0.*train\.lr: is -1"),
        ("data: {group: '(clip'}", "group is not a regular expression"),
        ("data: {classes: [cat]}", r"data\.classes: is \['cat'\], but should be \{key: value\}"),
        ("data: {classes: {cat: ''}}", "write null to leave a class out"),
        ("inspect: {folds: 1}", "one fold leaves nothing"),
        ("train: {batch: 8, workers: 2, accumulate: 3}", "4 images do not divide into 3 passes"),
        ("cluster: {address: 'head:6379'}", "address and storage go together"),
        ("cluster: {address: 'ray://head:1', storage: /s}", "host and port"),
        ("cluster: {address: 'head:1', storage: 's3://me:hunter2@b'}", r"environment$"),
        ("train: {lr: .nan}", r"train\.lr"),
        ("train: {batch: 9, workers: 2}", r"multiple of train\.workers"),
        ("model: {resolution: 250}", r"model\.resolution: is 250, but should be a multiple of 32"),
        ("model: {name: yolov9}", "should be 'yolov7-tiny', 'yolov7', .* or 'yolox-m'"),
        ("model: {name: yolov7-w6, resolution: 160}", "yolov7-w6 takes multiples of 64"),
        (
            "model: {name: yolov7-e6}\nsearch: {trials: 2, resolution: [96]}",
            "search.resolution: is 96",
        ),
        ("evaluate: {resolutions: [100]}", "evaluate.resolutions: is 100"),
        ("model: {name: yolov2, compound: 2}", "no concatenating block"),
        ("model: {name: yolov2, backbone: resnet18}", "set it to null for yolov2"),
        ("model: {name: yolov2}\ntrain: {loss: {assigner: simota}}", "one of best-anchor"),
        ("train: {loss: {assigner: fcos}}", "cannot learn from fcos; set model.anchor_free: true"),
        (
            "model: {anchor_free: true}\ntrain: {loss: {assigner: static}}",
            "task-aligned, fcos, atss",
        ),
        ("model: {anchor_free: true}\ntrain: {loss: {objectness: 2}}", "has no objectness"),
        ("model: {anchor_free: true}\nanchors: {method: stock}", "has no anchors"),
        ("model: {weights: a.pt}\npretrain: {epochs: 1}", "pretrain.epochs: would change"),
        (
            "model: {name: yolov7-w6, resolution: 64}\ntrain: {batch: 1}",
            "two images in each pass",
        ),
        ("train: {freeze: [backbone]}", "at their random start"),
        ("model: {resolution: 64}\ntrain: {augment: {multi_scale: 0.2}}", "would never change"),
        ("search: {resolution: [128, 100]}", r"search\.resolution: is 100"),
        ("search: {width: 0.5}", r"search\.width: is 0\.5, but should be a list"),
        ("search: {width: []}", r"search\.width"),
        ("search: {compound_steps: [1, 1e9]}", "go from -16 to 16"),
        ("search: {compound_steps: [16]}", r"search\.compound_steps: a scaled depth: is \d"),
        ("search: {others: {train.rl: [1]}}", r"search\.others: .*did you mean train\.lr"),
        ("search: {others: {train: {lr: [1, -1]}}}", r"search\.others: train\.lr: is -1"),
        ("search: {others: {train.lr: 0.1}}", r"should be a \[list\], or a range"),
        ("search: {others: {train.lr: {min: 1, max: 2}}}", r"train\.lr: is .*just `from` and `to`"),
        ("search: {others: {train.lr: {from: 2, to: 1}}}", "from a lower number"),
        ("search: {others: {train.batch: {from: 2, to: 8}}}", "takes no fractions"),
        ("search: {others: {model.width: [1]}}", r"use search\.width"),
        ("search: {others: {seed: [1], train.epochs: [1]}}", r"(?s)seed: is the same.*epochs: is"),
        ("search: {others: {lr: [1]}}", r"did you mean train\.lr"),
        ("search: {train.lr: [1]}", r"move it under search\.others"),
        ("model: yolov7", "model: is 'yolov7', but should hold"),
        ("seed: 1\nseed: 2", r"params\.yaml:2: .*duplicate key"),
        ("model:\n\twidth: 1", r"params\.yaml:2: not valid YAML"),
        ("seed: !!python/object/apply:os.getpid []", "not valid YAML"),
    ],
)
def test_a_mistyped_param_names_the_cause(tmp_path, text, message):
    with pytest.raises(YoloforgeError, match=message):
        load_params(write(tmp_path / "params.yaml", text))


def test_params_are_accepted_as_people_type_them(tmp_path):
    lines = (
        "\ufefftrain:",
        "  lr: 1e-3",
        "  epochs: '5'",
        "model: {aux: yes}",
        "data: {source: 2024, format: COCO}",
    )
    text = "\r\n".join(lines)
    params = load_params(write(tmp_path / "params.yaml", text))
    assert (params.train.lr, params.train.epochs, params.model.aux) == (0.001, 5, True)
    assert (params.data.source, params.data.format) == ("2024", "coco")


def test_a_class_name_with_a_dot_is_no_section():
    assert parse_assignments(["data={classes: {no. 1: a}}"]) == {"data.classes": {"no. 1": "a"}}


def test_a_section_that_is_set_twice_keeps_both():
    settings = parse_assignments(["train={lr: 1, epochs: 2}", "train={epochs: 3}"])
    assert settings == {"train.lr": 1, "train.epochs": 3}
