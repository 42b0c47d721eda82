"""The classes that a model learns: their spellings, the user's changes, their ids and balance."""

import difflib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from yoloforge.data.records import SPLITS, Checked, Dataset, Label, Splits, class_name, loosely
from yoloforge.errors import few

Changes = Mapping[str, str | None]
"""`data.classes`: each class's new name, or None to leave it out."""
Example = tuple[str, Label]

OTHERS = "*"

_SHORT_NAME = 2
"""In names of up to this many letters, case has meaning: `a` and `A`, or `wK` and `wk`."""
_FEW_BOXES, _FEW_SHARE, _RARE_SHARE = 20, 0.2, 0.01


def renamed(name: str, changes: Changes) -> str | None:
    """The name that a class of the source ends with, or None if it is left out."""
    if name in changes or name in changes.values():
        return changes.get(name, name)
    return changes.get(OTHERS, name)


def settle_names(splits: Splits, changes: Changes, dataset: Dataset) -> None:
    """Merges spellings, and then applies the user's changes, to labels and declared classes."""
    changes = dataset.changes = {
        class_name(old): new and class_name(new) for old, new in changes.items()
    }
    counts, examples = _tally(image for split in splits.values() for image in split)
    chosen = {name for pair in changes.items() for name in pair if name} - {OTHERS}
    spelt = _spellings(splits, [*dataset.classes, *sorted(chosen)], examples, dataset)
    present = {*counts, *dataset.classes}
    present |= {spelt[name] for name in present}
    for name in sorted(changes.keys() - present - {OTHERS}):
        guess = difflib.get_close_matches(name, sorted(present), n=1)
        advice = f"did you mean {guess[0]!r}?" if guess else f"it has {few(sorted(present))}"
        dataset.fault("data.classes", f"the dataset has no class {name!r}; {advice}")

    new = {name: renamed(spelt[name], changes) for name in spelt}
    for name, count in counts.items():
        if new[name] != spelt[name]:
            done = "left out" if new[name] is None else f"renamed {new[name]!r}"
            message = f"has the first of {count:,} boxes of {name!r}; all {done}, by data.classes"
            dataset.note("changed_class", examples[name][0], message)
    declared, dataset.classes = dataset.classes, {}
    for name in sorted(declared, key=lambda name: new[name] != name):  # a class keeps its own id
        if kept := new[name]:
            dataset.classes.setdefault(kept, declared[name])
    if any(new[name] != name for name in counts):
        for image in (image for split in splits.values() for image in split):
            image.labels = tuple(x._replace(name=n) for x in image.labels if (n := new[x.name]))


def _spellings(
    splits: Splits, fixed: list[str], examples: Mapping[str, Example], dataset: Dataset
) -> dict[str, str]:
    """A name typed box by box joins a `fixed` name like it, or else its commonest spelling.

    Test labels have no vote, since no edit of them may change what is trained.
    """
    votes, _ = _tally(splits["train"] + splits["val"])
    typed = sorted(examples.keys() - set(fixed), key=lambda name: (-votes[name], name))
    alike = defaultdict(list)
    for name in dict.fromkeys([*fixed, *typed]):
        alike[loosely(name)].append(name)
    spelt = {}
    for key, (first, *others) in alike.items():
        spelt[first] = first
        for name in others:
            merges = name in typed and len(key) > _SHORT_NAME
            spelt[name] = first if merges else name
            if name in examples or name in dataset.classes:
                done = (
                    "merged; name both in data.classes to keep them apart"
                    if merges
                    else "kept apart; merge them in data.classes if they are one"
                )
                file, label = (
                    examples.get(name) or examples.get(first) or (dataset.class_file, None)
                )
                message = f"{name!r} and {first!r} differ only in case or spacing; {done}"
                dataset.note("similar_classes", file, message, label and label.box)
    return spelt


def keep_learnt(images: list[Checked], learnt: Sequence[str], dataset: Dataset) -> None:
    """Gives labels the model's spelling of their class, and leaves out those that it has not."""
    counts, examples = _tally(images)
    alike = {loosely(name): name for name in learnt if len(loosely(name)) > _SHORT_NAME}
    new = {name: name if name in learnt else alike.get(loosely(name)) for name in counts}
    for name in (name for name in counts if not new[name]):
        message = f"the model has no class {name!r}; its {counts[name]:,} boxes are left out"
        dataset.note("unknown_class", examples[name][0], message)
    if not any(new.values()):
        theirs = f"the labels have {few(list(counts)) or 'none'}, and the model {few(learnt)}"
        dataset.fault("classes", f"{theirs}; match them with --set data.classes={{theirs: ours}}")
    for image in images:
        image.labels = tuple(x._replace(name=n) for x in image.labels if (n := new[x.name]))


def class_ids(splits: Splits, dataset: Dataset) -> tuple[dict[str, int], dict[str, int]]:
    """Those that a model learns, in order of id, and those that only test names."""

    def undeclared(known: dict[str, int], images: list[Checked]) -> dict[str, int]:
        named = sorted({label.name for image in images for label in image.labels} - set(known))
        return {name: n for n, name in enumerate(named, max(known.values(), default=0) + 1)}

    classes = dict(sorted(dataset.classes.items(), key=lambda pair: pair[1]))
    classes |= undeclared(classes, splits["train"] + splits["val"])
    return classes, undeclared(classes, splits["test"])


def note_balance(splits: Splits, names: Iterable[str], dataset: Dataset) -> None:
    tallies = {name: _tally(splits[name]) for name in SPLITS}
    labelled = [split for split, (counts, _) in tallies.items() if counts]
    trained = tallies["train"][0]
    most = max(trained.values(), default=0)
    for name in names:
        found = [examples[name] for _, examples in tallies.values() if name in examples]
        if not found:
            message = f"{name!r} has no boxes; kept, with no AP"
            dataset.note("unused_class", dataset.class_file, message)
            continue
        (file, label), count = found[0], trained[name]
        if absent := [split for split in labelled if name not in tallies[split][0]]:
            effect = "it will never be found" if "train" in absent else "it has no AP there"
            message = f"{name!r} has no boxes in {' or '.join(absent)}; kept, but {effect}"
            dataset.note("absent_class", file, message, label.box)
        if 0 < count < max(min(_FEW_BOXES, _FEW_SHARE * most), _RARE_SHARE * most):
            message = f"{name!r} has {count:,} of the training boxes, and the commonest class"
            dataset.note("rare_class", file, f"{message} {most:,}; kept", label.box)


def _tally(images: Iterable[Checked]) -> tuple[Counter[str], dict[str, Example]]:
    """Each class's number of boxes, and its first."""
    counts: Counter[str] = Counter()
    examples = {}
    for image in images:
        for label in image.labels:
            counts[label.name] += 1
            if label.name not in examples:
                examples[label.name] = image.file, label
    return counts, examples
