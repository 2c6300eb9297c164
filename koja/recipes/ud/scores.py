"""The measures of the CoNLL 2018 shared task: F1 over words, which are matched by their place in the text."""

import unicodedata
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from koja.recipes.ud.sentences import BLANK, Sentence, Word

MEASURES = ("Words", "UPOS", "UFeats", "Lemmas", "UAS", "LAS")
_UNIVERSAL_FEATURES = frozenset((
    "Abbr", "Animacy", "Aspect", "Case", "Definite", "Degree", "Evident", "Foreign", "Gender", "Mood", "NumType",
    "Number", "Person", "Polarity", "Polite", "Poss", "PronType", "Reflex", "Tense", "VerbForm", "Voice",
))  # fmt: skip


class _Placed(NamedTuple):
    """A word, and where its token lies among the text's characters other than spaces."""

    number: int
    start: int
    end: int
    is_part: bool
    spelling: str


def f1_scores(gold: Iterable[Sentence], found: Iterable[Sentence]) -> dict[str, float]:
    """In per cent, for two analyses of one text. As in the official scorer, the text is aligned as a whole."""
    (gold_words, gold_places), (found_words, found_places) = _flatten(gold), _flatten(found)
    gold_of = dict(_align(gold_places, found_places))
    right = Counter(Words=len(gold_of))
    for number, gold_number in gold_of.items():
        word, truth = found_words[number - 1], gold_words[gold_number - 1]
        is_attached = truth.head == (word.head and gold_of.get(word.head))
        right["UPOS"] += word.upos == truth.upos
        right["UFeats"] += _universal_features(word) == _universal_features(truth)
        right["Lemmas"] += truth.lemma in (BLANK, word.lemma)
        right["UAS"] += is_attached
        right["LAS"] += is_attached and word.deprel.split(":")[0] == truth.deprel.split(":")[0]
    return {name: 200 * right[name] / max(1, len(gold_words) + len(found_words)) for name in MEASURES}


def sentence_f1(gold: Sequence[str], found: Sequence[str]) -> float:
    """In per cent, for two ways to cut one text. A sentence is right if both of its ends are."""
    sizes = ([len("".join(unicodedata.normalize("NFC", text).split())) for text in own] for own in (gold, found))
    true_spans, found_spans = ({*pairwise(accumulate(own, initial=0))} for own in sizes)
    return 200 * len(true_spans & found_spans) / max(1, len(gold) + len(found))


def _universal_features(word: Word) -> list[str]:
    return sorted(feature for feature in word.feats.split("|") if feature.split("=")[0] in _UNIVERSAL_FEATURES)


def _flatten(sentences: Iterable[Sentence]) -> tuple[list[Word], deque[_Placed]]:
    """Words, and their heads, numbered through all the sentences."""
    words: list[Word] = []
    places: deque[_Placed] = deque()
    end = 0
    for sentence in sentences:
        earlier = len(words)
        for token in sentence.tokens:
            letters = "".join(token.form.split())
            start, end, is_multiword = end, end + len(letters), len(token.words) > 1
            for word in token.words:
                words.append(word._replace(head=word.head and earlier + word.head))
                places.append(
                    _Placed(len(words), start, end, is_multiword, (word.form if is_multiword else letters).lower())
                )
    return words, places


def _align(gold: deque[_Placed], found: deque[_Placed]) -> Iterator[tuple[int, int]]:
    """Pairs of a found word's number and its gold word's. Within multiword tokens, only spelling can tell."""
    while gold and found:
        if gold[0].is_part or found[0].is_part:
            yield from _common_subsequence(*_take_stretch(gold, found))
        elif (gold[0].start, gold[0].end) == (found[0].start, found[0].end):
            yield found.popleft().number, gold.popleft().number
        else:
            _earlier(gold, found).popleft()


def _earlier(gold: deque[_Placed], found: deque[_Placed]) -> deque[_Placed]:
    return gold if gold and (not found or gold[0].start <= found[0].start) else found


def _take_stretch(gold: deque[_Placed], found: deque[_Placed]) -> tuple[list[_Placed], list[_Placed]]:
    """Remove the words under the next multiword token, and under any that overlap it."""
    opening, other = (gold[0], found) if gold[0].is_part else (found[0], gold)
    if not other[0].is_part and other[0].start < opening.start:
        other.popleft()
    end = opening.end
    taken: tuple[list[_Placed], list[_Placed]] = [], []
    while any(side and (side[0].start < end if side[0].is_part else side[0].end <= end) for side in (gold, found)):
        side = _earlier(gold, found)
        taken[side is found].append(word := side.popleft())
        end = max(end, word.end) if word.is_part else end
    return taken


def _common_subsequence(gold: list[_Placed], found: list[_Placed]) -> Iterator[tuple[int, int]]:
    longest = [[0] * (len(found) + 1) for _ in range(len(gold) + 1)]
    for g in reversed(range(len(gold))):
        for f in reversed(range(len(found))):
            paired = longest[g + 1][f + 1] + (gold[g].spelling == found[f].spelling)
            longest[g][f] = max(paired, longest[g + 1][f], longest[g][f + 1])
    g = f = 0
    while g < len(gold) and f < len(found):
        if gold[g].spelling == found[f].spelling:
            yield found[f].number, gold[g].number
            g, f = g + 1, f + 1
        elif longest[g][f] == longest[g + 1][f]:
            g += 1
        else:
            f += 1
