"""Kills the pipeline at random moments, and checks that each run ends as an undisturbed one does.

    python benchmarks/faults.py WORK [--kills 30] [--seed 0]

Runs have one and two workers in turn. The seed decides the victims, the stages and the moments.
"""

import argparse
import random
import sys
import time
from collections import Counter
from itertools import count
from pathlib import Path

from killing import DRIVER_VICTIMS, RAY_VICTIMS, Kill, Repro, differences, disturbed, small_project

from yoloforge.utils import console
from yoloforge.utils.processes import run_program

RAY_STAGES = ("search", "train")
DRIVER_KILLS = 5
"""The kills in each run that are spread over all stages."""
RAY_KILLS = 3
"""The further kills in each run, in the stages that use Ray."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    work = arguments.work.resolve()
    rng = random.Random(arguments.seed)

    seconds = {}
    all_kills = []
    faults = []
    stage_queue = []
    for number in count():
        if (left := arguments.kills - len(all_kills)) <= 0:
            break
        workers = 1 + number % 2
        reference = work / f"undisturbed-{workers}"
        if workers not in seconds:
            seconds[workers] = timed(small_project(reference, train={"workers": workers}))
        while len(stage_queue) < DRIVER_KILLS:  # every stage has its turn
            stage_queue += rng.sample(list(seconds[workers]), len(seconds[workers]))
        stages = [stage_queue.pop(0) for _ in range(DRIVER_KILLS)]
        project = small_project(work / f"run-{number}", train={"workers": workers})
        run_kills = disturbed(project, plan(rng, stages, seconds[workers])[-left:])
        all_kills += run_kills
        differing = differences(project, reference)
        faults += differing
        kills = ", ".join(f"{kill.victim} in {kill.stage}" for kill in run_kills)
        console.say(f"workers {workers}; {kills}: {differing or 'the same bytes'}")

    for part in ("victim", "stage"):
        console.table([part, "kills"], Counter(getattr(k, part) for k in all_kills).most_common())
    sys.exit(bool(faults))


def timed(project: Path) -> dict[str, float]:
    """Run the pipeline undisturbed, and return each stage's seconds, in order."""
    run = Repro(project)
    starts = {}

    def note() -> None:
        for stage in run.stages:
            starts.setdefault(stage, time.monotonic())

    run.wait_until(note)
    ends = [*list(starts.values())[1:], time.monotonic()]
    run.finish()
    return {stage: end - starts[stage] for stage, end in zip(starts, ends, strict=True)}


def plan(rng: random.Random, stages: list[str], seconds: dict[str, float]) -> list[Kill]:
    """Return random kills for one run, in the order of the stages."""
    kills = [Kill(rng.choice(DRIVER_VICTIMS), s, rng.random() * seconds[s]) for s in stages]
    for stage in rng.choices(RAY_STAGES, k=RAY_KILLS):
        (victim,) = rng.choices(RAY_VICTIMS + DRIVER_VICTIMS, (8, 2, 1, 1, 1, 1))
        fraction = rng.uniform(0, 0.5) if victim in RAY_VICTIMS else rng.uniform(0.5, 1)
        kills.append(Kill(victim, stage, fraction * seconds[stage]))
    return sorted(kills, key=lambda kill: list(seconds).index(kill.stage))


if __name__ == "__main__":
    run_program(main)
