"""The trials of a search: the baseline, then seeded draws, all distinct and within budget."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, reduce
from typing import NamedTuple

from yoloforge.config.loading import with_settings
from yoloforge.config.schema import COSTS, Params
from yoloforge.config.search_space import draws, other_axes
from yoloforge.errors import ParamsError, listing
from yoloforge.models.cost import cost_of
from yoloforge.models.families.registry import arch_of
from yoloforge.models.network import build_meta_model
from yoloforge.models.spec import ModelSpec
from yoloforge.search.trial import Trial
from yoloforge.training.job import Job
from yoloforge.utils import console


@dataclass
class TrialSet:
    """The trials that a search will run, and the counts of the draws that it passed over."""

    trials: list[Trial] = field(default_factory=list)
    baseline_costs: dict[str, float] = field(default_factory=dict)
    """The baseline's costs, which are known even where it is over budget and so is no trial."""
    over_budget: int = 0
    """How many draws were over a budget."""
    conflicts: Counter[str] = field(default_factory=Counter)
    """How many draws could not be trained, for each reason."""


class _Draw(NamedTuple):
    params: Params
    job: Job
    is_baseline: bool


class _Overshoot(NamedTuple):
    """How far a draw is over one budget."""

    is_untimed: bool
    """Whether its latency is unknown, so that it may be further over than it seems."""
    ratio: float
    cost_name: str
    spec: ModelSpec


def propose(
    params: Params, job_for: Callable[[Params], Job], latency_ms: Callable[[ModelSpec], float]
) -> TrialSet:
    """Choose a search's trials. Raising `search.trials` keeps the earlier ones, and adds more."""
    proposal = TrialSet()
    budgets = params.search.budgets
    overshoots: list[_Overshoot] = []
    others = other_axes(params.search.others)
    latency_ms = cache(latency_ms)
    distinct = _distinct(params, job_for, proposal.conflicts)
    with console.ProgressBar("Choosing trial", params.search.trials) as bar:
        for chosen, job, is_baseline in _near_the_budget_first(distinct, budgets):
            bar.show(len(proposal.trials))
            costs = dict(counted_costs(job.spec))
            if "latency_ms" in budgets and (is_baseline or not _exceeded(costs, budgets)):
                costs["latency_ms"] = latency_ms(job.spec)
            if is_baseline:
                proposal.baseline_costs = costs
            if over := _exceeded(costs, budgets):
                is_untimed = "latency_ms" not in costs
                ratio, name = max((costs[name] / budgets[name], name) for name in over)
                overshoots.append(_Overshoot(is_untimed, ratio, name, job.spec))
                proposal.over_budget += 1
                continue
            values = {key: _value(chosen, key) for key in others}
            proposal.trials.append(Trial(len(proposal.trials), job, values, costs, is_baseline))
            if len(proposal.trials) == params.search.trials:
                break

    if not proposal.trials:
        _, ratio, name, spec = min(overshoots, key=lambda each: (each.is_untimed, each.ratio))
        raise ParamsError(
            f"no shape fits search.max_{name} of {budgets[name]:,}; the cheapest ({spec.shape}) "
            f"takes {round(ratio * budgets[name], 4):,.10g} {COSTS[name]}. Raise the budget, or "
            f"search smaller shapes{listing([f'Passed over: {why}' for why in proposal.conflicts])}"
        )
    return proposal


def _distinct(
    params: Params, job_for: Callable[[Params], Job], conflicts: Counter[str]
) -> Iterator[_Draw]:
    """Yield the baseline and then each draw that trains differently, and count `conflicts`."""
    baseline = job_for(params)
    yield _Draw(params, baseline, is_baseline=True)
    seen = {_identity(baseline)}
    for settings in draws(params):
        try:
            chosen = with_settings(params, settings, "a draw")
            job = job_for(chosen)
        except ParamsError as error:
            conflicts[str(error).splitlines()[-1].strip()] += 1
            continue
        if (identity := _identity(job)) not in seen:
            seen.add(identity)
            yield _Draw(chosen, job, is_baseline=False)


def _near_the_budget_first(drawn: Iterable[_Draw], budgets: dict[str, float]) -> Iterator[_Draw]:
    """Yield the draws, but last those that use less than half of every counted budget.

    The best model for a budget seldom leaves half of it unused. Latency is too slow to measure for
    every draw, so it plays no part here.
    """
    later = []
    for draw in drawn:
        costs = counted_costs(draw.job.spec)
        shares = [costs[name] / limit for name, limit in budgets.items() if name in costs]
        if draw.is_baseline or max(shares, default=1) >= 0.5:
            yield draw
        else:
            later.append(draw)
    yield from later


@cache
def counted_costs(spec: ModelSpec) -> dict[str, float]:
    """Return the costs that need no measurement: GFLOPs, and parameters once exported."""
    cost = cost_of(spec)
    return {"gflops": round(cost.gflops, 4), "parameters": cost.deploy_parameters}


def _exceeded(costs: dict[str, float], budgets: dict[str, float]) -> list[str]:
    return [name for name, limit in budgets.items() if costs.get(name, 0) > limit]


def _value(params: Params, key: str) -> object:
    """Return the value of the setting with this dotted key."""
    if key == "train.loss.assigner":
        # The default goes by its name, or a plot would show it as one more assigner.
        return params.train.loss.assigner_for(params.model.head)
    return reduce(getattr, key.split("."), params)


def _identity(job: Job) -> object:
    """Return a key that is equal for jobs that train alike.

    Their settings may round to one network, spell out a default, or have no effect.
    """
    spec = job.spec
    train = job.params
    reads_one_group = spec.partial_aux and spec.aux and getattr(arch_of(spec), "e_elan", False)
    network = spec.name, spec.backbone, spec.resolution, reads_one_group, _layers(spec)
    assigner = train.loss.assigner_for(spec.head)
    loss = replace(train.loss, assigner=assigner, aux=train.loss.aux if spec.aux else 0)
    factor = train.pretrained_lr_factor if job.start else 0
    return network, replace(train, loss=loss, pretrained_lr_factor=factor)


@cache
def _layers(spec: ModelSpec) -> str:
    return repr(build_meta_model(spec))
