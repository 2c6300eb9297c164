"""The token classifier, and parsing with it in two passes: the first part alone, then the whole sequence."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from koja.data.buckets import like_lengths
from koja.data.rows import Padded, Row
from koja.errors import check_number
from koja.models.backbones import Backbone, load_skeleton, load_tokenizer, save_skeleton
from koja.models.layers import take
from koja.recipes.ud.embeds import layout
from koja.recipes.ud.embeds.decoding import Decoder
from koja.recipes.ud.embeds.kernels import speed_up
from koja.recipes.ud.embeds.tokens import Specials, Tokens
from koja.recipes.ud.parser import Parser, Request
from koja.recipes.ud.sentences import Sentence, Span
from koja.recipes.ud.text import token_spans

_POSITIONS_AT_ONCE = 1024


class _Pieces(NamedTuple):
    ids: list[int]
    continues: list[bool | None]
    """As `Decoder.best_path` takes it."""
    offsets: list[Span]
    """In the text, if the words are yet to be found."""


class EmbedsParser(Parser):
    def __init__(self, spec: dict[str, Any], *, dropout: float = 0.1, saved_files: Path | None = None) -> None:
        super().__init__(spec)
        check_number("model.network.dropout", dropout, at_least=0, below=1)
        if saved_files is None:
            source = Backbone(*spec["backbone"])
            model, coarse = source.model(), source.plain_tokenizer()
        else:
            model, coarse = load_skeleton(saved_files), load_tokenizer(saved_files)
        text_config = model.config.get_text_config()
        model.config.use_cache = text_config.use_cache = False
        speed_up(model)
        self.config = model.config
        self.backbone = (model.get_encoder() if model.config.is_encoder_decoder else model).train()
        self.backbone.get_input_embeddings().requires_grad_(False)
        self.backbone.is_pretrained = True
        self.dropout = nn.Dropout(dropout)
        width = getattr(text_config, "word_embed_proj_dim", text_config.hidden_size)  # OPT projects its output
        self.head = nn.Linear(width, len(spec["labels"]))
        nn.init.normal_(self.head.weight, std=0.02)
        nn.init.zeros_(self.head.bias)
        self.tokens = Tokens(coarse, Specials(**spec["specials"]))
        self.decoder = Decoder(spec["labels"])
        self.max_positions: int = spec["max_positions"]
        self.spare_rows: bool = spec["spare_rows"]
        self.spaces_in_words: bool = spec["spaces_in_words"]

    def save_files(self, folder: Path) -> None:
        save_skeleton(folder, self.config, self.tokens.coarse)

    def save_for_transformers(self, folder: Path) -> str:
        from koja.recipes.ud.embeds.classifier import write_classifier

        return write_classifier(self.backbone, self.head, self.decoder.labels, self.tokens, folder)

    def blocks_to_shard(self) -> list[nn.Module]:
        """The backbone's layers, unless it drops some at random, which would put the ranks out of step."""
        drops = any(rate for name, rate in self.config.to_dict().items() if name.endswith("layerdrop"))
        kinds = () if drops else getattr(self.backbone, "_no_split_modules", None) or ()
        stacks = (own for own in self.backbone.modules() if isinstance(own, nn.ModuleList))
        return [layer for stack in stacks for layer in stack if type(layer).__name__ in kinds]

    def embed(self, batch: Padded) -> Tensor:
        """[sentences, positions, hidden]"""
        tokens = self.backbone.get_input_embeddings()(batch["tokens"]) * batch.mask("tokens")[..., None]
        owners = batch["vector_of_token"][..., None].expand_as(tokens)
        return take(tokens.new_zeros(tokens.shape).scatter_add_(1, owners, tokens), batch["vectors"])

    def forward(self, batch: Padded) -> Tensor:
        """[sentences, positions, labels]"""
        output = self.backbone(inputs_embeds=self.embed(batch), attention_mask=batch.mask("vectors").long())
        return self.head(self.dropout(output.last_hidden_state))

    def fits(self, request: Request) -> bool:
        """Leaves room for the first part and two of the longest rows."""
        return super().fits(request) and 3 * len(self._pieces(request).ids) + 4 <= self.max_positions

    def analyse(self, requests: Sequence[Request]) -> list[Sentence]:
        pieces = [self._pieces(request) for request in requests]
        first_parts = self._run([layout.first_part(own.ids, self.tokens.specials) for own in pieces])
        tagged = [
            self._words(request, own, self.decoder.best_path(logits[1:], own.continues))
            for request, own, logits in zip(requests, pieces, first_parts, strict=True)
        ]
        passes = [
            (index, rows, sequence)
            for index, (sentence, tags) in enumerate(tagged)
            for rows, sequence in self._passes(sentence, tags, pieces[index].ids)
        ]
        row_logits: list[dict[int, np.ndarray]] = [{} for _ in requests]
        for (index, rows, _), logits in zip(passes, self._run([sequence for *_, sequence in passes]), strict=True):
            costs = [layout.row_cost(row, len(tagged[index][0].words)) for row in rows]
            bounds = pairwise(accumulate(costs, initial=2 + len(pieces[index].ids)))
            row_logits[index] |= {row: logits[start : end - 1] for row, (start, end) in zip(rows, bounds, strict=True)}
        return [
            self.decoder.tree(sentence, tags, rows) for (sentence, tags), rows in zip(tagged, row_logits, strict=True)
        ]

    def _pieces(self, request: Request) -> _Pieces:
        if isinstance(request, Sentence):
            # One word too long for the backbone is read by its beginning.
            by_word = [ids[: max(1, (self.max_positions - 4) // 2)] for ids in self.tokens.fine_ids(request)]
            inner: list[bool | None] = [place > 0 for ids in by_word for place in range(len(ids))]
            return _Pieces([token for ids in by_word for token in ids], inner, [])
        encoding = self.tokens.fine.encode(request, add_special_tokens=False)
        offsets = encoding.offsets or [(0, len(request))]
        continues: list[bool | None] = [False]
        for (_, end), (start, _) in pairwise(offsets):
            gap = request[end:start]
            must_end = "\n" in gap or (" " in gap and not self.spaces_in_words)
            continues.append(True if start < end else False if must_end else None)  # bytes of one character overlap
        return _Pieces(encoding.ids or [self.tokens.specials.unknown], continues, offsets)

    def _words(self, request: Request, pieces: _Pieces, path: list[str]) -> tuple[Sentence, list[str]]:
        """The sentence, and a first-part tag for each of its words."""
        openings = [place for place, tag in enumerate(path) if not tag.startswith("I-")]
        if isinstance(request, Sentence):
            return request, [path[place] for place in openings]
        ends = [False] * len(request)
        for place in openings[1:]:
            ends[len(request[: pieces.offsets[place][0]].rstrip()) - 1] = True
        spans = token_spans(request, ends, self.spaces_in_words)
        starts = [start for start, _ in pieces.offsets]
        tags = [path[max(0, bisect_right(starts, start) - 1)] for start, _ in spans]
        return Sentence.from_spans(request, spans), tags

    def _passes(self, sentence: Sentence, tags: list[str], fine: list[int]) -> Iterator[tuple[list[int], Row]]:
        """The selected rows, over several sequences if one would be longer than the model has been trained on."""
        rows = layout.select_rows([not tag.endswith(".") for tag in tags], len(fine), spare_rows=self.spare_rows)
        costs, room = [layout.row_cost(row, len(tags)) for row in rows], self.max_positions - 2 - len(fine)
        coarse = self.tokens.coarse_ids(sentence)
        for run in layout.runs_of_rows(costs, room):
            if costs[run.start] <= room:
                group = rows[run.start : run.stop]
                yield group, layout.whole_sequence(fine, coarse, group, self.tokens.specials)

    def _run(self, sequences: list[Row]) -> list[np.ndarray]:
        lengths = np.array([len(sequence["vectors"]) for sequence in sequences])
        results: dict[int, np.ndarray] = {}
        for indices in like_lengths(lengths, _POSITIONS_AT_ONCE):
            logits = self(Padded.stack([sequences[index] for index in indices]).to(self.device)).float().cpu().numpy()
            results |= {index: own[: lengths[index]] for index, own in zip(indices.tolist(), logits, strict=True)}
        return [results[index] for index in range(len(sequences))]
