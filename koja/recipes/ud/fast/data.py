"""Batches for the fast parser. Nothing is encoded beforehand, so each pass can vary the sentences."""

from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from koja.data.rows import Padded, Row
from koja.data.schedule import Indices
from koja.errors import check_counts, check_number
from koja.recipes.ud.biaffine.data import LabelledTreebank
from koja.recipes.ud.biaffine.inputs import example
from koja.recipes.ud.biaffine.vocabulary import Vocabulary
from koja.recipes.ud.fast.grafting import Grafts
from koja.recipes.ud.fast.pieces import count_scripts
from koja.recipes.ud.sentences import Sentence

_DONORS = 5000


class FastTreebank(LabelledTreebank):
    fixed_keys = ("pieces", "piece_width")

    def __init__(
        self, *, pieces: int, piece_width: int, grafted_phrases: float, grafted_words: float, **treebank: Any
    ) -> None:
        super().__init__(**treebank)
        check_counts("data", pieces=pieces, piece_width=piece_width)
        check_number("data.grafted_phrases", grafted_phrases, at_least=0, below=1)
        check_number("data.grafted_words", grafted_words, at_least=0, at_most=1)
        self.table, self.shares = {"pieces": pieces, "width": piece_width}, (grafted_phrases, grafted_words)

    def spec(self) -> dict[str, Any]:
        kept = self.run_context.spec
        scripts = count_scripts(own.text for own in self.training) if kept is None else kept["scripts"]
        return super().spec() | {"table": self.table, "scripts": scripts}

    def load(self, indices: Indices) -> Padded:
        rows = []
        for sentence in (self.training[index] for index in self.kept[indices]):
            varied = self._grafts.vary(sentence, *self.shares)
            rows.append(self._row(varied if len(varied.text) <= self._longest(sentence) else sentence))
        return Padded.stack(rows)

    def load_validation(self, indices: Indices) -> tuple[list[int], Padded]:
        return indices.tolist(), Padded.stack([self._row(self.validation[index]) for index in indices])

    def _longest(self, sentence: Sentence) -> int:
        """A sentence that grew much would leave the rest of its batch padded."""
        return min(self.max_length, len(sentence.text) * 5 // 4 + 10)

    def _row(self, sentence: Sentence) -> Row:
        return example(sentence, *self._readers)

    @cached_property
    def _readers(self) -> tuple[Vocabulary, Tokenizer]:
        return Vocabulary(self.described), self.backbone.plain_tokenizer()

    @cached_property
    def _grafts(self) -> Grafts:
        return Grafts(self.training[self.kept[:: -(-len(self.kept) // _DONORS)]])
