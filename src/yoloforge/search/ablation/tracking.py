"""The logging of an ablation to MLflow."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from yoloforge.integrations.mlflow.tracking import describe_settings, tracked
from yoloforge.project.paths import Project
from yoloforge.search.ablation.plan import Plan
from yoloforge.search.ablation.results import Outcome
from yoloforge.utils.files import digest


def log_ablation(
    project: Project, name: str, plan: Plan, outcomes: list[list[Outcome]], files: list[Path]
) -> None:
    """Log one run with the table and the plot, and a child run for each trial."""
    keys = [[outcome.job.key for outcome in row] for row in outcomes]
    description: dict[str, Any] = {
        "key": digest(name, [variant.name for variant in plan.variants], keys),
        "dataset_hash": outcomes[0][0].job.dataset_hash,
        "params": describe_settings(project.params),
    }
    with tracked(project, description, name=f"ablation {name}") as run:
        run.log_files(*files)
        for variant, row in zip(plan.variants, outcomes, strict=True):
            for outcome in row:
                seed = outcome.job.seed
                ap_at = {f"val_ap_at_{side}": ap for side, ap in outcome.ap_at.items()}
                run.log_child(
                    f"{variant.name}, seed {seed}",
                    params=describe_settings(replace(variant.params, seed=seed)),
                    tags={"variant": variant.name},
                    curves=[asdict(epoch) for epoch in outcome.history],
                    results={"seconds": outcome.seconds, **ap_at},
                )
