"""The classes that a model learns: their spellings, the user's changes, their ids and balance."""

import difflib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from yoloforge.data.records import SPLITS, CheckedImage, Dataset, Label, Splits, class_name, loosely
from yoloforge.errors import few

Changes = Mapping[str, str | None]
"""The user's `data.classes`: each class's new name, or None to leave it out."""
Example = tuple[str, Label]
"""An image's file and one of its labels."""

OTHERS = "*"
"""The key of `data.classes` that stands for every class that it does not name."""

_SHORT_NAME = 2
"""In names of up to this many letters, case has meaning: `a` and `A`, or `wK` and `wk`."""
_RARE_SHARE = 0.01
"""A class with under this share of the commonest class's boxes is rare."""
_FEW_BOXES = 20
_FEW_SHARE = 0.2
"""A class with under `_FEW_BOXES` is rare if it also has under this share."""


def renamed(name: str, changes: Changes) -> str | None:
    """Return the name that a class of the source ends with, or None if it is left out."""
    if name in changes or name in changes.values():
        return changes.get(name, name)
    return changes.get(OTHERS, name)


def settle_names(splits: Splits, changes: Changes, dataset: Dataset) -> None:
    """Merge spellings and then apply the user's changes, in labels and declared classes."""
    changes = {class_name(old): new and class_name(new) for old, new in changes.items()}
    dataset.changes = changes
    counts, examples = _tally(image for split in splits.values() for image in split)
    chosen = {name for pair in changes.items() for name in pair if name} - {OTHERS}
    votes, _ = _tally(splits["train"] + splits["val"])  # no test label may change what is trained
    spelt = _spellings([*dataset.classes, *sorted(chosen)], votes, examples, dataset)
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
    dataset.source_names = _source_names(counts, votes, spelt, new)
    declared = dataset.classes
    dataset.classes = {}
    for name in sorted(declared, key=lambda name: new[name] != name):  # a class keeps its own id
        if kept := new[name]:
            dataset.classes.setdefault(kept, declared[name])
    if any(new[name] != name for name in counts):
        for image in (image for split in splits.values() for image in split):
            _rename_labels(image, new)


def _source_names(
    names: Iterable[str], votes: Counter[str], spelt: Mapping[str, str], new: Changes
) -> dict[str, str]:
    """Return the name that each class had in the source, in its commonest spelling.

    Among merged classes it is the one that keeps its name, or else the least. A name that only
    test uses comes last.
    """
    commonest: dict[tuple[str | None, str], str] = {}
    for name in sorted(names, key=lambda name: (-votes[name], name)):
        spelling = loosely(name) if len(loosely(name)) > _SHORT_NAME else name
        commonest.setdefault((new[name], spelling), name)

    def rank(name: str) -> tuple[bool, bool, str]:
        return not votes[name], new[name] != spelt[name], name

    sources: dict[str, str] = {}
    for name in sorted(commonest.values(), key=rank):
        if kept := new[name]:
            sources.setdefault(kept, name)
    return sources


def _rename_labels(image: CheckedImage, new: Changes) -> None:
    """Give each label its class's new name, and drop those whose class has none."""
    image.labels = tuple(
        label._replace(name=name) for label in image.labels if (name := new[label.name])
    )


def _spellings(
    fixed: list[str], votes: Counter[str], examples: Mapping[str, Example], dataset: Dataset
) -> dict[str, str]:
    """Return the spelling that each name is merged into.

    A name typed box by box joins a `fixed` name like it, or else the spelling with most `votes`.
    """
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


def keep_learnt(images: list[CheckedImage], learnt: Sequence[str], dataset: Dataset) -> None:
    """Give labels the model's spelling of their class, and drop the classes that it lacks."""
    counts, examples = _tally(images)
    alike = {loosely(name): name for name in learnt if len(loosely(name)) > _SHORT_NAME}
    new = {name: name if name in learnt else alike.get(loosely(name)) for name in counts}
    for name in (name for name in counts if not new[name]):
        message = f"the model has no class {name!r}; its {counts[name]:,} boxes are left out"
        dataset.note("unknown_class", examples[name][0], message)
    if not any(new.values()):
        cause = f"the labels have {few(list(counts)) or 'none'}, and the model {few(learnt)}"
        remedy = "match them with --set data.classes={label_name: model_name}"
        dataset.fault("classes", f"{cause}; {remedy}")
    for image in images:
        _rename_labels(image, new)


def class_ids(splits: Splits, dataset: Dataset) -> tuple[dict[str, int], dict[str, int]]:
    """Return the ids of the classes that a model learns, and of those that only test has.

    Both are in order of id. Classes that the source does not declare are numbered in the order of
    their names in the source, so that renaming one moves none.
    """

    def undeclared(known: dict[str, int], images: list[CheckedImage]) -> dict[str, int]:
        names = {label.name for image in images for label in image.labels} - set(known)
        ordered = sorted(names, key=lambda name: (dataset.source_names.get(name, name), name))
        first_id = max(known.values(), default=0) + 1
        return {name: number for number, name in enumerate(ordered, first_id)}

    classes = dict(sorted(dataset.classes.items(), key=lambda pair: pair[1]))
    classes |= undeclared(classes, splits["train"] + splits["val"])
    return classes, undeclared(classes, splits["test"])


def note_balance(splits: Splits, names: Iterable[str], dataset: Dataset) -> None:
    """Report the classes that are rare, absent from a split, or unused."""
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
        file, label = found[0]
        count = trained[name]
        if absent := [split for split in labelled if name not in tallies[split][0]]:
            effect = "it will never be found" if "train" in absent else "it has no AP there"
            message = f"{name!r} has no boxes in {' or '.join(absent)}; kept, but {effect}"
            dataset.note("absent_class", file, message, label.box)
        if 0 < count < max(min(_FEW_BOXES, _FEW_SHARE * most), _RARE_SHARE * most):
            message = f"{name!r} has {count:,} of the training boxes, and the commonest class"
            dataset.note("rare_class", file, f"{message} {most:,}; kept", label.box)


def _tally(images: Iterable[CheckedImage]) -> tuple[Counter[str], dict[str, Example]]:
    """Return each class's number of boxes, and its first box."""
    counts: Counter[str] = Counter()
    examples = {}
    for image in images:
        for label in image.labels:
            counts[label.name] += 1
            if label.name not in examples:
                examples[label.name] = image.file, label
    return counts, examples
