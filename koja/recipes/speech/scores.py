"""Word and character error rates."""

from collections.abc import Sequence
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein

from koja.views import Span


class Heard(NamedTuple):
    said: str
    heard: str

    @property
    def word_errors(self) -> int:
        return Levenshtein.distance(self.said.split(), self.heard.split())

    @property
    def letter_errors(self) -> int:
        return Levenshtein.distance(self.said, self.heard)

    def marked(self) -> list[Span]:
        """What was heard, with its errors marked: by words if it has spaces, and else by letters."""
        gap = " " * (" " in self.said)
        said, heard = (text.split() if gap else [*text] for text in self)
        spans: list[Span] = []
        for edit in Levenshtein.opcodes(said, heard):
            own = Span(gap.join(heard[edit.dest_start : edit.dest_end]), "" if edit.tag == "equal" else "wrong")
            missed = Span(gap.join(said[edit.src_start : edit.src_end]), "missing")
            spans += [Span(gap), missed if edit.tag == "delete" else own]
        return spans[1:]


def error_rates(pairs: Sequence[Heard]) -> dict[str, float]:
    """In per cent: all the edits over all that was said. A space counts as a character."""
    return {
        "WER": 100 * sum(pair.word_errors for pair in pairs) / sum(len(pair.said.split()) for pair in pairs),
        "CER": 100 * sum(pair.letter_errors for pair in pairs) / sum(len(pair.said) for pair in pairs),
    }
