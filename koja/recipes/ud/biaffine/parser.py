"""Raw text to trees in one pass of the encoder: find the words, then tag and attach them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from koja.data.rows import Padded
from koja.errors import check_counts, check_number
from koja.models.backbones import Backbone, load_skeleton, load_tokenizer, save_skeleton
from koja.recipes.ud.biaffine.encoder import Encoder, lower_layers
from koja.recipes.ud.biaffine.inputs import ENDS_MULTIWORD, ENDS_WORD, INSIDE, text_inputs, word_inputs
from koja.recipes.ud.biaffine.network import CharacterReader, Characters, WordReader, Words
from koja.recipes.ud.biaffine.vocabulary import TAGS, Vocabulary
from koja.recipes.ud.parser import Parser, Request, text_of
from koja.recipes.ud.sentences import ROOT, Sentence, Word
from koja.recipes.ud.text import token_spans
from koja.recipes.ud.trees import best_tree


class BiaffineParser(Parser):
    def __init__(
        self,
        spec: dict[str, Any],
        *,
        character_width: int,
        word_width: int,
        word_layers: int,
        dropout: float,
        saved_files: Path | None = None,
    ) -> None:
        super().__init__(spec)
        check_counts("model.network", word_layers=word_layers)
        for name, width in (("character_width", character_width), ("word_width", word_width)):
            check_number(f"model.network.{name}", width, whole=True, at_least=8)
        check_number("model.network.dropout", dropout, at_least=0, below=1)
        self.vocabulary = Vocabulary(spec["vocabulary"])
        self.encoder, self.tokenizer = self.make_encoder(spec, saved_files)
        self.characters = CharacterReader(self.vocabulary, self.encoder.width, character_width, dropout)
        self.words = WordReader(self.vocabulary, self.encoder.width, character_width, word_width, word_layers, dropout)

    def make_encoder(self, spec: dict[str, Any], saved_files: Path | None) -> tuple[Any, Any]:
        """Return the layer that gives each subword piece a vector, and its tokenizer."""
        settings = spec["encoder"]
        if saved_files is None:
            backbone = Backbone(*spec["backbone"])
            model, tokenizer = lower_layers(backbone, settings["layers"]), backbone.plain_tokenizer()
        else:
            model, tokenizer = load_skeleton(saved_files), load_tokenizer(saved_files)
        return Encoder(model, tokenizer, settings["mixed_layers"], fine_tune=settings["fine_tune"]), tokenizer

    def save_files(self, folder: Path) -> None:
        save_skeleton(folder, self.encoder.model.config, self.tokenizer)

    def forward(self, batch: Padded) -> tuple[Characters, Words]:
        """For a batch whose words are known."""
        encoded = self._encode(batch)
        characters = self.characters(batch, encoded)
        return characters, self.words(batch, encoded, characters, batch["piece_of_character"])

    def analyse(self, requests: Sequence[Request], batch: Padded | None = None) -> list[Sentence]:
        """`batch` is the requests' `text_inputs`, if those are at hand."""
        if batch is None:
            rows = [text_inputs(text_of(request), self.vocabulary, self.tokenizer) for request in requests]
            batch = Padded.stack(rows).to(self.device)
        encoded = self._encode(batch)
        characters = self.characters(batch, encoded)
        sentences = [
            self._find_words(request, boundaries, edits) if isinstance(request, str) else request
            for request, boundaries, edits in zip(requests, characters.boundaries, characters.split_edits, strict=True)
        ]
        found = Padded.stack([word_inputs(sentence, self.vocabulary) for sentence in sentences]).to(self.device)
        return self._annotate(sentences, self.words(found, encoded, characters, batch["piece_of_character"]))

    def _encode(self, batch: Padded) -> Tensor:
        return batch["encoded"] if "encoded" in batch else self.encoder(batch["pieces"], batch.lengths["pieces"])

    def _find_words(self, text: str, boundaries: Tensor, split_edits: Tensor) -> Sentence:
        ends = (boundaries.softmax(-1)[:, INSIDE] < 0.5).tolist()
        is_multiword = (boundaries[:, ENDS_MULTIWORD] > boundaries[:, ENDS_WORD]).tolist()
        edits = split_edits.argmax(-1).tolist()
        spans = token_spans(text, ends, self.vocabulary.spaces_in_words)
        forms = [
            self.vocabulary.split(text[start:end], edits[start:end]) if is_multiword[end - 1] else [text[start:end]]
            for start, end in spans
        ]
        return Sentence.from_spans(text, spans, forms)

    def _annotate(self, sentences: list[Sentence], words: Words) -> list[Sentence]:
        heads = np.zeros(words.arcs.shape[:2], np.int64)
        for own, arcs, sentence in zip(heads, words.arcs.cpu().numpy(), sentences, strict=True):
            count = len(sentence.words)
            own[:count] = best_tree(arcs[:count, : count + 1])
        scores = words.tags | {"deprel": self.words.label(words, torch.from_numpy(heads).to(self.device))}
        labels = [
            [[self.vocabulary.entries[name][own] for own in row] for row in scores[name].argmax(-1).tolist()]
            for name in (*TAGS, "deprel")
        ]
        annotated, lemma_edits = [], words.lemma_edits.argmax(-1).tolist()
        for sentence, edits, *columns in zip(sentences, lemma_edits, heads.tolist(), *labels, strict=True):
            done, letter = [], 0
            for word, head, upos, xpos, feats, deprel in zip(sentence.words, *columns, strict=False):
                lemma = self.vocabulary.lemma(word.form, upos, edits[letter : letter + len(word.form)])
                done.append(Word(word.form, lemma, upos, xpos, feats, head, deprel if head else ROOT, word.misc))
                letter += len(word.form) + 1
            annotated.append(sentence.with_words(done))
        return annotated
