"""Batches for ud-embeds: token ids and labels. The embeddings stay in the model."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from koja.data.row_cache import CachedRows, cached_rows
from koja.data.rows import Padded, Row
from koja.data.schedule import Indices
from koja.models.backbones import position_limit
from koja.recipes.ud.data import Treebank
from koja.recipes.ud.embeds import layout
from koja.recipes.ud.embeds.tokens import Specials, Tokens
from koja.recipes.ud.sentences import Sentence

_ROWS_VERSION = 1
_SENTENCES_AT_ONCE = 512
_NEW_LABEL = -1
"""Only amended data has such labels, and a sentence with one is never loaded."""


class EmbedsTreebank(Treebank):
    """`max_length` counts positions.

    Args:
        spare_rows: Without it, a sequence has only the rows that hold an arc.
        spread_rows: A sentence that is too long for the backbone becomes several sequences, as it does in parsing.
    """

    def __init__(self, *, spare_rows: bool = True, spread_rows: bool = False, **treebank: Any) -> None:
        super().__init__(**treebank)
        self.spare_rows, self.spread_rows = spare_rows, spread_rows

    def spec(self) -> dict[str, Any]:
        return super().spec() | {
            "labels": self.labels,
            "specials": self.tokens.specials._asdict(),
            "max_positions": self.max_positions,
            "spare_rows": self.spare_rows,
            "spaces_in_words": self._spaces_in_words,
        }

    @cached_property
    def labels(self) -> list[str]:
        kept = self.run_context.spec
        return layout.inventory(self.training) if kept is None else kept["labels"]

    @cached_property
    def _label_ids(self) -> dict[str, int]:
        return {label: index for index, label in enumerate(self.labels)}

    @cached_property
    def _spaces_in_words(self) -> bool:
        kept = self.run_context.spec
        return any(map(_spaced_words, self.training)) if kept is None else kept["spaces_in_words"]

    def new_symbol(self, sentence: Sentence) -> tuple[str, str] | None:
        if new := [label for label in layout.inventory([sentence]) if label not in self._label_ids]:
            return "a label", max(new, key=len)
        if not self._spaces_in_words and (spaced := _spaced_words(sentence)):
            return "a kind of word, with a space in it,", spaced[0]
        return None

    @cached_property
    def tokens(self) -> Tokens:
        return Tokens(self.backbone.plain_tokenizer(), Specials.of(self.backbone.tokenizer()))

    @cached_property
    def max_positions(self) -> int:
        return min(self.max_length, position_limit(self.backbone.config()) or self.max_length)

    def length_limit(self) -> tuple[int, str]:
        ours, backbones = f"over data.max_length={self.max_length} positions", f"the backbone's {self.max_positions}"
        if self.max_positions == self.max_length:
            return self.max_length, ours
        if self.spread_rows:
            return self.max_length, f"{ours}, or over {backbones} with a single row"
        return self.max_positions, f"over {backbones} positions"

    @cached_property
    def lengths(self) -> np.ndarray:
        return self.rows.lengths("labels")

    @property
    def fits(self) -> np.ndarray:
        # The tokens are those of the first part and of every word, so no first part and row take more but a separator.
        can_be_spread = self.rows.lengths("tokens") < self.max_positions
        return super().fits & ((self.lengths <= self.max_positions) | can_be_spread)

    def load(self, indices: Indices) -> Padded:
        rows = (self.rows[index] for index in self.kept[indices])
        return Padded.stack([sequence for row in rows for sequence in layout.spread(row, self.max_positions)])

    @cached_property
    def rows(self) -> CachedRows:
        ids, tokens = self._label_ids, self.tokens

        def make(sentences: Sequence[Sentence]) -> list[Row]:
            return [example(sentence, tokens, ids, spare_rows=self.spare_rows) for sentence in sentences]

        key = [_ROWS_VERSION, self.fingerprint(), self.backbone.revision, self.spare_rows]
        if self.run_context.spec is not None:  # Otherwise the labels follow from the fingerprint.
            key.append(self.labels)
        return cached_rows(
            "ud-embeds", key, self.training, make, records_at_once=_SENTENCES_AT_ONCE, label="Tokenising"
        )


def _spaced_words(sentence: Sentence) -> list[str]:
    return [word.form for word in sentence.words if len(word.form.split()) > 1]


def example(sentence: Sentence, tokens: Tokens, label_ids: dict[str, int], *, spare_rows: bool = True) -> Row:
    by_word = tokens.fine_ids(sentence)
    fine = [token for ids in by_word for token in ids]
    rows = layout.select_rows(layout.needed_rows(sentence.words), len(fine), spare_rows=spare_rows)
    labels = layout.labels_of(sentence.words, [len(ids) for ids in by_word], rows)
    return layout.whole_sequence(fine, tokens.coarse_ids(sentence), rows, tokens.specials) | {
        "labels": np.array([label_ids.get(label, _NEW_LABEL) for label in labels], np.int32)
    }
