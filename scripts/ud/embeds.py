"""ud_embeds: whether its labels hold whole trees, and how fast it trains."""

import time
from collections.abc import Sequence
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForTokenClassification

from koja.recipes.ud.embeds import layout
from koja.recipes.ud.embeds.data import EmbedsTreebank
from koja.recipes.ud.embeds.decoding import Decoder
from koja.recipes.ud.parser import Document
from koja.recipes.ud.sentences import Word
from koja.recipes.ud.sources import read_files
from scripts.running import spread
from scripts.stopwatch import training_seconds

_BACKBONE = "distilbert/distilgpt2"


def decode_gold_labels(files: Sequence[Path]) -> None:
    for file in files:
        sentences = list(read_files([file], None)[0].values())
        labels = layout.inventory(sentences)
        decoder, ids, one_hot = Decoder(labels), {own: i for i, own in enumerate(labels)}, 20 * np.eye(len(labels))
        right = {True: 0, False: 0}
        for gold in sentences:
            count = len(gold.words)
            for spare_rows in right:
                rows = layout.select_rows(layout.needed_rows(gold.words), count, spare_rows=spare_rows)
                logits = one_hot[[ids[label] for label in layout.labels_of(gold.words, [1] * count, rows)]]
                bounds = pairwise(accumulate((layout.row_cost(row, count) for row in rows), initial=2 + count))
                by_row = {row: logits[start : end - 1] for row, (start, end) in zip(rows, bounds, strict=True)}
                found = decoder.tree(gold.unannotated(), ["X"] * count, by_row)
                right[spare_rows] += [*map(_predicted, found.words)] == [*map(_predicted, gold.words)]
        print(f"{file.name}: of {len(sentences)}, {right[True]} from the selected rows, {right[False]} from the needed")


def _predicted(word: Word) -> tuple[object, ...]:
    return word.upos, word.feats, word.head, word.deprel


def training_rate(train: Path, count: int, rounds: int, work: Path) -> None:
    """Each way makes one pass over the same random sentences, on two cores."""
    whole = EmbedsTreebank(path=str(train), backbone=_BACKBONE, batch_size=1, max_length=2048)
    chosen = np.random.default_rng(0).choice(whole.kept, count, replace=False)
    file = work / "chosen.conllu"
    file.write_text(str(Document(whole.training[index] for index in chosen)), encoding="utf-8")
    print(f"{count} sentences of {whole.lengths[chosen].mean():.0f} positions on average")
    shared = "data=ud", "model=ud_embeds", f"data.path={file}", "data.held_out_share=0", "max_epochs=1"
    ways = {"defaults": (), **{own: (own,) for own in ("trainer.devices=2", "data.spare_rows=false")}}
    ratios: dict[str, list[float]] = {name: [] for name in ways}
    reference = []
    for attempt in range(rounds):
        reference.append(_reference_seconds(whole, chosen))
        for place, (name, overrides) in enumerate(ways.items()):
            ratios[name].append(reference[-1] / training_seconds(work / f"{attempt}-{place}", *shared, *overrides))
    print("The reference way:", spread([count / seconds for seconds in reference], " sentences a second"))
    for name, own in ratios.items():
        print(f"koja, {name}: {spread(own, '×')}")


def _reference_seconds(data: EmbedsTreebank, chosen: np.ndarray) -> float:
    """Transformers' own classifier, a sentence a step, on embeddings that the dataset sums. Its AdamW is fused too."""
    torch.set_num_threads(2)
    model = AutoModelForTokenClassification.from_pretrained(_BACKBONE, num_labels=len(data.labels)).train()
    table = model.get_input_embeddings().weight.detach()
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5, weight_decay=0, fused=True)
    started = time.perf_counter()
    for index in chosen:
        row = {name: torch.tensor(values).long() for name, values in data.rows[index].items()}
        vectors = torch.zeros(len(row["tokens"]), table.shape[1]).index_add_(
            0, row["vector_of_token"], table[row["tokens"]]
        )
        model(inputs_embeds=vectors[row["vectors"]][None], labels=row["labels"][None]).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return time.perf_counter() - started
