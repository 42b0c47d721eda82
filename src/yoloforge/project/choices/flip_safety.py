"""Class names that tell left from right. A flipped image would teach each as the other."""

import re
from collections.abc import Iterable
from itertools import product

_SIDES = (
    *(("left", "right"), ("links", "rechts"), ("link", "recht"), ("gauche", "droite")),
    *(("gauche", "droit"), ("izquierd", "derech"), ("esquerd", "direit"), ("sinistr", "destr")),
    *(("лев", "прав"), ("左", "右")),
    *((" l ", " r "), (" lh ", " rh "), (" lt ", " rt "), (" lhs ", " rhs ")),
    *((" fl ", " fr "), (" rl ", " rr ")),
)
"""Left and right in several languages. Entries between spaces match only whole words."""
_INITIAL = re.compile(r" l([b-df-hj-np-tv-xz]\w\w|(ankle|arm|ear|elbow|eye) )")
"""A leading l that means left, as in `lwrist` but not in `lock`."""


def mirrored_pair(names: Iterable[str]) -> tuple[str, str] | None:
    """Return a left and a right class name that a horizontal flip would confuse, or None.

    It prefers two names that differ only in their side, however they are cased and joined.
    Failing that, it takes any two with the words left and right.
    """
    spaced = {name: _spaced(name) for name in names}
    by_letters = {words.replace(" ", ""): name for name, words in spaced.items()}
    for name, words in spaced.items():
        for left, right in _SIDES:
            if left in words and (other := by_letters.get(_swapped(words, left, right))):
                return name, other
        if _INITIAL.match(words) and (other := by_letters.get(f"r{words.replace(' ', '')[1:]}")):
            return name, other
    lefts = [name for name, words in spaced.items() if " left " in words]
    rights = [name for name, words in spaced.items() if " right " in words]
    return next(((left, right) for left, right in product(lefts, rights) if left != right), None)


def _spaced(name: str) -> str:
    """Return the words of `name` in lower case, with a space before and after each."""
    apart = re.sub(r"(?<=[a-z])(?=[A-Z])|(?=[A-Z][a-z])|(?=\d)|(?<=\d)", " ", name)
    return " " + re.sub(r"[\W_]+", " ", apart).casefold() + " "


def _swapped(words: str, left: str, right: str) -> str:
    return words.replace(left, right).replace(" ", "")
