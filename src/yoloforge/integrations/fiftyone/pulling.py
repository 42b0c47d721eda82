"""The merge of the decisions in FiftyOne into fixes.yaml, which its owner may have edited too.

The dataset remembers the lines of the last pull, and only what has changed since then is carried
over. So pulling twice adds nothing, and taking a tag off again takes its fix back.
"""

from fiftyone import ViewField as F

from yoloforge.data.fixes import Fix, edit_fixes, read_fixes
from yoloforge.integrations.fiftyone.dataset import all_decisions, opened, remember
from yoloforge.integrations.fiftyone.decisions import ACCEPT, DROP
from yoloforge.project.paths import Project
from yoloforge.utils import console


def pull(project: Project) -> tuple[list[Fix], list[Fix]]:
    """Update fixes.yaml, and return the fixes that were added and those that were removed."""
    with opened(project) as dataset:
        written = {fix.line(): fix for fix in read_fixes(project.fixes)}
        decided = {fix.line(): fix for fix in all_decisions(dataset)}
        pulled = set(dataset.info.get("pulled", []) if project.fixes.exists() else [])
        added = [fix for line, fix in decided.items() if not (line in pulled or line in written)]
        removed = [fix for line, fix in written.items() if line in pulled and line not in decided]
        if added or removed:
            edit_fixes(project.fixes, added, set(removed))
        remember(dataset, pulled=list(decided))

        if count := len((pulled & decided.keys()) - written.keys()):
            console.say(f"What you deleted from {project.fixes} stays out ({count:,}).")
        if count := len(dataset.match_tags(ACCEPT)):
            console.warn(
                f"`accept` on a whole image does nothing ({count:,}); "
                "take it off, and tag the suspects"
            )
        dropped = dataset.filter_labels("suspects", F("tags").contains(DROP))
        if count := dropped.count("suspects.detections"):
            console.warn(f"`drop` on a suspect does nothing ({count:,}); tag the label itself")
    return added, removed
