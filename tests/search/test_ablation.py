from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats
from support import easy_dataset, load, run, runs_of, small_spec, write, yoloforge

from yoloforge.config.schema import Params
from yoloforge.errors import ParamsError
from yoloforge.search.ablation.plan import Variant, read_plan
from yoloforge.search.ablation.results import Outcome, summarise_variant
from yoloforge.search.ablation.statistics import Estimate, difference, mean_of
from yoloforge.training.checkpoint import Epoch


def textbook_margin(*samples):
    """Return the 95% margin by the Welch-Satterthwaite formula, which is Student's for one."""
    variances = np.array([np.var(sample, ddof=1) / len(sample) for sample in samples])
    freedoms = np.array([len(sample) - 1 for sample in samples])
    freedom = variances.sum() ** 2 / (variances**2 / freedoms).sum()
    return stats.t.ppf(0.975, freedom) * np.sqrt(variances.sum())


@pytest.mark.parametrize("seed", range(5))
def test_intervals_are_students_and_welchs(seed):
    rng = np.random.default_rng(seed)
    variant = rng.normal(0.55, 0.01, 3).tolist()
    baseline = rng.normal(0.5, 0.03, 3).tolist()
    gap = difference(variant, baseline)
    assert gap.mean == pytest.approx(np.mean(variant) - np.mean(baseline), abs=1e-6)
    assert gap.margin == pytest.approx(textbook_margin(variant, baseline), abs=1e-6)
    assert gap.excludes_zero == (stats.ttest_ind(variant, baseline, equal_var=False).pvalue < 0.05)
    assert mean_of(variant).mean == pytest.approx(np.mean(variant), abs=1e-6)
    assert mean_of(variant).margin == pytest.approx(textbook_margin(variant), abs=1e-6)


@pytest.mark.filterwarnings("error")
def test_scores_that_do_not_vary_add_nothing_to_the_margin():
    varying = [0.5, 0.51, 0.53]
    assert mean_of([0.1] * 3) == Estimate(0.1, 0)
    assert difference([0.0] * 3, [0.0] * 3) == Estimate(0, 0)
    assert difference([0.3] * 3, [0.1] * 3) == Estimate(0.2, 0)
    assert difference([0.1] * 3, varying).margin == mean_of(varying).margin > 0


@pytest.mark.parametrize(
    ("aps", "verdict"),
    [([0.6, 0.61, 0.62], "better"), ([0.5, 0.52, 0.55], "within noise"), ([0, 0, 0], "worse")],
)
def test_a_variant_is_better_or_worse_only_beyond_noise(aps, verdict):
    def outcomes(values):
        blank = dict.fromkeys(Epoch.__annotations__, 0)
        job = SimpleNamespace(spec=small_spec())
        return [Outcome(job, [Epoch(**blank | {"val_ap": ap})], {}, 1) for ap in values]

    row = summarise_variant(
        Variant("idea", {}, Params()), outcomes(aps), outcomes([0.5, 0.51, 0.52])
    )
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
    data = easy_dataset(tmp_path / "data", {"train": 16, "val": 6, "test": 2})
    project = tmp_path / "p"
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
        "twin": {"model.partial_aux": False},  # this changes nothing without E-ELAN
    }
    write(project / "ideas.yaml", {"seeds": 3, "variants": variants})
    done = run("yoloforge", "ablate", "ideas.yaml", cwd=project)
    assert "worse" in done.stdout
    assert "its settings are idle" in done.stderr

    baseline, stuck, twin = load(project / "reports/ablations/ideas.json")["variants"]
    assert len(set(baseline["ap"]["by_seed"])) == 3
    assert baseline["ap"]["by_seed"] == twin["ap"]["by_seed"]
    assert (stuck["ap"]["verdict"], twin["ap"]["verdict"]) == ("worse", "no change")
    assert baseline["ap_at"]["96"]["by_seed"] != baseline["ap"]["by_seed"]
    assert baseline["seconds"] > 0
    assert baseline["gflops"] == stuck["gflops"] > 0

    client, runs = runs_of(project)
    logged = {r.info.run_name: r for r in runs}
    parent = logged["ablation ideas"]
    trial = logged["twin, seed 2"]
    assert len(runs) == 10
    assert trial.data.tags["mlflow.parentRunId"] == parent.info.run_id
    assert trial.data.metrics["val_ap"] == twin["ap"]["by_seed"][2]
    assert (trial.data.params["seed"], trial.data.params["model.partial_aux"]) == ("2", "False")
    assert "ideas.png" in [artifact.path for artifact in client.list_artifacts(parent.info.run_id)]
