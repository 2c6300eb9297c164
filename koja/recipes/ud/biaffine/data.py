"""Batches for the biaffine parser. A frozen encoder reads each sentence once, into the cache."""

import logging
from collections.abc import Sequence
from functools import cache, cached_property
from importlib.metadata import version
from threading import Lock
from typing import Any

import numpy as np
import torch

from koja.data.buckets import like_lengths
from koja.data.cache import digest
from koja.data.loader import TrainingLoader
from koja.data.row_cache import CachedRows, cached_rows
from koja.data.rows import Padded, Row
from koja.data.schedule import Indices
from koja.errors import InputError, check_counts
from koja.recipes.ud.biaffine.encoder import Encoder, lower_layers
from koja.recipes.ud.biaffine.inputs import example
from koja.recipes.ud.biaffine.vocabulary import Vocabulary, describe_treebank
from koja.recipes.ud.data import Treebank
from koja.recipes.ud.sentences import ROOT, Sentence
from koja.system import devices
from koja.system.display import some_of

log = logging.getLogger(__name__)
_ROWS_VERSION = 1
_SENTENCES_AT_ONCE = 128
_PIECES_AT_ONCE = 512


class LabelledTreebank(Treebank):
    """A treebank with the vocabulary that the biaffine networks are built for."""

    def spec(self) -> dict[str, Any]:
        return super().spec() | {"vocabulary": self.described}

    @cached_property
    def described(self) -> dict[str, Any]:
        described = describe_treebank(self.training)
        if self.run_context.spec is None:
            return described
        _warn_of_differences(kept := self.run_context.spec["vocabulary"], described)
        return kept

    def new_symbol(self, sentence: Sentence) -> tuple[str, str] | None:
        known = self.described
        for word in sentence.words:
            if word.upos not in known["upos"]:
                return "a part of speech", word.upos
            if word.head and word.deprel != ROOT and word.deprel not in known["deprel"]:
                return "a relation", word.deprel
        if not known["spaces_in_words"] and (spaced := [own for own in sentence.tokens if len(own.form.split()) > 1]):
            return "a kind of word, with a space in it,", spaced[0].form
        return None


class BiaffineTreebank(LabelledTreebank):
    def __init__(
        self,
        *,
        encoder_layers: int,
        mixed_layers: int,
        fine_tune: bool,
        cache_device: str | None = None,
        **treebank: Any,
    ) -> None:
        super().__init__(**treebank)
        if fine_tune and cache_device not in (None, "cpu"):
            raise InputError("An encoder that is fine-tuned has no cache. Leave data.cache_device out.")
        self._cache_device = cache_device
        check_counts("model", encoder_layers=encoder_layers, mixed_layers=mixed_layers)
        self.encoder = {"layers": encoder_layers, "mixed_layers": mixed_layers, "fine_tune": fine_tune}

    def spec(self) -> dict[str, Any]:
        return super().spec() | {"encoder": self.encoder}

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
        vocabulary, tokenizer, loading = Vocabulary(self.described), self.backbone.plain_tokenizer(), Lock()
        device = devices.cache_device(self._cache_device)

        @cache
        def encoder() -> Encoder:
            with torch.random.fork_rng([]):
                return Encoder(
                    lower_layers(self.backbone, self.encoder["layers"]), tokenizer, self.encoder["mixed_layers"]
                ).to(device)

        def make(places: Sequence[int]) -> list[Row]:
            sentences = [kept[own] if own < len(kept) else self.validation[own - len(kept)] for own in places]
            rows = [example(own, vocabulary, tokenizer) for own in sentences]
            if not self.encoder["fine_tune"]:
                with loading:
                    loaded = encoder()
                _add_encoded(rows, loaded, device)
            return rows

        kept = self.training[self.kept]
        places = range(len(kept) + len(self.validation))
        key = [_ROWS_VERSION, self.fingerprint(), self.backbone.revision, self.encoder, self.max_length, len(places)]
        key += [version("torch"), version("transformers"), torch.backends.cpu.get_cpu_capability()]
        if self.run_context.spec is not None:  # Otherwise the vocabulary follows from the fingerprint.
            key.append(digest(self.described))
        options: Any = {"records_at_once": _SENTENCES_AT_ONCE, "in_threads": device.type == "cpu"}
        with devices.without_tf32():
            return cached_rows(
                "ud", key + devices.device_key(device), places, make, label="Encoding sentences", **options
            )


def _warn_of_differences(kept: dict[str, Any], described: dict[str, Any]) -> None:
    """Name what the parser cannot learn from sentences of amended data that it trains on all the same."""
    advice = "A new run with init_from can learn them."
    for tag in ("xpos", "feats"):
        if new := sorted(set(described[tag]) - set(kept[tag])):
            log.warning("The run began without the %s %s, which add nothing to the loss. %s", tag, some_of(new), advice)
    for name in ("lemmas", "splits"):
        if changed := [key.split("\t")[0] for key, own in described[name].items() if kept[name].get(key, own) != own]:
            log.warning(
                "The parser keeps the run's %s of %s, though this data has others. %s", name, some_of(changed), advice
            )


@torch.no_grad()
def _add_encoded(rows: list[Row], encoder: Encoder, device: torch.device) -> None:
    for indices in like_lengths(np.array([len(row["pieces"]) for row in rows]), _PIECES_AT_ONCE):
        batch = Padded.stack([{"pieces": rows[index]["pieces"]} for index in indices])
        encoded = encoder(batch["pieces"].to(device), batch.lengths["pieces"].to(device)).cpu()
        for index, states in zip(indices, encoded, strict=True):
            rows[index]["encoded"] = states[: len(rows[index]["pieces"])].half().numpy()
