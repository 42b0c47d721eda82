"""Finding near-identical images without comparing every pair.

The images are halved at the median of a random projection of their signatures, again and again,
and only those that end in one part are compared. Near-identical images seldom fall on either
side of a cut, and the whole is repeated with other projections. That takes n log n time, however
many images are alike.
"""

from collections.abc import Hashable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import connected_components

from yoloforge.data.audit.perceptual_hash import NEAR, SIGNATURE_BYTES

Indices = NDArray[np.intp]

_PART, _REPEATS = 256, 24


class AnnIndex:
    """Images are known by their position in `signatures`."""

    def __init__(self, signatures: Sequence[bytes]) -> None:
        vectors = np.frombuffer(b"".join(signatures), np.int8).astype(np.float32)
        self._vectors = vectors.reshape(-1, SIGNATURE_BYTES)
        self._vectors /= np.linalg.norm(self._vectors, axis=1, keepdims=True).clip(1)

        parts = self._parts(np.arange(len(signatures)))
        links = [part[_links(cosines >= NEAR)] for part, cosines in parts]
        self.scenes = _linked(links, len(signatures))
        """A number for each image, shared by those that a chain of near-identical images joins."""
        self._has_company = np.bincount(self.scenes)[self.scenes] > 1

    def nearest(self, seekers: Sequence[int], among: Sequence[int]) -> dict[int, tuple[int, float]]:
        """For each seeker that has one, the most alike of its near-identical images, and how."""
        seeks, is_sought = np.zeros((2, len(self.scenes)), bool)
        seeks[list(seekers)], is_sought[list(among)] = True, True
        shared = np.intersect1d(self.scenes[seeks], self.scenes[is_sought])
        involved = (seeks | is_sought) & self._has_company & np.isin(self.scenes, shared)
        best, best_cosine = np.zeros(len(seeks), np.intp), np.zeros(len(seeks), np.float32)
        for part, cosines in self._parts(np.flatnonzero(involved)):
            cosines *= is_sought[part]
            better = (most := cosines.max(1)) > best_cosine[part]
            best[part[better]] = part[cosines[better].argmax(1)]
            best_cosine[part[better]] = most[better]
        found = np.flatnonzero(seeks & (best_cosine >= NEAR))
        return {int(index): (int(best[index]), float(best_cosine[index])) for index in found}

    def _parts(self, images: Indices) -> Iterator[tuple[Indices, NDArray[np.float32]]]:
        """Small sets of these images, with the cosine of each pair. One set, if that is cheaper."""
        if len(images) < 2:
            return
        cuts = 0 if len(images) <= 8 * _PART else int(np.ceil(np.log2(len(images) / _PART)))
        vectors = self._vectors[images]
        for repeat in range(_REPEATS if cuts else 1):
            planes = np.random.default_rng(repeat).normal(size=(cuts, SIGNATURE_BYTES))
            parts = [np.arange(len(images))]
            for heights in planes.astype(np.float32) @ vectors.T:
                ordered = (part[heights[part].argsort(kind="stable")] for part in parts)
                parts = [half for part in ordered for half in np.split(part, [len(part) // 2])]
            for part in parts:
                cosines = (own := vectors[part]) @ own.T
                np.fill_diagonal(cosines, 0)
                yield images[part], cosines


def joined(*keyings: Sequence[Hashable]) -> Indices:
    """A number for each item, shared by those that a chain of equal keys joins. None is no key."""
    links = []
    for keys in keyings:
        first: dict[Hashable, int] = {}
        pairs = [(i, first.setdefault(key, i)) for i, key in enumerate(keys) if key is not None]
        links.append(np.array(pairs, np.intp).reshape(-1, 2).T)
    return _linked(links, len(keyings[0]))


def _links(near: NDArray[np.bool_]) -> Indices:
    """[2, link]: the pairs that are near, or if those are many, fewer that join the same sets."""
    if np.count_nonzero(near) <= len(near):
        return np.stack(np.divmod(np.flatnonzero(near), len(near)))
    _, first, sets = np.unique(_components(csr_array(near)), return_index=True, return_inverse=True)
    return np.stack([np.arange(len(near)), first[sets]])


def _linked(links: list[Indices], count: int) -> Indices:
    """From [2, link] arrays of items."""
    ends = np.concatenate([np.empty((2, 0), np.intp), *links], axis=1)
    return _components(coo_array((np.ones(ends.shape[1], bool), tuple(ends)), (count, count)))


def _components(graph: coo_array | csr_array) -> Indices:
    return connected_components(graph, directed=False)[1]
