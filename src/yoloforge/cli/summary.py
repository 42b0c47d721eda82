"""`summary`."""

from dataclasses import asdict, astuple
from typing import Any

from yoloforge import console
from yoloforge.config import ModelName
from yoloforge.errors import ParamsError
from yoloforge.models.card import Card
from yoloforge.models.cost import cost_by_part
from yoloforge.models.families import FAMILIES
from yoloforge.params import assign, check_params, parse_assignments


def summarise(name: ModelName, classes: int, assignments: list[str], as_json: bool) -> None:
    document: dict[str, Any] = {"model": {"name": name}}
    assign(document, parse_assignments(assignments))
    if others := sorted(set(document) - {"model"}):
        raise ParamsError(
            f"--set {others[0]}: a summary takes model.* settings, as in model.width=0.5"
        )
    model = check_params(document, "--set").model
    anchors = FAMILIES[model.name].stock_anchors
    costs = cost_by_part(Card(**asdict(model), classes=("",) * classes, anchors=anchors))
    if as_json:
        console.emit_json(asdict(costs["total"]))
        return
    console.say(
        f"{model.name}: {model}, {classes} classes, aux heads {'on' if model.aux else 'off'}"
    )
    rows = [(part, *astuple(cost)) for part, cost in costs.items()]
    console.table(["part", "parameters", "once exported", "GFLOPs"], rows)
