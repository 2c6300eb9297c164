"""The trained layers: one reader of characters, which finds the words, and one of words, which analyses them."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from koja.data.rows import Padded
from koja.models.layers import BidirectionalLSTM, SequenceDropout, take
from koja.recipes.ud.biaffine.inputs import KINDS, PIECE_EDGES, PLACES_IN_TOKEN
from koja.recipes.ud.biaffine.vocabulary import TAGS, UNKNOWN, Vocabulary

_MAX_DISTANCE = 24
_LSTM_GAIN = 3
"""An LSTM's output lies within ±1, and would count for little beside the normalised states that it is added to."""


class Characters(NamedTuple):
    states: Tensor
    """[sentences, characters, width]"""
    boundaries: Tensor
    tags: Tensor
    """The UPOS of each character's word. Learning it teaches where words end; nothing else reads it."""
    split_edits: Tensor


class Words(NamedTuple):
    tags: dict[str, Tensor]
    lemma_edits: Tensor
    """[sentences, letters, edits]"""
    arcs: Tensor
    """[sentences, words, 1 + words]: each word's score for each head, the root first."""
    as_dependent: Tensor
    as_head: Tensor


class Convolutions(nn.Module):
    """Residual convolutions that see zeros past a sequence's end, however it is padded."""

    def __init__(self, width: int, layers: int, kernel: int, dropout: float) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(layers))
        self.filters = nn.ModuleList(nn.Conv1d(width, width, kernel, padding="same") for _ in range(layers))
        self.dropout = SequenceDropout(dropout)

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        for norm, convolve in zip(self.norms, self.filters, strict=True):
            states = states + convolve((self.dropout(norm(states)) * mask[..., None]).mT).mT.relu()
        return states


class Embedding(nn.Embedding):
    """In training, reads a share of its inputs as unknown, which is what many will be later."""

    def __init__(self, entries: int, width: int, unknown_share: float = 0.0) -> None:
        super().__init__(entries, width)
        nn.init.normal_(self.weight, std=0.3)
        self.unknown_share = unknown_share

    def forward(self, input: Tensor) -> Tensor:
        if self.training and self.unknown_share:
            input = input.masked_fill(torch.rand(input.shape, device=input.device) < self.unknown_share, UNKNOWN)
        return super().forward(input)


