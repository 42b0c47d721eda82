"""The trials of a search: the baseline, then seeded draws, all distinct and within budget."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, reduce
from typing import NamedTuple

from yoloforge.config.loading import changed
from yoloforge.config.schema import COSTS, Params
from yoloforge.config.search_space import draws, other_axes
from yoloforge.errors import ParamsError, listing
from yoloforge.models.cost import cost_of
from yoloforge.models.network import build_meta_model
from yoloforge.models.spec import ModelSpec
from yoloforge.search.trial import Trial
from yoloforge.training.job import Job
from yoloforge.utils import console


@dataclass
class TrialSet:
    trials: list[Trial] = field(default_factory=list)
    baseline_costs: dict[str, float] = field(default_factory=dict)
    """Known even where the baseline is over budget, and so is no trial."""
    over_budget: int = 0
    conflicts: Counter[str] = field(default_factory=Counter)
    """How many draws could not be trained, for each reason."""


class _Draw(NamedTuple):
    params: Params
    job: Job
    is_baseline: bool


def propose(
    params: Params, job_for: Callable[[Params], Job], latency_ms: Callable[[ModelSpec], float]
) -> TrialSet:
    """More `search.trials` add to the same trials."""
    found, budgets, overshoots = TrialSet(), params.search.budgets, []
    others, latency_ms = other_axes(params.search.others), cache(latency_ms)
    distinct = _distinct(params, job_for, found.conflicts)
    with console.ProgressBar("Choosing trial", params.search.trials) as bar:
        for chosen, job, is_baseline in _near_the_budget_first(distinct, budgets):
            bar.show(len(found.trials))
            costs = dict(counted_costs(job.spec))
            if "latency_ms" in budgets and (is_baseline or not _over(costs, budgets)):
                costs["latency_ms"] = latency_ms(job.spec)
            if is_baseline:
                found.baseline_costs = costs
            if over := _over(costs, budgets):
                is_untimed = "latency_ms" not in costs  # so it may be further over than it seems
                overshoots.append(
                    max((is_untimed, costs[n] / budgets[n], n, job.spec) for n in over)
                )
                found.over_budget += 1
                continue
            values = {key: _value(chosen, key) for key in others}
            found.trials.append(Trial(len(found.trials), job, values, costs, is_baseline))
            if len(found.trials) == params.search.trials:
                break

    if not found.trials:
        _, ratio, name, spec = min(overshoots, key=lambda overshoot: overshoot[:2])
        raise ParamsError(
            f"no shape fits search.max_{name} of {budgets[name]:,}; the cheapest ({spec.shape}) "
            f"takes {round(ratio * budgets[name], 4):,.10g} {COSTS[name]}. Raise the budget, or "
            f"search smaller shapes{listing([f'Passed over: {why}' for why in found.conflicts])}"
        )
    return found


def _distinct(
    params: Params, job_for: Callable[[Params], Job], conflicts: Counter[str]
) -> Iterator[_Draw]:
    baseline = job_for(params)
    yield _Draw(params, baseline, is_baseline=True)
    seen = {_identity(baseline)}
    for settings in draws(params):
        try:
            job = job_for(chosen := changed(params, settings, "a draw"))
        except ParamsError as error:
            conflicts[str(error).splitlines()[-1].strip()] += 1
            continue
        if (identity := _identity(job)) not in seen:
            seen.add(identity)
            yield _Draw(chosen, job, is_baseline=False)


def _near_the_budget_first(drawn: Iterable[_Draw], budgets: dict[str, float]) -> Iterator[_Draw]:
    """The best model for a budget seldom leaves half of it unused. Latency is too dear to ask."""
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
    cost = cost_of(spec)
    return {"gflops": round(cost.gflops, 4), "parameters": cost.deploy_parameters}


def _over(costs: dict[str, float], budgets: dict[str, float]) -> list[str]:
    return [name for name, limit in budgets.items() if costs.get(name, 0) > limit]


def _value(params: Params, key: str) -> object:
    if key == "train.loss.assigner":  # by name, or a plot would show the default as another
        return params.train.loss.assigner_for(params.model.head)
    return reduce(getattr, key.split("."), params)


def _identity(job: Job) -> object:
    """Equal for settings that round to one network, spell out a default, or have no effect."""
    spec, train = job.spec, job.params
    reads_one_group = spec.partial_aux and spec.aux and getattr(spec.arch, "e_elan", False)
    network = spec.name, spec.backbone, spec.resolution, reads_one_group, _layers(spec)
    assigner = train.loss.assigner_for(spec.head)
    loss = replace(train.loss, assigner=assigner, aux=train.loss.aux * spec.aux)
    factor = train.pretrained_lr_factor * bool(job.start)
    return network, replace(train, loss=loss, pretrained_lr_factor=factor)


@cache
def _layers(spec: ModelSpec) -> str:
    return repr(build_meta_model(spec))
