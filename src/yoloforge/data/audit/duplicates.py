"""Images that a dataset has twice, or nearly: within a split, and across splits as leaks."""

from collections.abc import Sequence

from yoloforge.data.audit.ann_index import AnnIndex
from yoloforge.data.audit.label_comparison import same_labels, same_objects
from yoloforge.data.audit.perceptual_hash import MAYBE_COPIES
from yoloforge.data.audit.repair import left_out
from yoloforge.data.audit.scan import ImageScanner
from yoloforge.data.records import HELD_OUT, SPLITS, Checked, Dataset

Places = dict[str, list[int]]
"""Each split's images, by their position among all of them."""


class Duplicates:
    def __init__(self, images: list[Checked], scanner: ImageScanner, dataset: Dataset) -> None:
        self._images, self._examiner, self._dataset = images, scanner, dataset
        self.neighbours = AnnIndex([image.signature for image in images])

    def keep_out_of_training(self, places: Places) -> None:
        """Takes copies of test images out of train and val, and of val images out of train."""
        for split, later in (("val", ["test"]), ("train", ["val", "test"])):
            twins = self._twins(places[split], [index for name in later for index in places[name]])
            split_of = {index: name for name in later for index in places[name]}
            if twins and len(twins) == len(places[split]):
                for name in sorted({split_of[twin] for twin in twins.values()}):
                    message = f"holds copies of all of {split}; it joins {split}, and is made anew"
                    self._dataset.note("repeated_split", name, message)
                    places[split], places[name] = sorted(places[split] + places[name]), []
                continue
            for index, twin in twins.items():
                copy, kept = self._images[index], self._images[twin]
                labels = "" if same_labels(copy, kept) else ", but with different labels"
                message = f"is in {split}, and a copy of {kept.file} in {split_of[twin]}{labels}"
                message = f"{message}; {left_out(copy.labels)}"
                self._dataset.note("leaked_copy", copy.file, message, other=kept.file)
            places[split] = [index for index in places[split] if index not in twins]

    def _twins(self, seekers: list[int], among: list[int]) -> dict[int, int]:
        """For each seeker that has one, an image that is the same file or the same picture."""
        images = self._images
        by_hash = {images[index].sha256: index for index in among}
        twins = {i: by_hash[images[i].sha256] for i in seekers if images[i].sha256 in by_hash}
        nearest = self.neighbours.nearest([i for i in seekers if i not in twins], among)
        pairs = [(i, j) for i, (j, cosine) in nearest.items() if cosine >= MAYBE_COPIES]
        verdicts = self._examiner.are_copies([(images[i], images[j]) for i, j in pairs])
        twins |= {i: j for (i, j), is_copy in zip(pairs, verdicts, strict=True) if is_copy}
        return dict(sorted(twins.items()))

    def drop_repeats(self, places: Places) -> None:
        """Within each split. Where the labels differ, only a person can tell which are right."""
        for split, members in places.items():
            first: dict[str, Checked] = {}
            repeats, dropped = set(), set()
            for index in members:
                image = self._images[index]
                if (kept := first.setdefault(image.sha256, image)) is image:
                    continue
                repeats.add(index)
                kind, outcome = "conflicting_labels", ", but has different labels; both kept"
                if same_labels(image, kept):
                    kind, outcome = "identical_image", f"; {left_out(image.labels)}"
                    dropped.add(index)
                message = f"is identical to {kept.file}{outcome}"
                self._dataset.note(kind, image.file, message, other=kept.file)
            places[split] = [index for index in members if index not in dropped]
            self._note_near([index for index in members if index not in repeats], split)

    def _nearly_identical(self, seekers: list[int], among: list[int]) -> dict[int, int]:
        """A fixed camera's images all look somewhat alike, so those need the same objects too."""
        return {
            i: j
            for i, (j, cosine) in self.neighbours.nearest(seekers, among).items()
            if cosine >= MAYBE_COPIES or same_objects(self._images[i], self._images[j])
        }

    def _note_near(self, members: list[int], split: str) -> None:
        nearest = self._nearly_identical(members, members)
        for later, earlier in sorted({(max(i, j), min(i, j)) for i, j in nearest.items()}):
            file, other = self._images[later].file, self._images[earlier].file
            message = f"is nearly identical to {other}; both kept, in {split}"
            self._dataset.note("near_identical", file, message, other=other)

    def mark_leaks(self, places: Places, groups: Sequence[object]) -> None:
        """Marks the held-out images that are like one of an earlier split, or share its group."""
        for split in HELD_OUT:
            split_of = {i: name for name in SPLITS[: SPLITS.index(split)] for i in places[name]}
            nearest = self._nearly_identical(places[split], list(split_of))
            by_group = {groups[i]: i for i in reversed(split_of) if groups[i] is not None}
            for index in places[split]:
                if index in nearest:
                    other, how = nearest[index], "nearly identical to"
                elif groups[index] in by_group:
                    other, how = by_group[groups[index]], "in one group with"
                else:
                    continue
                image = self._images[index]
                image.leak = self._images[other].file
                message = (
                    f"is in {split}, and {how} {image.leak} in {split_of[other]}; "
                    "both kept, and AP is also given without it"
                )
                self._dataset.note("leak", image.file, message, other=image.leak)
