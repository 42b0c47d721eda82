"""A finished search as one document, for the terminal, the plots, the report and MLflow."""

from dataclasses import asdict

from yoloforge.config.loading import search_inputs
from yoloforge.config.schema import COSTS, Params, SearchParams
from yoloforge.project.search_summary import FORMAT, SearchSummary
from yoloforge.search.candidates import TrialSet
from yoloforge.search.result import SearchResult
from yoloforge.utils.console import setting_text


def summary(trial_set: TrialSet, result: SearchResult, settings: Params) -> SearchSummary:
    """Return the record of a finished search."""
    first = trial_set.trials[0]
    params = settings.search
    return {
        "format": FORMAT,
        "inputs": search_inputs(settings),
        "searched": ["depth", "width", "resolution", *first.others],
        "costs": {name: COSTS[name] for name in first.costs},
        "cost": params.cost,
        "budget": params.budgets.get(params.cost),
        "baseline_cost": trial_set.baseline_costs[params.cost],
        "noise": result.noise,
        "conclusions": _conclusions(trial_set, result, params),
        "trials": [
            result.row(trial)
            | {"failure": trial.failure, "history": [asdict(epoch) for epoch in trial.history]}
            for trial in trial_set.trials
        ],
    }


def _conclusions(trial_set: TrialSet, result: SearchResult, params: SearchParams) -> list[str]:
    """Say which trial won, how it compares with the best and the baseline, and which failed."""
    winner = result.winner
    best = result.front[-1]
    first = trial_set.trials[0]

    def cost(costs: dict[str, float]) -> str:
        return f"{costs[params.cost]:,} {COSTS[params.cost]}"

    others = "".join(f", {key} {setting_text(value)}" for key, value in winner.others.items())
    lines = [
        f"Trial {winner.number} wins, with val AP {winner.ap:.3f} for {cost(winner.costs)}: "
        f"{winner.job.spec.shape}{others}."
    ]
    if best is not winner:
        lines.append(
            f"Trial {best.number} scores {best.ap:.3f} for {cost(best.costs)}, but its lead is "
            f"within noise, which is about {result.noise:.3f}."
        )
    if not first.is_baseline:
        lines.append("The baseline, which params.yaml had, is over budget.")
    elif first is winner:
        lines.append("The winner is the baseline, which params.yaml had.")
    elif first.is_finished:
        lines.append(
            f"The baseline, which params.yaml had, scores {first.ap:.3f} for {cost(first.costs)}."
        )
    return lines + [f"Trial {t.number} failed: {t.failure}" for t in trial_set.trials if t.failure]
