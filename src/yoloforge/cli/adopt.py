"""`adopt`."""

from yoloforge import console
from yoloforge.errors import YoloforgeError, listing
from yoloforge.files import read_json, write_bytes
from yoloforge.params import changed
from yoloforge.project import Project
from yoloforge.scaffold import params_with
from yoloforge.space import settings_of


def adopt(number: int | None) -> None:
    project = Project()
    if not project.search_summary.exists():
        raise YoloforgeError(
            "there is no search to adopt from; raise search.trials in params.yaml, and run "
            "`dvc repro search`"
        )
    trials = {trial["trial"]: trial for trial in read_json(project.search_summary)["trials"]}
    number = read_json(project.best_trial)["trial"] if number is None else number
    if not (trial := trials.get(number)):
        raise YoloforgeError(f"there is no trial {number}; {project.search_table} lists them")
    if trial["failure"]:
        raise YoloforgeError(f"trial {number} failed ({trial['failure']}); adopt another")
    if trial["status"] == "stopped":
        console.warn(f"trial {number} was stopped at epoch {trial['epochs']}, behind others")

    settings = settings_of(trial)
    changed(project.params, settings, f"{project.params_file} with trial {number}")
    settings["search.trials"] = 0
    write_bytes(project.params_file, params_with(settings, project.params_file)[0].encode())
    lines = [f"{key}: {console.setting_text(value)}" for key, value in settings.items()]
    console.say(f"Wrote trial {number} into {project.params_file}:{listing(lines, len(lines))}")
    console.say("Search is off now. Next: dvc repro")
