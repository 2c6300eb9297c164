"""Characters as CTC's labels."""

from collections.abc import Iterable
from itertools import pairwise

BLANK = 0


class Alphabet:
    def __init__(self, letters: str) -> None:
        self.letters = letters
        self.ids = {letter: index for index, letter in enumerate(letters, BLANK + 1)}

    def __len__(self) -> int:
        return len(self.letters) + 1

    def encode(self, text: str) -> list[int]:
        """Letters that training never saw are passed over."""
        return [self.ids[letter] for letter in text if letter in self.ids]

    def decode(self, ids: Iterable[int]) -> str:
        return " ".join("".join(self.letters[index - 1] for index in ids if index != BLANK).split())


def outputs_needed(text: str) -> int:
    """CTC needs a step for each letter, and a blank between two that are the same."""
    return len(text) + sum(before == after for before, after in pairwise(text))
