"""A sentence as one sequence: its fine tokens, then a row of word vectors for each selected word."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from koja.data.rows import Row
from koja.recipes.ud.embeds.tokens import Specials
from koja.recipes.ud.sentences import BLANK, Sentence, Word

NO_ARC = "_"
OPENING, SEPARATOR = "SYM.", "SYM|_"
ALL_ROWS_BELOW = 62
"""Words."""
SPARE_ROWS_UP_TO = 2000
"""Positions. It is no cap: needed rows are always taken."""


def tag(word: Word) -> str:
    return word.upos if word.feats == BLANK else f"{word.upos}|{word.feats}"


def arc_label(word: Word, place: int) -> str:
    """For the word at `place`, counted from 0."""
    side = "" if not word.head else "l-" if word.head > place + 1 else "r-"
    return f"{tag(word)}|{side}{word.deprel}"


def inventory(sentences: Iterable[Sentence]) -> list[str]:
    labels = {"SYM", OPENING, SEPARATOR}
    for sentence in sentences:
        for place, word in enumerate(sentence.words):
            labels.update(f"{part}{word.upos}{dot}" for part in ("", "B-", "I-") for dot in ("", "."))
            labels.update((f"{tag(word)}|{NO_ARC}", arc_label(word, place)))
    return sorted(labels)


def needed_rows(words: Sequence[Word]) -> list[bool]:
    """An arc is labelled in the row of its left end."""
    left_ends = {place if not word.head else min(place, word.head - 1) for place, word in enumerate(words)}
    return [place in left_ends for place in range(len(words))]


def row_cost(row: int, words: int) -> int:
    return words - row + 1


def sequence_length(fine_tokens: int, rows: Iterable[int], words: int) -> int:
    return 2 + fine_tokens + sum(row_cost(row, words) for row in rows)


def select_rows(needed: Sequence[bool], fine_tokens: int, *, spare_rows: bool = True) -> list[int]:
    words = len(needed)
    rows = [row for row in range(words) if needed[row] or (spare_rows and words < ALL_ROWS_BELOW)]
    total = sequence_length(fine_tokens, rows, words)
    for row in sorted(set(range(words)) - set(rows)) if spare_rows else ():
        if total + row_cost(row, words) <= SPARE_ROWS_UP_TO:
            rows.append(row)
            total += row_cost(row, words)
    return sorted(rows)


def runs_of_rows(costs: Sequence[int], room: int) -> Iterator[range]:
    """Group successive rows so that each group costs at most `room` positions. A row that costs more stands alone."""
    start, used = 0, 0
    for place, cost in enumerate(costs):
        if used and used + cost > room:
            yield range(start, place)
            start, used = place, 0
        used += cost
    if used:
        yield range(start, len(costs))


def labels_of(words: Sequence[Word], fine_counts: Sequence[int], rows: Iterable[int]) -> list[str]:
    labels = [OPENING]
    for word, count, is_needed in zip(words, fine_counts, needed_rows(words), strict=True):
        own = word.upos + "." * (not is_needed)
        labels += [own] if count == 1 else [f"B-{own}", *[f"I-{own}"] * (count - 1)]
    labels.append(SEPARATOR)
    arcs = [arc_label(word, place) for place, word in enumerate(words)]
    unrelated = [f"{tag(word)}|{NO_ARC}" for word in words]
    for i in rows:
        labels.append(unrelated[i] if words[i].head else arcs[i])
        for j in range(i + 1, len(words)):
            labels.append(arcs[j] if words[j].head == i + 1 else arcs[i] if words[i].head == j + 1 else unrelated[j])
        labels.append(SEPARATOR)
    return labels


def first_part(fine: Sequence[int], specials: Specials) -> Row:
    places = np.arange(1 + len(fine), dtype=np.int32)
    return {"tokens": np.array([specials.bos, *fine], np.int32), "vector_of_token": places, "vectors": places}


def whole_sequence(
    fine: Sequence[int], coarse: Sequence[Sequence[int]], rows: Iterable[int], specials: Specials
) -> Row:
    """Ids only. The model sums the embeddings of `tokens` into vectors, and lays those out as `vectors` says."""
    separator = 1 + len(fine)
    words = range(separator + 1, separator + 1 + len(coarse))
    columns = {
        "tokens": [specials.bos, *fine, specials.eos, *(token for ids in coarse for token in ids)],
        "vector_of_token": [
            *range(separator + 1),
            *(word for word, ids in zip(words, coarse, strict=True) for _ in ids),
        ],
        "vectors": [*range(separator + 1), *(vector for row in rows for vector in (*words[row:], separator))],
    }
    return {name: np.array(values, np.int32) for name, values in columns.items()}


def spread(sequence: Row, max_positions: int) -> Iterator[Row]:
    """Deal a labelled sequence's rows out to sequences that fit, each of which begins with the whole first part."""
    vectors = sequence["vectors"]
    ends = np.flatnonzero(vectors == vectors[-1]) + 1  # A separator ends the first part and each row.
    for run in runs_of_rows(np.diff(ends).tolist(), max_positions - ends[0]):
        places = np.r_[: ends[0], ends[run.start] : ends[run.stop]]
        yield sequence | {name: sequence[name][places] for name in ("vectors", "labels")}
