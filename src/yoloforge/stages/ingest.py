"""The user's dataset -> COCO labels and shards for each split, and the audit."""

import shutil

from yoloforge.data.audit.auditor import audit
from yoloforge.data.audit.display import show_audit
from yoloforge.data.fixes import read_fixes
from yoloforge.data.shard_writer import write_dataset
from yoloforge.project.paths import Project
from yoloforge.utils import console
from yoloforge.utils.files import write_json


def run(project: Project) -> None:
    params = project.params
    dataset = audit(params.data, project.cache, read_fixes(project.fixes))
    dataset = dataset.at(params.model.resolution)
    shutil.rmtree(project.dataset, ignore_errors=True)
    write_dataset(dataset, project.dataset)
    write_json(project.audit, dataset.summary())
    show_audit(dataset)
    if dataset.findings:
        console.say(f"Every finding is in {project.audit}.")
