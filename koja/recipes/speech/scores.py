"""Word and character error rates."""

from collections.abc import Sequence
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein


class Heard(NamedTuple):
    said: str
    heard: str

    @property
    def word_errors(self) -> int:
        return Levenshtein.distance(self.said.split(), self.heard.split())

    @property
    def letter_errors(self) -> int:
        return Levenshtein.distance(self.said, self.heard)


def error_rates(pairs: Sequence[Heard]) -> dict[str, float]:
    """In per cent: all the edits over all that was said. A space counts as a character."""
    return {
        "WER": 100 * sum(pair.word_errors for pair in pairs) / sum(len(pair.said.split()) for pair in pairs),
        "CER": 100 * sum(pair.letter_errors for pair in pairs) / sum(len(pair.said) for pair in pairs),
    }
