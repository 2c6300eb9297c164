"""koja's loader of name pairs, beside one that gathers each batch's strings and tokenises them."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from koja.recipes.names.data import PairedNames
from koja.recipes.names.tokens import END, UNKNOWN, tokenise
from scripts.running import ratios, spread

_ROUNDS = 7
_SECONDS = 1.0
_SIZES = (512, 256), (5000, 5000)
"""The default batch and micro-batch, and the reference's."""


def beside_tokenising(path: str | None) -> None:
    torch.set_num_threads(1)
    print("| Batch | koja | Tokenising each batch | Ratio |\n| --- | --- | --- | --- |")
    for batch_size, micro_batch_size in _SIZES:
        data = PairedNames(path, batch_size=batch_size, micro_batch_size=micro_batch_size)
        loaders = (step.records for step in data.train_dataloader()), _tokenising(data)
        ours, theirs = zip(*([*map(_pairs_a_second, loaders)] for _ in range(_ROUNDS)), strict=True)
        rates = (spread([rate / 1000 for rate in own], "k") for own in (ours, theirs))
        print(f"| {batch_size} | {' | '.join(rates)} | {spread(ratios(ours, theirs), '×')} |")


def _tokenising(data: PairedNames) -> Iterator[int]:
    """The same pairs, from strings that are in memory already."""
    schedule = data.schedule(0)
    tables = [(own, np.array(own.names(own.training_rows), object)) for own in data.records.values()]
    for step in itertools.count():
        batch: list[Any] = []
        for rows, (records, names) in zip(schedule[step].T, tables, strict=True):
            ids = records.vocabulary.ids
            spelt = [[*(ids.get(token, UNKNOWN) for token in tokenise(name)), END] for name in names[rows]]
            batch += (
                pad_sequence([*map(torch.tensor, spelt)], batch_first=True),
                records.years[records.training_rows[rows]],
            )
        yield len(batch[0])


def _pairs_a_second(sizes: Iterator[int]) -> float:
    next(sizes)
    pairs, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < _SECONDS:
        pairs += next(sizes)
    return pairs / elapsed
