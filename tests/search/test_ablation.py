from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats
from support import easy_dataset, load, run, runs_of, small_spec, write, yoloforge

from yoloforge.config.schema import Params
from yoloforge.errors import ParamsError
from yoloforge.search.ablation.plan import Variant, read_plan
from yoloforge.search.ablation.results import Outcome, summary
from yoloforge.search.ablation.statistics import difference, mean_of
from yoloforge.training.checkpoint import Epoch


@pytest.mark.parametrize("seed", range(5))
def test_intervals_agree_with_scipys_tests(seed):
    rng = np.random.default_rng(seed)
    ours, theirs = rng.normal(0.55, 0.01, 3).tolist(), rng.normal(0.5, 0.03, 3).tolist()
    welch = stats.ttest_ind(ours, theirs, equal_var=False)
    for found, test in (
        (difference(ours, theirs), welch),
        (mean_of(ours), stats.ttest_1samp(ours, 0)),
    ):
        interval = found.mean - found.margin, found.mean + found.margin
        assert interval == pytest.approx(tuple(test.confidence_interval()), abs=2e-6)
        assert found.excludes_zero == (test.pvalue < 0.05)


@pytest.mark.parametrize(
    ("aps", "verdict"),
    [([0.6, 0.61, 0.62], "better"), ([0.5, 0.52, 0.55], "within noise"), ([0, 0, 0], "worse")],
)
def test_verdicts(aps, verdict):
    def outcomes(values):
        blank, job = dict.fromkeys(Epoch.__annotations__, 0), SimpleNamespace(spec=small_spec())
        return [Outcome(job, [Epoch(**blank | {"val_ap": ap})], {}, 1) for ap in values]

    row = summary(Variant("idea", {}, Params()), outcomes(aps), outcomes([0.5, 0.51, 0.52]))
    assert row["ap"]["verdict"] == verdict


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "should hold `variants`"),
        ("variants: [a, b]", "should hold `variants`"),
        ("seed: 3\nvariants: {a: {train.lr: 1}}", "should hold `variants`"),
        ("seeds: 1\nvariants: {a: {train.lr: 1}}", "a count from 2"),
        ("variants: {a: train.lr=1}", "variant 'a' should hold settings"),
        ("variants: {a: {model.axu: true}}", r"(?s)variant 'a'.*did you mean model\.aux"),
        ("variants: {a: {train: {loss: {assigner: fcos}}}}", "cannot learn from fcos"),
        ("variants: {a: {seed: 4}}", "sets seed, but variants share"),
        ("variants: {a: {model.aux: false}}", "is the same as params.yaml"),
        ("variants: {baseline: {train.lr: 1}}", "is always trained"),
    ],
)
def test_a_mistake_in_the_file_names_the_cause(tmp_path, text, message):
    with pytest.raises(ParamsError, match=message):
        read_plan(write(tmp_path / "variants.yaml", text), Params())


def test_variants_are_trained_compared_and_logged(tmp_path):
    data, project = (
        easy_dataset(tmp_path / "data", {"train": 16, "val": 6, "test": 2}),
        tmp_path / "p",
    )
    settings = (
        "model={name: yolov7-tiny, anchor_free: true, aux: false, depth: 0.5, width: 0.125}",
        "model.resolution=64",
        "train.epochs=60",
        "train.augment={mosaic: 0, mixup: 0, zoom: 0}",
        "evaluate.resolutions=[96]",
    )
    yoloforge("init", project, "--data", data, *(f"--set={s}" for s in settings))
    variants = {
        "$^$ stuck": {"train.lr": 1e-9, "train.epochs": 2, "pretrain.epochs": 1},
        "twin": {"model.partial_aux": False},  # which changes nothing without E-ELAN
    }
    write(project / "ideas.yaml", {"seeds": 3, "variants": variants})
    done = run("yoloforge", "ablate", "ideas.yaml", cwd=project)
    assert "worse" in done.stdout and "its settings are idle" in done.stderr

    baseline, stuck, twin = load(project / "reports/ablations/ideas.json")["variants"]
    assert (
        len(set(baseline["ap"]["by_seed"])) == 3
        and baseline["ap"]["by_seed"] == twin["ap"]["by_seed"]
    )
    assert (stuck["ap"]["verdict"], twin["ap"]["verdict"]) == ("worse", "no change")
    assert baseline["ap_at"]["96"]["by_seed"] != baseline["ap"]["by_seed"]
    assert baseline["seconds"] > 0 and baseline["gflops"] == stuck["gflops"] > 0

    client, runs = runs_of(project)
    logged = {r.info.run_name: r for r in runs}
    parent, trial = logged["ablation ideas"], logged["twin, seed 2"]
    assert len(runs) == 10 and trial.data.tags["mlflow.parentRunId"] == parent.info.run_id
    assert trial.data.metrics["val_ap"] == twin["ap"]["by_seed"][2]
    assert (trial.data.params["seed"], trial.data.params["model.partial_aux"]) == ("2", "False")
    assert "ideas.png" in [artifact.path for artifact in client.list_artifacts(parent.info.run_id)]