class CharacterReader(nn.Module):
    def __init__(self, vocabulary: Vocabulary, encoder_width: int, width: int, dropout: float) -> None:
        super().__init__()
        self.embeddings = nn.ModuleDict(
            {
                "characters": Embedding(vocabulary.size("characters"), width, dropout / 3),
                "bigrams": Embedding(vocabulary.size("bigrams"), width, dropout),
                "kinds": Embedding(KINDS, width),
                "piece_edges": Embedding(PIECE_EDGES, width),
            }
        )
        self.dropout = SequenceDropout(dropout)
        self.from_encoder = nn.Linear(encoder_width, width)
        self.context = Convolutions(width, 1, 5, dropout)
        self.lstm = BidirectionalLSTM(width, width // 2)
        self.norm = nn.LayerNorm(width)
        self.boundaries = nn.Linear(width, 3)
        self.tags = nn.Linear(width, vocabulary.size("upos"))
        self.split_edits = nn.Linear(width, vocabulary.size("split_edits"))

    def forward(self, batch: Padded, encoded: Tensor) -> Characters:
        states = take(self.from_encoder(self.dropout(encoded)), batch["piece_of_character"])
        for name, embed in self.embeddings.items():
            states = states + embed(batch[name])
        states = self.context(states, batch.mask("characters"))
        states = states + _LSTM_GAIN * self.lstm(self.dropout(states), batch.lengths["characters"])
        states = self.dropout(self.norm(states))
        return Characters(states, self.boundaries(states), self.tags(states), self.split_edits(states))


class WordReader(nn.Module):
    """Tags and lemmas are read from the first LSTM layer, and biaffine arcs (Dozat and Manning, 2017) from the last."""

    def __init__(
        self, vocabulary: Vocabulary, encoder_width: int, letter_width: int, width: int, layers: int, dropout: float
    ) -> None:
        super().__init__()
        self.dropout = SequenceDropout(dropout)
        self.letters = Embedding(vocabulary.size("characters"), letter_width, dropout / 6)
        self.letter_kinds = Embedding(KINDS, letter_width)
        self.spelling = Convolutions(letter_width, 1, 5, dropout / 2)
        self.forms = Embedding(vocabulary.size("forms"), width, dropout)
        self.places_in_token = Embedding(PLACES_IN_TOKEN, width)
        self.from_encoder = nn.Linear(encoder_width, width)
        self.from_letters = nn.Linear(5 * letter_width, width)
        self.lstms = nn.ModuleList(BidirectionalLSTM(width, width // 2) for _ in range(layers))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(layers + 1))
        self.tags = nn.ModuleDict({tag: nn.Linear(width, vocabulary.size(tag)) for tag in TAGS})
        self.word_to_letter = nn.Linear(width, letter_width)
        self.lemma_edits = nn.Sequential(nn.ReLU(), nn.Linear(letter_width, vocabulary.size("lemma_edits")))
        self.root = nn.Parameter(torch.randn(width))
        self.arc_width, self.label_width = width // 2, width // 6
        self.as_dependent = nn.Linear(width, self.arc_width + self.label_width)
        self.as_head = nn.Linear(width, self.arc_width + self.label_width)
        self.arcs = nn.Linear(self.arc_width, self.arc_width)
        self.distances = nn.Linear(self.arc_width, 2 * _MAX_DISTANCE + 1)
        self.labels = nn.Linear((self.label_width + 1) ** 2, vocabulary.size("deprel"))
        for layer in (self.arcs, self.distances, self.labels):
            nn.init.zeros_(layer.weight)

    def forward(self, batch: Padded, encoded: Tensor, characters: Characters, piece_of_character: Tensor) -> Words:
        letters = self.letters(batch["letters"]) + self.letter_kinds(batch["letter_kinds"])
        letters = self.spelling(letters, batch.mask("letters"))
        states = self._embed(batch, encoded, characters.states, piece_of_character, letters)
        layers = []
        states = self.norms[0](states)
        for lstm, norm in zip(self.lstms, self.norms[1:], strict=True):
            states = norm(states + _LSTM_GAIN * lstm(self.dropout(states), batch.lengths["forms"]))
            layers.append(states)
        tagged = self.dropout(layers[0])
        lemma_edits = self.lemma_edits(letters + take(self.word_to_letter(tagged), batch["word_of_letter"]))
        rooted = torch.cat([self.root.expand(len(states), 1, -1), states], 1)
        sizes = self.arc_width, self.label_width
        dependent, as_dependent = self.dropout(self.as_dependent(self.dropout(states)).relu()).split(sizes, -1)
        head, as_head = self.dropout(self.as_head(self.dropout(rooted)).relu()).split(sizes, -1)
        arcs = self._score_arcs(dependent, head, batch.lengths["forms"])
        return Words({tag: head(tagged) for tag, head in self.tags.items()}, lemma_edits, arcs, as_dependent, as_head)

    def label(self, words: Words, heads: Tensor) -> Tensor:
        """[sentences, words, relations], for each word under the given head."""
        dependent, head = (
            nn.functional.pad(side, (0, 1), value=1.0) for side in (words.as_dependent, take(words.as_head, heads))
        )
        return self.labels((dependent[..., :, None] * head[..., None, :]).flatten(-2))

    def _embed(
        self, batch: Padded, encoded: Tensor, characters: Tensor, piece_of_character: Tensor, letters: Tensor
    ) -> Tensor:
        first, last = batch["word_spans"].unbind(-1)
        start, end = piece_of_character.gather(1, first), piece_of_character.gather(1, last)
        pieces = torch.arange(encoded.shape[1], device=encoded.device)
        covered = ((start[..., None] <= pieces) & (pieces <= end[..., None])).to(encoded.dtype)
        meaning = covered / covered.sum(-1, keepdim=True) @ encoded
        owners = batch["word_of_letter"][..., None].expand_as(letters)
        present = letters.relu() * batch.mask("letters")[..., None]
        pooled = present.new_zeros(*first.shape, letters.shape[-1]).scatter_reduce(1, owners, present, "amax")
        ends = take(letters, batch["letter_spans"].flatten(1)).reshape(*first.shape, -1)
        spelling = torch.cat(
            [self.dropout(torch.cat([pooled, ends], -1)), take(characters, first), take(characters, last)], -1
        )
        return (
            self.from_encoder(self.dropout(meaning))
            + self.from_letters(spelling)
            + self.forms(batch["forms"])
            + self.places_in_token(batch["places_in_token"])
        )

    def _score_arcs(self, dependent: Tensor, head: Tensor, lengths: Tensor) -> Tensor:
        places = torch.arange(head.shape[1], device=head.device)
        offsets = places - places[1:, None]
        # No word heads itself, so the entry for offset 0 is free to score the root.
        distances = (offsets.clamp(-_MAX_DISTANCE, _MAX_DISTANCE) * (places > 0)) + _MAX_DISTANCE
        scores = self.arcs(dependent) @ head.mT / len(self.arcs.weight) ** 0.25
        scores = scores + self.distances(dependent).gather(2, distances.expand(len(head), -1, -1))
        return scores.float().masked_fill((offsets == 0) | (places > lengths[:, None, None]), -1e4)
