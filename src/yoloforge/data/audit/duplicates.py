"""Finds duplicate and near-identical images: within a split, and across splits as leaks."""

from collections.abc import Sequence

from yoloforge.data.audit.ann_index import AnnIndex
from yoloforge.data.audit.label_comparison import same_labels, same_objects
from yoloforge.data.audit.perceptual_hash import DUPLICATE_COSINE
from yoloforge.data.audit.repair import left_out
from yoloforge.data.audit.scan import ImageScanner
from yoloforge.data.records import HELD_OUT, SPLITS, CheckedImage, Dataset

SplitIndices = dict[str, list[int]]
"""Each split's images, as indices into the list of all images."""


class Duplicates:
    """Removes duplicates from splits and marks leaks, with a finding for each."""

    def __init__(self, images: list[CheckedImage], scanner: ImageScanner, dataset: Dataset) -> None:
        self._images = images
        self._scanner = scanner
        self._dataset = dataset
        self.ann_index = AnnIndex([image.signature for image in images])

    def keep_out_of_training(self, indices: SplitIndices) -> None:
        """Take duplicates of test images out of train and val, and of val images out of train."""
        for split, later in (("val", ["test"]), ("train", ["val", "test"])):
            duplicates = self._duplicates_of(
                indices[split], [index for name in later for index in indices[name]]
            )
            split_of = {index: name for name in later for index in indices[name]}
            if duplicates and len(duplicates) == len(indices[split]):
                for name in sorted({split_of[original] for original in duplicates.values()}):
                    message = f"duplicates all of {split}; it joins {split}, and is made anew"
                    self._dataset.note("repeated_split", name, message)
                    indices[split] = sorted(indices[split] + indices[name])
                    indices[name] = []
                continue
            for index, original in duplicates.items():
                image = self._images[index]
                kept = self._images[original]
                labels = "" if same_labels(image, kept) else ", but with different labels"
                message = (
                    f"is in {split}, and a duplicate of {kept.file} in {split_of[original]}"
                    f"{labels}; {left_out(image.labels)}"
                )
                self._dataset.note("leaked_copy", image.file, message, other=kept.file)
            indices[split] = [index for index in indices[split] if index not in duplicates]

    def _duplicates_of(self, queries: list[int], candidates: list[int]) -> dict[int, int]:
        """Return, for each query that has one, a candidate that is the same file or picture."""
        images = self._images
        by_hash = {images[index].sha256: index for index in candidates}
        duplicates = {i: by_hash[images[i].sha256] for i in queries if images[i].sha256 in by_hash}
        nearest = self.ann_index.nearest([i for i in queries if i not in duplicates], candidates)
        pairs = [(i, j) for i, (j, cosine) in nearest.items() if cosine >= DUPLICATE_COSINE]
        verdicts = self._scanner.are_duplicates([(images[i], images[j]) for i, j in pairs])
        duplicates |= {
            i: j for (i, j), is_duplicate in zip(pairs, verdicts, strict=True) if is_duplicate
        }
        return dict(sorted(duplicates.items()))

    def drop_repeats(self, indices: SplitIndices) -> None:
        """Drop the files that a split has twice with the same labels.

        Where the labels differ, both stay, since only a person can tell which are right.
        """
        for split, members in indices.items():
            first: dict[str, CheckedImage] = {}
            repeats = set()
            dropped = set()
            for index in members:
                image = self._images[index]
                kept = first.setdefault(image.sha256, image)
                if kept is image:
                    continue
                repeats.add(index)
                if same_labels(image, kept):
                    kind = "identical_image"
                    message = f"is identical to {kept.file}; {left_out(image.labels)}"
                    dropped.add(index)
                else:
                    kind = "conflicting_labels"
                    message = f"is identical to {kept.file}, but has different labels; both kept"
                self._dataset.note(kind, image.file, message, other=kept.file)
            indices[split] = [index for index in members if index not in dropped]
            self._note_near([index for index in members if index not in repeats], split)

    def _nearly_identical(self, queries: list[int], candidates: list[int]) -> dict[int, int]:
        """Return, for each query that has one, a near-identical candidate.

        A fixed camera's images all look somewhat alike, so a weak match needs the same objects too.
        """
        return {
            i: j
            for i, (j, cosine) in self.ann_index.nearest(queries, candidates).items()
            if cosine >= DUPLICATE_COSINE or same_objects(self._images[i], self._images[j])
        }

    def _note_near(self, members: list[int], split: str) -> None:
        nearest = self._nearly_identical(members, members)
        for later, earlier in sorted({(max(i, j), min(i, j)) for i, j in nearest.items()}):
            file = self._images[later].file
            other = self._images[earlier].file
            message = f"is nearly identical to {other}; both kept, in {split}"
            self._dataset.note("near_identical", file, message, other=other)

    def mark_leaks(self, indices: SplitIndices, groups: Sequence[object]) -> None:
        """Mark the held-out images that are like one of an earlier split, or share its group."""
        for split in HELD_OUT:
            split_of = {i: name for name in SPLITS[: SPLITS.index(split)] for i in indices[name]}
            nearest = self._nearly_identical(indices[split], list(split_of))
            by_group = {groups[i]: i for i in reversed(split_of) if groups[i] is not None}
            for index in indices[split]:
                if index in nearest:
                    other = nearest[index]
                    how = "nearly identical to"
                elif groups[index] in by_group:
                    other = by_group[groups[index]]
                    how = "in one group with"
                else:
                    continue
                image = self._images[index]
                image.leak = self._images[other].file
                message = (
                    f"is in {split}, and {how} {image.leak} in {split_of[other]}; "
                    "both kept, and AP is also given without it"
                )
                self._dataset.note("leak", image.file, message, other=image.leak)
