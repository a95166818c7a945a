"""Tells from their names which of the user's arrays are q, k and v."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import permutations

QKV = ("q", "k", "v")
SYNONYMS = {
    **dict.fromkeys(("q", "query", "queries"), "q"),
    **dict.fromkeys(("k", "key", "keys"), "k"),
    **dict.fromkeys(("v", "val", "vals", "value", "values"), "v"),
}


def by_contrast(names: Sequence[str]) -> list[str | None]:
    """For names that differ only in a q, k or v, as xq, xk and xv do. The others get None."""
    alike: defaultdict[tuple[str, str], dict[int, str]] = defaultdict(dict)
    for place, name in enumerate(map(str.lower, names)):
        for word, role in SYNONYMS.items():
            for found in re.finditer(word, name):
                alike[name[: found.start()], name[found.end() :]][place] = role
    complete = (group for group in alike.values() if set(group.values()) == set(QKV))
    roles = {place: role for group in complete for place, role in group.items()}
    return [roles.get(place) for place in range(len(names))]


def by_word(name: str) -> str | None:
    """For a name such as layer0_q, keyStates or k_v2, whose v2 is a version."""
    for words in (_words(re.sub(r"(?<=[\W_])[vV]\d+", "", name)), _words(name)):
        if roles := {SYNONYMS[word] for word in words if word in SYNONYMS}:
            return roles.pop() if len(roles) == 1 else None
    return None


def of_three(names: Sequence[str]) -> list[str | None] | None:
    """q, k and v in their order, unless the names hint at another. None if that is unclear."""
    hints = [_hints(name) for name in names]
    common = set.intersection(*hints)
    hints = [hint - common for hint in hints]
    orders = [
        order
        for order in permutations(QKV)
        if all(role in (hint or QKV) for role, hint in zip(order, hints, strict=True))
    ]
    if len(orders) == 1 or QKV in orders:
        return list(orders[0])
    return None


def _hints(name: str) -> set[str]:
    """Its word for q, k or v, or else the ends of words such as xq and Kcur."""
    if role := by_word(name):
        return {role}
    return {letter for word in _words(name) for letter in (word[0], word[-1]) if letter in QKV}


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
