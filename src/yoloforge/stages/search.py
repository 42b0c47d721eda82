"""Short trainings of many candidates -> the settings that `train` trains with."""

import json
from dataclasses import asdict

from yoloforge.config.loading import search_inputs
from yoloforge.config.search_space import settings_of
from yoloforge.project.paths import Project
from yoloforge.project.search_summary import SearchSummary, read_search_summary
from yoloforge.utils import console
from yoloforge.utils.files import write_bytes, write_csv, write_json


def run(project: Project) -> None:
    if not project.params.search.trials:
        _pass_through(project)
        return
    # Imported here, so that a stage that is off loads neither PyTorch nor matplotlib.
    from yoloforge.report.search_section import trials_table
    from yoloforge.search.running import run_search

    rows, search = run_search(project)
    write_csv(project.search_table, rows)
    write_json(project.best_trial, next(row for row in rows if row["status"] == "winner"))
    _write_summary(project, search)
    console.table(*trials_table(search))
    console.say("\n".join(search["conclusions"]))
    console.say(
        f"The plots are in {project.front_plot.parent}. `yoloforge adopt` writes the winner into "
        "params.yaml, and switches search off."
    )


def _pass_through(project: Project) -> None:
    """Make params.yaml's shape the winner, and keep any search that it was adopted from."""
    shape = project.params.model.shape
    row = {"trial": 0, **asdict(shape), "epochs": 0, "ap": None, "status": "winner"}
    write_csv(project.search_table, [row])
    write_json(project.best_trial, row)
    if project.adopted_search.exists():
        search = read_search_summary(project.adopted_search)
        inputs = search_inputs(project.params)
        tried = (settings_of(trial).items() for trial in search["trials"])
        if any(all(inputs[key] == json.dumps(value) for key, value in one) for one in tried):
            _write_summary(project, search)
    console.say(f"Search is off (search.trials is 0), so the model keeps {shape}.")


def _write_summary(project: Project, search: SearchSummary) -> None:
    from yoloforge.report.search_section import front_plot, settings_plot

    write_json(project.search_summary, search)
    write_bytes(project.front_plot, front_plot(search))
    write_bytes(project.settings_plot, settings_plot(search))
