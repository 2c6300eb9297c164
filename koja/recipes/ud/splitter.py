"""Finds where sentences end in running text, with a linear classifier that is learnt from the treebank.

It looks at the characters and words on both sides of a place, and at what the sentence has opened so far. Learning uses
only arithmetic that every machine rounds alike, so the weights follow from the sentences alone.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import chain, compress, groupby
from typing import Any

import numpy as np

from koja.recipes.ud.sentences import Sentence
from koja.recipes.ud.text import is_attached
from koja.seeding import numpy_generator

VERSION = 2
MAX_SENTENCES = 10_000
_MAX_CHARACTERS = 10_000
"""Text without any sentence end is cut after so many, which bounds the memory."""
_REACH = 24
"""This many characters are read on each side of a place."""
_ORDERS = 3
_ROUNDS, _RATE, _DECAY, _SCALE = 200, 0.1, 5.0, 1000
_LEAST_WEIGHT, _LEAST_JOINT_SHARE = 0.01, 0.02
_PARAGRAPH_BREAK = re.compile(r"(\r\n|\r(?!\n)|\n)\s*?(\r|\n)|[\f\u2029]")
_LINE_BREAK = re.compile(r"\r\n|\r|\n")
_LETTER_AND_GAP = re.compile(r"(\S)(\s*)")


class Splitter:
    def __init__(self, learnt: dict[str, Any]) -> None:
        self._weights: dict[str, int] = dict(zip(learnt["features"], learnt["weights"], strict=True))
        self._joints, self._is_spaced = set(learnt["joints"]), learnt["is_spaced"]

    def split(self, blocks: Iterable[str]) -> Iterator[str]:
        """Cut a text, which may arrive in any pieces, into sentences. Each keeps the white space that follows it."""
        text = ""
        for block in chain(blocks, [None]):
            text, start = unicodedata.normalize("NFC", text + (block or "")), 0
            while (end := self._end_of_sentence(text, start, is_whole=block is None)) is not None:
                yield text[start:end]
                start = end
            text = text[start:]
        if text.strip():
            yield text

    def _end_of_sentence(self, text: str, start: int, *, is_whole: bool) -> int | None:
        for place, gap, features in _places(text, start, self._joints, is_whole=is_whole, is_spaced=self._is_spaced):
            if _PARAGRAPH_BREAK.search(gap) or place - start > _MAX_CHARACTERS:
                return place
            is_closing = not gap and unicodedata.category(text[place]) in ("Pe", "Pf")
            if not is_closing and sum(self._weights.get(own, 0) for own in features) > 0:
                return place
        return None


def learn(sentences: Sequence[Sentence]) -> dict[str, Any]:
    """Return plain JSON values for `Splitter`. Each sentence is seen before its real successor, and before others."""
    texts = [unicodedata.normalize("NFC", own.text) for own in sentences]
    endings = Counter(_kind(text[-1]) for text, own in zip(texts, sentences, strict=True) if may_run_on(own))
    # These are the kinds of character after which a sentence may end without a space.
    joints = {kind for kind, count in endings.items() if not kind.isalnum() or count > _LEAST_JOINT_SHARE * len(texts)}
    ids: dict[str, int] = {}
    rows, is_end = [], []
    for number, (text, sentence) in enumerate(zip(texts, sentences, strict=True)):
        others = numpy_generator("splitter", number).integers(len(texts), size=_ORDERS - 1)
        for order, following in enumerate([(number + 1) % len(texts), *others]):
            gap = "" if may_run_on(sentence) and order != 1 else " "
            for place, _, features in _places(text + gap + texts[following], 0, joints, is_whole=True):
                if place > len(text + gap):
                    break
                if not order or place > len(text) - _REACH // 2:
                    rows.append([ids.setdefault(own, len(ids)) for own in features])
                    is_end.append(place == len(text + gap))
    weights = _fit(np.array(rows), np.where(is_end, 1, -1), len(ids)).tolist() if rows else []
    return {
        "is_spaced": 2 * endings.total() <= len(texts),
        "joints": sorted(joints),
        "features": [*compress(ids, weights)],
        "weights": [*filter(None, weights)],
    }


def may_run_on(sentence: Sentence) -> bool:
    """Say whether the next sentence may follow without a space, as it does in Japanese and Chinese."""
    spaces = sum(bool(token.after) for token in sentence.tokens[:-1])
    return 4 * spaces < len(sentence.tokens) - 3


def _fit(rows: np.ndarray, signs: np.ndarray, count: int) -> np.ndarray:
    """Fit a support vector machine with the squared hinge loss by AdaGrad, and round its weights to whole numbers."""
    weights, squares = np.zeros(count), np.full(count, 1e-6)
    columns = np.ascontiguousarray(rows.T)
    for _ in range(_ROUNDS):
        shortfalls = 1 - signs * sum(weights[column] for column in columns)
        pulls = np.repeat((signs * shortfalls)[shortfalls > 0], rows.shape[1])
        gradient = _DECAY * weights - np.bincount(rows[shortfalls > 0].ravel(), pulls, count)
        squares += gradient * gradient
        weights -= _RATE * gradient / np.sqrt(squares)
    return np.where(abs(weights) < _LEAST_WEIGHT, 0, (weights * _SCALE).round()).astype(int)


def _places(
    text: str, start: int, joints: set[str], *, is_whole: bool, is_spaced: bool = True
) -> Iterator[tuple[int, str, list[str]]]:
    """Yield each place at which a sentence that began at `start` could end, with the gap before it and its features.

    A language without spaces wraps its lines anywhere, so there a lone line break is no gap.
    """
    before, opened, words = "", Counter[str](), 0
    for match in _LETTER_AND_GAP.finditer(text, start):
        (letter, gap), place = match.groups(), match.end()
        if place + (0 if is_whole else 2 * _REACH) >= len(text):
            return
        gap = "" if not is_spaced and _LINE_BREAK.fullmatch(gap) else gap
        before = (before + letter)[-_REACH:]
        opened[unicodedata.category(letter) if letter != '"' else letter] += 1
        may_end = _kind(letter) in joints or place - start > _MAX_CHARACTERS
        if gap or (may_end and not is_attached(letter, text[place])):
            ahead = text[place : place + _REACH]
            after = " ".join((ahead if is_spaced else _LINE_BREAK.sub("", ahead)).split())
            is_open = opened["Ps"] > opened["Pe"], opened["Pi"] > opened["Pf"] or opened['"'] % 2 == 1
            yield place, gap, _features(before, after, bool(gap), is_open, min(words, 12).bit_length())
        before += " " * bool(gap)
        words += bool(gap) or _kind(letter) != _kind(text[place])


def _features(before: str, after: str, has_gap: bool, is_open: tuple[bool, bool], length: int) -> list[str]:
    before, after = (unicodedata.normalize("NFKC", text) for text in (before, after))
    left, right = _shape(before[-8:])[-3:], _shape(after[:8])[:3]
    before, after = before.lower(), after.lower()
    *_, earlier, last = "", "", *before.split()
    first, second, *_ = *after.split(), "", ""
    mark, kind = before[-1], left[-1]
    found = (
        *(before[-size:] for size in range(1, 7)),
        *(after[:size] for size in range(1, 4)),
        *(has_gap, last, first, earlier[-1:], earlier[-2:], first[-1:], first[-2:], second[-1:]),
        *(left, right, left[-2:] + right[0], before[-2:] + right[0], earlier[-2:] + mark),
        *(f"{mark}{own}" for own in (right[0], right[:2], right, after[0], first, first[-1:], has_gap, length)),
        f"{left[-2:]}{min(len(last), 6)}",
        *(f"{kind}{is_open}", f"{right[0]}{is_open}", f"{kind}{length}"),
    )
    return [f"{place} {own}" for place, own in enumerate(found)]


def _shape(text: str) -> str:
    return "".join(kind for kind, _ in groupby(map(_kind, text)))


@cache
def _kind(letter: str) -> str:
    """Punctuation stands for itself, except brackets and quotation marks, and any other character for its class."""
    category, classes = unicodedata.category(letter), {"Lu": "A", "Ll": "a", "Ps": "(", "Pi": "(", "Pe": ")", "Pf": ")"}
    return classes.get(category) or (unicodedata.normalize("NFKC", letter)[0] if category[0] in "PZ" else category[0])
