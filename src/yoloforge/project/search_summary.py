"""The record of a finished search: build/search/summary.json, and its copy adopted_search.json.

`yoloforge.search.summary` makes it. Reading it needs no PyTorch.
"""

from pathlib import Path
from typing import Any, TypedDict

from yoloforge.utils.files import read_versioned

FORMAT = 1

TrialRow = dict[str, Any]
"""A trial's row of search.csv, with its `failure` and its `history` of epochs.

Its other keys depend on the search: there is one for each searched setting and for each cost.
"""


class SearchSummary(TypedDict):
    """A finished search, for the terminal, the plots, the report, MLflow and `yoloforge adopt`."""

    format: int
    inputs: dict[str, str]
    """The settings that the result depends on, as `search_inputs` gives them."""
    searched: list[str]
    """The keys of a trial's row that hold the searched settings."""
    costs: dict[str, str]
    """The keys of a trial's row that hold costs, each with its unit."""
    cost: str
    """The cost by which the trials were compared."""
    budget: float | None
    """The budget for that cost."""
    baseline_cost: float
    """The baseline's cost, which is known even if it was over budget and so was no trial."""
    noise: float
    """The difference in val AP that another seed might make."""
    conclusions: list[str]
    """The result in words, a sentence or two each."""
    trials: list[TrialRow]


def read_search_summary(path: Path) -> SearchSummary:
    """Read summary.json or adopted_search.json, and raise if it is of another format."""
    return read_versioned(path, FORMAT)
