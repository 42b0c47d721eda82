"""An approximate nearest-neighbour index, which finds near-identical images without all pairs.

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

from yoloforge.data.audit.perceptual_hash import NEAR_COSINE, SIGNATURE_BYTES

_PART_SIZE = 256
_REPEATS = 24


class AnnIndex:
    """An index of images' perceptual hashes. An image is known by its index in `signatures`."""

    def __init__(self, signatures: Sequence[bytes]) -> None:
        vectors = np.frombuffer(b"".join(signatures), np.int8).astype(np.float32)
        self._vectors = vectors.reshape(-1, SIGNATURE_BYTES)
        self._vectors /= np.linalg.norm(self._vectors, axis=1, keepdims=True).clip(1)

        parts = self._parts(np.arange(len(signatures)))
        links = [part[_links(cosines >= NEAR_COSINE)] for part, cosines in parts]
        self.scenes = _components_of_links(links, len(signatures))
        """A number for each image, shared by those that a chain of near-identical images joins."""
        self._has_neighbour = np.bincount(self.scenes)[self.scenes] > 1

    def nearest(
        self, queries: Sequence[int], candidates: Sequence[int]
    ) -> dict[int, tuple[int, float]]:
        """Return each query's most similar near-identical candidate, if any, and their cosine."""
        is_query, is_candidate = np.zeros((2, len(self.scenes)), bool)
        is_query[list(queries)] = True
        is_candidate[list(candidates)] = True
        shared = np.intersect1d(self.scenes[is_query], self.scenes[is_candidate])
        involved = (is_query | is_candidate) & self._has_neighbour & np.isin(self.scenes, shared)
        best = np.zeros(len(is_query), np.intp)
        best_cosine = np.zeros(len(is_query), np.float32)
        for part, cosines in self._parts(np.flatnonzero(involved)):
            cosines *= is_candidate[part]
            highest = cosines.max(1)
            better = highest > best_cosine[part]
            best[part[better]] = part[cosines[better].argmax(1)]
            best_cosine[part[better]] = highest[better]
        found = np.flatnonzero(is_query & (best_cosine >= NEAR_COSINE))
        return {int(index): (int(best[index]), float(best_cosine[index])) for index in found}

    def _parts(
        self, images: NDArray[np.intp]
    ) -> Iterator[tuple[NDArray[np.intp], NDArray[np.float32]]]:
        """Yield small sets of these images, with the cosine of each pair.

        Few images are yielded as one set, since comparing them all is then cheaper.
        """
        if len(images) < 2:
            return
        cuts = (
            0 if len(images) <= 8 * _PART_SIZE else int(np.ceil(np.log2(len(images) / _PART_SIZE)))
        )
        vectors = self._vectors[images]
        for repeat in range(_REPEATS if cuts else 1):
            planes = np.random.default_rng(repeat).normal(size=(cuts, SIGNATURE_BYTES))
            parts = [np.arange(len(images))]
            for heights in planes.astype(np.float32) @ vectors.T:
                ordered = (part[heights[part].argsort(kind="stable")] for part in parts)
                parts = [half for part in ordered for half in np.split(part, [len(part) // 2])]
            for part in parts:
                members = vectors[part]
                cosines = members @ members.T
                np.fill_diagonal(cosines, 0)
                yield images[part], cosines


def connected_by_keys(*keyings: Sequence[Hashable]) -> NDArray[np.intp]:
    """Return a number for each item, shared by those that a chain of equal keys joins.

    Each of `keyings` has one key for each item. None equals no key.
    """
    links = []
    for keys in keyings:
        first: dict[Hashable, int] = {}
        pairs = [(i, first.setdefault(key, i)) for i, key in enumerate(keys) if key is not None]
        links.append(np.array(pairs, np.intp).reshape(-1, 2).T)
    return _components_of_links(links, len(keyings[0]))


def _links(near: NDArray[np.bool_]) -> NDArray[np.intp]:
    """Return the near pairs as [2, link], or if those are many, fewer that join the same sets."""
    if np.count_nonzero(near) <= len(near):
        return np.stack(np.divmod(np.flatnonzero(near), len(near)))
    _, first, sets = np.unique(_components(csr_array(near)), return_index=True, return_inverse=True)
    return np.stack([np.arange(len(near)), first[sets]])


def _components_of_links(links: list[NDArray[np.intp]], count: int) -> NDArray[np.intp]:
    """Return the connected component of each of `count` items, given [2, link] arrays of pairs."""
    ends = np.concatenate([np.empty((2, 0), np.intp), *links], axis=1)
    return _components(coo_array((np.ones(ends.shape[1], bool), tuple(ends)), (count, count)))


def _components(graph: coo_array | csr_array) -> NDArray[np.intp]:
    return connected_components(graph, directed=False)[1]
