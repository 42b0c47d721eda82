"""The command `evaluate`."""

from pathlib import Path
from typing import Any

from yoloforge import api
from yoloforge.data.audit.display import show_findings
from yoloforge.project.paths import Results
from yoloforge.stages import inspect
from yoloforge.utils import console


def evaluate(model: str, path: Path, settings: dict[str, Any], out: Path, as_json: bool) -> None:
    result = api.evaluate(model, path, out=out, settings=settings)
    if as_json:
        test = result.errors["splits"]["test"]
        console.emit_json(result.metrics["test"] | {k: test[k] for k in ("errors", "intervals")})
        return
    show_findings(result.findings)
    results = Results(out, out)
    inspect.show(results, result.errors)
    console.say(f"The report is {results.report}.")
