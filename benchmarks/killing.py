"""Runs `dvc repro` and kills parts of it: for the fault campaign, and for its few kills in CI."""

import os
import re
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from commands import ENVIRONMENT

RAY_VICTIMS = ("worker", "node")
DRIVER_VICTIMS = ("stage", "dvc", "ctrl-c", "everything")
SMALL = {
    "model": {"depth": 0.5, "width": 0.125, "resolution": 64},
    "search": {"trials": 3, "epochs": 12, "width": [0.125], "resolution": [64, 96]},
    "train": {"epochs": 40, "val_every": 5},
    "cluster": {"checkpoint_seconds": 0},
}
"""Settings for a whole pipeline in a minute, with checkpoints in the middle of epochs."""

_COMMAND_PATTERNS = {
    "worker": "ray::(RayTrainWorker|ImplicitFunc)",
    "node": r"\S*/raylet ",
    "stage": r"\S*python\S* pipeline/",
}
_GRACE_S = 30


class Kill(NamedTuple):
    """Which process to kill, and when."""

    victim: str
    stage: str
    after_s: float = 0
    """The delay from the stage's start, or for a part of Ray from the first worker's start."""


class Repro:
    """One `dvc repro`, in a session of its own, by which all its processes are known."""

    def __init__(self, project: Path, prefix: Sequence[str] = (), env: dict = ENVIRONMENT) -> None:
        self._log = project.with_suffix(".log")
        with self._log.open("a") as log:
            self._offset = log.tell()
            self.dvc = subprocess.Popen(
                [*prefix, "env", "--default-signal=INT", "dvc", "repro"],
                cwd=project,
                env=env,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    @property
    def output(self) -> str:
        return self._log.read_bytes()[self._offset :].decode(errors="replace")

    @property
    def stages(self) -> list[str]:
        """The stages that the run has begun or skipped."""
        return re.findall(r"(?:Running stage|Stage) '(\w+)'", self.output)

    def processes(self, victim: str | None = None) -> list[psutil.Process]:
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, ProcessLookupError):
                is_ours = os.getsid(process.pid) == self.dvc.pid and process.status() != "zombie"
                if is_ours and re.match(
                    _COMMAND_PATTERNS.get(victim, ""), " ".join(process.cmdline())
                ):
                    found.append(process)
        return found

    def wait_until(self, condition: Callable[[], object]) -> None:
        """Wait until the condition holds, or the run ends."""
        while self.dvc.poll() is None and not condition():
            time.sleep(0.05)

    def strike(self, victim: str) -> str:
        """Kill `victim`, or everything if it is not running, and return which was killed."""
        if victim == "ctrl-c":
            os.killpg(self.dvc.pid, signal.SIGINT)
        elif victim == "dvc":
            self.dvc.kill()
        elif victim != "everything" and (found := self.processes(victim)):
            os.kill(found[-1].pid, signal.SIGKILL)
        else:
            for process in self.processes():
                with suppress(psutil.Error):
                    process.kill()
            return "everything"
        return victim

    def end(self) -> int:
        """Wait for all the run's processes to end, and return DVC's exit code."""
        code = self.dvc.wait()
        deadline = time.monotonic() + _GRACE_S
        while left := self.processes():
            if time.monotonic() > deadline:
                names = [process.name() for process in left]
                self.strike("everything")
                raise AssertionError(f"{names} outlived the run")
            time.sleep(0.2)
        return code

    def finish(self) -> None:
        assert self.end() == 0, self.output


def disturbed(project: Path, kills: Sequence[Kill]) -> list[Kill]:
    """Run the pipeline to its end through `kills`, and return them as they really happened.

    After a worker's death the run must go on by itself. After any other it is started again.
    """
    run = Repro(project)
    happened = []
    for kill in kills:
        _await(run, kill)
        if run.dvc.poll() is not None:
            break
        stage = (run.stages or ["fingerprint"])[-1]
        victim = run.strike(kill.victim)
        happened.append(kill._replace(stage=stage, victim=victim))
        if victim != "worker":
            run.end()
            run = Repro(project)
    run.finish()
    return happened


def _await(run: Repro, kill: Kill) -> None:
    def is_past() -> bool:
        return run.stages[-1] != kill.stage

    run.wait_until(lambda: kill.stage in run.stages)
    if kill.victim in RAY_VICTIMS:
        run.wait_until(lambda: run.processes("worker") or is_past())
    moment = time.monotonic() + kill.after_s
    run.wait_until(lambda: time.monotonic() >= moment or is_past())


def differences(project: Path, reference: Path) -> list[str]:
    """Return the outputs that differ from the reference's, MLflow's runs too, but no latency."""
    from mlflow import MlflowClient

    def outputs(folder: Path) -> dict[Path, bytes]:
        files = [path for name in ("build", "reports") for path in (folder / name).rglob("[!.]*")]
        return {
            path.relative_to(folder): re.sub(rb'"timed">[\d.]+', b"", path.read_bytes())
            for path in files
            if path.is_file() and path.name != "latency.json"
        }

    def curves(folder: Path) -> list[object]:
        client = MlflowClient(f"sqlite:///{folder}/mlflow.db")
        runs = client.search_runs([each.experiment_id for each in client.search_experiments()])
        histories = [(run, client.get_metric_history(run.info.run_id, "box_loss")) for run in runs]
        return sorted((r.info.status, sorted((m.step, m.value) for m in h)) for r, h in histories)

    actual = outputs(project)
    expected = outputs(reference)
    differing = [str(file) for file in actual | expected if actual.get(file) != expected.get(file)]
    if curves(project) != curves(reference):
        differing.append("MLflow's runs")
    return differing


def small_project(folder: Path, **sections: dict) -> Path:
    """Make a project with the `SMALL` settings, on a few of the demo's images."""
    from yoloforge.config.loading import flatten
    from yoloforge.project import scaffold

    settings = dict(flatten(SMALL)) | dict(flatten(sections))
    scaffold.create_project(folder, scaffold.params_with(settings)[0], demo=True)
    recipe = "yoloforge_demo: 1\nseed: 0\nimages: {train: 128, val: 24, test: 24}\n"
    (folder / "data/demo.yaml").write_text(recipe)
    return folder
