"""One token for each Korean syllable, and for each kana together with the small kana that follow it."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

PAD, END, SEPARATOR, MASK, UNKNOWN = range(5)
SPECIAL_TOKENS = ("<pad>", "<end>", " ", "<mask>", "<unknown>")
SMALL_KANA = "ぁぃぅぇぉっゃゅょゎゕゖ"
_TOKEN = re.compile(f" |.[{SMALL_KANA}]*")


def tokenise(name: str) -> list[str]:
    return _TOKEN.findall(name)


class Vocabulary:
    def __init__(self, tokens: Sequence[str]) -> None:
        self.tokens = list(tokens)
        self.ids = {token: index for index, token in enumerate(self.tokens)}

    @classmethod
    def of(cls, names: Iterable[str]) -> "Vocabulary":
        found = {token for name in names for token in tokenise(name)}
        return cls([*SPECIAL_TOKENS, *sorted(found - {" "})])

    def __len__(self) -> int:
        return len(self.tokens)

    def encode(self, names: Sequence[str]) -> NDArray[np.int16]:
        """[names, longest + 1]: each name's ids, END, then PAD."""
        rows = [[*(self.ids.get(token, UNKNOWN) for token in tokenise(name)), END] for name in names]
        lengths = np.array([len(row) for row in rows], int)
        ids = np.full((len(rows), lengths.max(initial=1)), PAD, np.int16)
        ids[np.arange(ids.shape[1]) < lengths[:, None]] = [index for row in rows for index in row]
        return ids

    def decode(self, rows: Iterable[Iterable[int]]) -> list[str]:
        return ["".join(self.tokens[index] for index in row if index > END).strip() for row in rows]

    def unseen(self, name: str) -> list[str]:
        return list(dict.fromkeys(token for token in tokenise(name) if token not in self.ids))
