"""The user's dataset -> COCO labels and shards for each split, and the audit."""

import shutil
from collections import defaultdict

from yoloforge.data.audit.auditor import Audit, audit
from yoloforge.data.fixes import read_fixes
from yoloforge.data.shard_writer import write_dataset
from yoloforge.errors import few, listing
from yoloforge.project.paths import Project
from yoloforge.utils import console
from yoloforge.utils.files import write_json


def run(project: Project) -> None:
    params, fixes = project.params, read_fixes(project.fixes)
    result = audit(params.data, project.cache, fixes).at(params.model.resolution)
    shutil.rmtree(project.dataset, ignore_errors=True)
    write_dataset(result, project.dataset)
    write_json(project.audit, result.summary())
    show(result)
    if result.findings:
        console.say(f"Every finding is in {project.audit}.")


def show(result: Audit) -> None:
    summary = result.summary()
    classes = summary["classes"]
    console.say(f"Format: {result.format}. Classes ({len(classes)}): {few(classes)}")
    rows = [(name, *counts.values()) for name, counts in summary["splits"].items()]
    console.table(["split", "images", "boxes"], rows)
    show_findings(result)


def show_findings(result: Audit) -> None:
    by_kind = defaultdict(list)
    for finding in result.findings:
        by_kind[finding.kind].append(f"{finding.file}: {finding.message}")
    for kind, lines in by_kind.items():
        console.say(
            f"{kind.replace('_', ' ').capitalize()} ({len(lines)}):{listing(lines, most=3)}"
        )
