"""Class names that tell left from right. A flipped image would teach each as the other."""

import re
from collections.abc import Iterable

_SIDES = (
    *(("left", "right"), ("links", "rechts"), ("link", "recht"), ("gauche", "droite")),
    *(("gauche", "droit"), ("izquierd", "derech"), ("esquerd", "direit"), ("sinistr", "destr")),
    *(("лев", "прав"), ("左", "右")),
    *((" l ", " r "), (" lh ", " rh "), (" lt ", " rt "), (" lhs ", " rhs ")),
)
"""Those between spaces count only as whole words."""


def mirrored_pair(names: Iterable[str]) -> tuple[str, str] | None:
    """The first two names that differ only in their side, however they are cased and joined."""
    spaced = {name: _spaced(name) for name in names}
    by_letters = {words.replace(" ", ""): name for name, words in spaced.items()}
    for name, words in spaced.items():
        for left, right in _SIDES:
            if left in words and (other := by_letters.get(_swapped(words, left, right))):
                return name, other
    return None


def _spaced(name: str) -> str:
    apart = re.sub(r"(?<=[a-z])(?=[A-Z])|(?=[A-Z][a-z])|(?=\d)|(?<=\d)", " ", name)
    return " " + re.sub(r"[\W_]+", " ", apart).casefold() + " "


def _swapped(words: str, left: str, right: str) -> str:
    return words.replace(left, right).replace(" ", "")
