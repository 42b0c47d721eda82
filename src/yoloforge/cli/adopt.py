"""`yoloforge adopt`, which writes a trial of the search into params.yaml."""

from yoloforge.config.loading import search_inputs, with_settings
from yoloforge.config.search_space import settings_of
from yoloforge.errors import YoloforgeError, few, listing
from yoloforge.project.paths import Project
from yoloforge.project.scaffold import params_with
from yoloforge.project.search_summary import read_search_summary
from yoloforge.utils import console
from yoloforge.utils.files import write_bytes, write_json


def adopt(number: int | None) -> None:
    """Write trial `number`, or else the winner, into params.yaml, and switch the search off."""
    project = Project()
    if not project.search_summary.exists():
        raise YoloforgeError(
            "there is no search to adopt from; raise search.trials in params.yaml, and run "
            "`dvc repro search`"
        )
    search = read_search_summary(project.search_summary)
    trials = {trial["trial"]: trial for trial in search["trials"]}
    then = search["inputs"]
    now = search_inputs(project.params)
    if project.params.search.trials and then != now:
        keys = sorted({key for key, _ in then.items() ^ now.items()})
        raise YoloforgeError(f"{few(keys)} changed after the search; run `dvc repro search` first")
    if number is None:
        (number,) = (n for n, trial in trials.items() if trial["status"] == "winner")
    if number not in trials:
        raise YoloforgeError(f"there is no trial {number}; they go from 0 to {max(trials)}")
    trial = trials[number]
    if trial["failure"]:
        raise YoloforgeError(f"trial {number} failed ({trial['failure']}); adopt another")
    if trial["status"] == "stopped":
        console.warn(f"trial {number} was stopped at epoch {trial['epochs']}, behind others")

    settings = settings_of(trial)
    # This raises if the trial conflicts with settings that were edited after the search.
    with_settings(project.params, settings, f"{project.params_file} with trial {number}")
    settings["search.trials"] = 0
    write_json(project.adopted_search, search)
    text, _ = params_with(settings, project.params_file)
    write_bytes(project.params_file, text.encode())
    lines = [f"{key}: {console.setting_text(value)}" for key, value in settings.items()]
    console.say(f"Wrote trial {number} into {project.params_file}:{listing(lines, len(lines))}")
    console.say(
        f"Search is off now, and its results are kept in {project.adopted_search}. Next: dvc repro"
    )
