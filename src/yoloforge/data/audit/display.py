"""Prints an audit."""

from collections import defaultdict
from collections.abc import Iterable

from yoloforge.data.audit.auditor import Audit
from yoloforge.data.records import Finding
from yoloforge.errors import few, listing
from yoloforge.utils import console


def show_audit(dataset: Audit) -> None:
    """Print the dataset's format, classes, splits and findings."""
    summary = dataset.summary()
    classes = summary["classes"]
    console.say(f"Format: {dataset.format}. Classes ({len(classes)}): {few(classes)}")
    rows = [(name, *counts.values()) for name, counts in summary["splits"].items()]
    console.table(["split", "images", "boxes"], rows)
    show_findings(dataset.findings)


def show_findings(findings: Iterable[Finding]) -> None:
    """Print the first few findings of each kind."""
    by_kind = defaultdict(list)
    for finding in findings:
        by_kind[finding.kind].append(f"{finding.file}: {finding.message}")
    for kind, lines in by_kind.items():
        title = kind.replace("_", " ").capitalize()
        console.say(f"{title} ({len(lines)}):{listing(lines, most=3)}")
