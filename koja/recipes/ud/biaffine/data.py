"""Batches for the biaffine parser. A frozen encoder reads each sentence once, into the cache."""

from collections.abc import Sequence
from functools import cache, cached_property
from importlib.metadata import version
from threading import Lock
from typing import Any

import numpy as np
import torch

from koja.data.buckets import like_lengths
from koja.data.loader import TrainingLoader
from koja.data.row_cache import CachedRows, cached_rows
from koja.data.rows import Padded, Row
from koja.data.schedule import Indices
from koja.errors import check_counts
from koja.recipes.ud.biaffine.encoder import Encoder, lower_layers
from koja.recipes.ud.biaffine.inputs import targets, text_inputs, word_inputs
from koja.recipes.ud.biaffine.vocabulary import Vocabulary, describe_treebank
from koja.recipes.ud.data import Treebank

_ROWS_VERSION = 1
_SENTENCES_AT_ONCE = 128
_PIECES_AT_ONCE = 512


class BiaffineTreebank(Treebank):
    def __init__(self, *, encoder_layers: int, mixed_layers: int, fine_tune: bool, **treebank: Any) -> None:
        super().__init__(**treebank)
        check_counts("model", encoder_layers=encoder_layers, mixed_layers=mixed_layers)
        self.encoder = {"layers": encoder_layers, "mixed_layers": mixed_layers, "fine_tune": fine_tune}

    def spec(self) -> dict[str, Any]:
        return {"backbone": list(self.backbone), "encoder": self.encoder, "vocabulary": self._described}

    @cached_property
    def _described(self) -> dict[str, Any]:
        return describe_treebank(self.training)

    def load(self, indices: Indices) -> Padded:
        return Padded.stack([self.rows[index] for index in indices])

    def load_validation(self, indices: Indices) -> tuple[list[int], Padded]:
        return indices.tolist(), self.load(indices + len(self.kept))

    def train_dataloader(self) -> TrainingLoader:
        _ = self.rows  # made before any worker is
        return super().train_dataloader()

    @cached_property
    def rows(self) -> CachedRows:
        """The schedule's sentences, and then validation's."""
        vocabulary, tokenizer, loading = Vocabulary(self._described), self.backbone.plain_tokenizer(), Lock()

        @cache
        def encoder() -> Encoder:
            with torch.random.fork_rng([]):
                return Encoder(
                    lower_layers(self.backbone, self.encoder["layers"]), tokenizer, self.encoder["mixed_layers"]
                )

        def make(places: Sequence[int]) -> list[Row]:
            sentences = [kept[own] if own < len(kept) else self.validation[own - len(kept)] for own in places]
            rows = [
                text_inputs(own.text, vocabulary, tokenizer) | word_inputs(own, vocabulary) | targets(own, vocabulary)
                for own in sentences
            ]
            if not self.encoder["fine_tune"]:
                with loading:
                    loaded = encoder()
                _add_encoded(rows, loaded)
            return rows

        kept = self.training[self.kept]
        places = range(len(kept) + len(self.validation))
        key = [_ROWS_VERSION, self.fingerprint(), self.backbone.revision, self.encoder, self.max_length, len(places)]
        key += [version("torch"), version("transformers"), torch.backends.cpu.get_cpu_capability()]
        return cached_rows("ud", key, places, make, records_at_once=_SENTENCES_AT_ONCE, label="Encoding sentences")


@torch.no_grad()
def _add_encoded(rows: list[Row], encoder: Encoder) -> None:
    for indices in like_lengths(np.array([len(row["pieces"]) for row in rows]), _PIECES_AT_ONCE):
        batch = Padded.stack([{"pieces": rows[index]["pieces"]} for index in indices])
        for index, states in zip(indices, encoder(batch["pieces"], batch.lengths["pieces"]), strict=True):
            rows[index]["encoded"] = states[: len(rows[index]["pieces"])].half().numpy()
