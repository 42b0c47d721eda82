"""The HTML report: one file, with its pictures inside it and no script."""

from typing import Any

import jinja2

from yoloforge import console
from yoloforge.data.records import SPLITS
from yoloforge.data.store import Split
from yoloforge.files import read_json, write_bytes
from yoloforge.models.card import Card
from yoloforge.project import Results
from yoloforge.reporting.audit import audit_section
from yoloforge.reporting.errors import errors_section


def write_report(results: Results, card: Card, making: dict[str, Any] | None = None) -> None:
    errors, splits = read_json(results.errors), {n: Split(results.dataset, n) for n in SPLITS}
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters["cell"] = console.cell
    page = pages.get_template("report.html").render(
        card=card,
        metrics=read_json(results.metrics),
        errors=errors,
        audit=audit_section(read_json(results.audit), splits, card.resolution),
        making=making,
        section=errors_section(errors, splits),
    )
    write_bytes(results.report, page.encode(errors="replace"))
