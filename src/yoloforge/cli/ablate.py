"""`yoloforge ablate`, which trains named variants of a project and compares them."""

from pathlib import Path

from yoloforge.cli.stages import bring_up_to_date
from yoloforge.project.paths import Project
from yoloforge.search.ablation.plan import read_plan
from yoloforge.search.ablation.record import ApRecord, VariantRecord
from yoloforge.utils import console
from yoloforge.utils.files import write_bytes, write_json


def ablate(file: Path) -> None:
    """Train the variants that `file` names, and print, save and log their comparison."""
    project = Project()
    plan = read_plan(file, project.params)
    bring_up_to_date("anchors")

    # Imported here, so that a mistake in the file is reported before PyTorch and Ray have loaded.
    from yoloforge.integrations.mlflow.outbox import sending
    from yoloforge.report.plots import ablation_plot
    from yoloforge.search.ablation.results import ablation_record
    from yoloforge.search.ablation.tracking import log_ablation
    from yoloforge.search.ablation.trials import train_variants

    console.say(
        f"Training params.yaml and {len(plan.variants) - 1} variants, "
        f"with {len(plan.seeds)} seeds each, on Ray Tune."
    )
    outcomes = train_variants(project, plan)
    record = ablation_record(plan, outcomes)
    table = project.ablations / f"{file.stem}.json"
    plot = project.ablations / f"{file.stem}.png"
    write_json(table, record)
    write_bytes(plot, ablation_plot(record["variants"]))
    with sending(project, announce=False):
        log_ablation(project, file.stem, plan, outcomes, [file, table, plot])
    _show(record["variants"])
    console.say(
        f"The figures are in {table}, the plot in {plot}, and each trial in `yoloforge runs`."
    )


def _cells(ap: ApRecord) -> list[str]:
    """Return a score, its difference from the baseline and the verdict, as table cells."""
    score = f"{ap['mean']:.3f} ± {ap['margin']:.3f}"
    if "difference" not in ap:
        return [score, "", ""]
    gap = ap["difference"]
    return [score, f"{gap['mean']:+.3f} ± {gap['margin']:.3f}", ap["verdict"]]


def _show(rows: list[VariantRecord]) -> None:
    console.table(
        ["variant", "val AP", "difference", "", "GFLOPs", "CPU s"],
        [(row["name"], *_cells(row["ap"]), row["gflops"], round(row["seconds"])) for row in rows],
    )
    for side in rows[0]["ap_at"]:
        console.say("")
        header = ["variant", f"val AP at {side} px", "difference", ""]
        console.table(header, [(row["name"], *_cells(row["ap_at"][side])) for row in rows])
    if any(row["ap"].get("verdict") == "no change" for row in rows):
        console.warn(
            "a variant with no change trained exactly as the baseline: its settings are idle"
        )
    console.say(
        "\n± is a 95% interval over seeds. A difference whose interval holds 0 is within noise."
    )
