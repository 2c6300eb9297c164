"""One string as edits of another's characters: how lemmas and the words of a multiword token are spelled.

An edit is what to write for one character. In it, `KEEP`, `LOWER` and `UPPER` stand for the character itself, so that
"add -en to the last letter" is one label for every word that it fits.
"""

from collections.abc import Iterable
from difflib import SequenceMatcher
from functools import lru_cache

# Line breaks, since no form or lemma holds one.
KEEP, LOWER, UPPER = "\n", "\r", "\v"


@lru_cache(maxsize=1 << 16)
def find_edits(source: str, target: str) -> tuple[str, ...]:
    """One edit for each character of `source`."""
    edits = [""] * len(source)
    before, after = ([letter.lower() for letter in text] for text in (source, target))
    for _, start, end, first, last in SequenceMatcher(None, before, after, autojunk=False).get_opcodes():
        paired = min(end - start, last - first)
        for offset in range(paired):
            edits[start + offset] += _edit(source[start + offset], target[first + offset])
        edits[max(0, end - 1)] += target[first + paired : last]
    return tuple(edits)


def apply_edits(source: str, edits: Iterable[str]) -> str:
    return "".join(
        edit.replace(KEEP, letter).replace(LOWER, letter.lower()).replace(UPPER, letter.upper())
        for letter, edit in zip(source, edits, strict=True)
    )


def _edit(letter: str, wanted: str) -> str:
    return {letter.upper(): UPPER, letter.lower(): LOWER, letter: KEEP}.get(wanted, wanted)
