"""The HTML report: one file, with its pictures inside it and no script."""

from typing import Any

import jinja2

from yoloforge.data.records import SPLITS
from yoloforge.data.shards import Split
from yoloforge.evaluation.errors_document import read_errors
from yoloforge.models.spec import ModelSpec
from yoloforge.project.paths import Results
from yoloforge.report.audit_section import audit_section
from yoloforge.report.errors_section import errors_section
from yoloforge.utils import console
from yoloforge.utils.files import read_json, write_bytes


def write_report(results: Results, spec: ModelSpec, training: dict[str, Any] | None = None) -> None:
    """Write report.html. Without a `training` section, it omits how the model was made."""
    errors = read_errors(results.errors)
    splits = {name: Split(results.dataset, name) for name in SPLITS}
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters["cell"] = console.cell
    page = pages.get_template("report.html").render(
        spec=spec,
        metrics=read_json(results.metrics),
        errors=errors,
        audit=audit_section(read_json(results.audit), splits, spec.resolution),
        training=training,
        section=errors_section(errors, splits),
    )
    write_bytes(results.report, page.encode(errors="replace"))
