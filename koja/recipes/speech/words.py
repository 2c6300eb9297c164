"""The words of a transcript with their times, from the likeliest way to align its letters with CTC's steps."""

import unicodedata
from collections.abc import Iterable
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

import numpy as np

from koja.recipes.speech.alphabet import BLANK, Alphabet


class Word(NamedTuple):
    word: str
    start: float
    """Seconds from the beginning of the recording."""
    end: float
    confidence: float
    """The network's probability for the word's least certain letter, from 0 to 1."""


class Aligned(NamedTuple):
    word: str
    steps: range
    confidence: float


def align(text: str, log_probabilities: np.ndarray, alphabet: Alphabet) -> list[Aligned]:
    """`text` must have been decoded from these [steps, alphabet] scores. Spaces count as blanks."""
    if not (words := _split(text, alphabet)):
        return []
    ids = alphabet.encode("".join(words))
    blank = np.logaddexp.reduce(log_probabilities[:, [BLANK, *alphabet.encode(" ")]], axis=1)
    # The even states are the blanks around the letters.
    scores = np.repeat(blank[:, None], 2 * len(ids) + 1, axis=1)
    scores[:, 1::2] = log_probabilities[:, ids]
    states = _best_path(scores, ids)
    firsts, ends = (np.searchsorted(states, np.arange(1, 2 * len(ids), 2), side) for side in ("left", "right"))
    peaks = np.exp([log_probabilities[first:end, own].max() for own, first, end in zip(ids, firsts, ends, strict=True)])
    return [
        Aligned(word, range(firsts[start], ends[stop - 1]), float(peaks[start:stop].min()))
        for word, (start, stop) in zip(words, pairwise(accumulate(map(len, words), initial=0)), strict=True)
    ]


def _best_path(scores: np.ndarray, ids: list[int]) -> np.ndarray:
    """Viterbi. A step stays in its state, goes to the next, or skips the blank between two letters that differ."""
    skip = np.full(scores.shape[1], -np.inf)
    skip[3::2] = np.where(np.diff(ids), 0, -np.inf)
    best, moves = np.full(2 + scores.shape[1], -np.inf), np.zeros(scores.shape, np.int8)
    best[2] = 0
    for step, own in enumerate(scores):
        ways = np.stack([best[2:], best[1:-1], best[:-2] + skip])
        moves[step], best[2:] = ways.argmax(0), ways.max(0) + own
    path = [scores.shape[1] - 1 - int(best[-2] > best[-1])]
    for own in moves[:0:-1]:
        path.append(path[-1] - int(own[path[-1]]))
    return np.array(path[::-1])


def _split(text: str, alphabet: Alphabet) -> list[str]:
    """Where the transcripts had no spaces, each kana or Han character stands for a word."""
    if " " in alphabet.letters:
        return text.split()
    runs = (("".join(letters), is_unspaced) for is_unspaced, letters in groupby(text, _is_unspaced))
    return [word for run, is_unspaced in runs for word in (run if is_unspaced else [run])]


def join(words: Iterable[Word], *, is_spaced: bool) -> str:
    """Join words by spaces. Unless the model `is_spaced`, there is none beside a kana or Han character."""
    parts: list[str] = []
    for word, *_ in words:
        runs_on = not is_spaced and parts and (_is_unspaced(parts[-1][-1]) or _is_unspaced(word[0]))
        parts += [word] if runs_on or not parts else [" ", word]
    return "".join(parts)


def _is_unspaced(letter: str) -> bool:
    return unicodedata.name(letter, "").startswith(("CJK", "HIRAGANA", "KATAKANA", "IDEOGRAPHIC"))
