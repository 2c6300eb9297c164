"""Makes new sentences from a small treebank, by putting other sentences' phrases and words in place of their like.

Replacing a subtree by one with the same relation leaves a right tree (Shi, Livescu and Gimpel, 2021).
"""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from koja.recipes.ud.sentences import Sentence, Token


class _Phrase(NamedTuple):
    """A word with all that hangs from it. Its words are numbered as in the sentence, from 1."""

    sentence: Sentence
    head: int
    words: range
    tokens: slice

    @property
    def kind(self) -> tuple[object, ...]:
        head, opening = self.sentence.words[self.head - 1], self.sentence.words[self.words[0] - 1]
        return head.deprel, head.upos, head.head > self.head, opening.form.istitle()


class Grafts:
    def __init__(self, donors: Iterable[Sentence]) -> None:
        self._phrases: dict[object, list[_Phrase]] = defaultdict(list)
        self._words: dict[object, list[Token]] = defaultdict(list)
        for sentence in donors:
            for phrase in _phrases(sentence):
                self._phrases[phrase.kind].append(phrase)
            for token in sentence.tokens:
                self._words[_kind(token)].append(token)

    def vary(self, sentence: Sentence, phrase_share: float, word_share: float) -> Sentence:
        """The shares are the chances that a sentence gets another phrase, and that a word is replaced."""
        while random.random() < phrase_share and (phrases := [*_phrases(sentence)]):
            old = random.choice(phrases)
            sentence = _graft(old, random.choice(self._phrases.get(old.kind, [old])))
        return Sentence(tuple(self._other(own) if random.random() < word_share else own for own in sentence.tokens))

    def _other(self, token: Token) -> Token:
        other = random.choice(self._words.get(_kind(token), [token]))
        words = (new._replace(head=old.head) for old, new in zip(token.words, other.words, strict=True))
        return other._replace(words=tuple(words), after=token.after)


def _kind(token: Token) -> tuple[object, ...]:
    if token.words[0].upos not in ("NOUN", "PROPN", "VERB", "ADJ", "ADV", "NUM"):
        return (token.form, *((word.upos, word.deprel) for word in token.words))
    return token.form.istitle(), *((word.upos, word.xpos, word.feats, word.deprel) for word in token.words)


def _phrases(sentence: Sentence) -> Iterator[_Phrase]:
    """Yield the phrases that are an unbroken run of whole tokens, other than the sentence itself."""
    words = sentence.words
    members: list[list[int]] = [[] for _ in words]
    for number in range(1, len(words) + 1):
        ancestor = number
        while ancestor:
            members[ancestor - 1].append(number)
            ancestor = words[ancestor - 1].head
    token_at, number = {}, 1
    for place, token in enumerate(sentence.tokens):
        token_at[number], number = place, number + len(token.words)
    token_at[number] = len(sentence.tokens)
    for head, own in enumerate(members, 1):
        span = range(own[0], own[-1] + 1)
        is_content = len(own) > 1 or words[head - 1].upos in ("NOUN", "PROPN", "VERB", "ADJ", "ADV", "NUM")
        if is_content and words[head - 1].head and len(span) == len(own) and {span.start, span.stop} <= token_at.keys():
            yield _Phrase(sentence, head, span, slice(token_at[span.start], token_at[span.stop]))


def _graft(old: _Phrase, new: _Phrase) -> Sentence:
    growth, shift = len(new.words) - len(old.words), old.words.start - new.words.start

    def moved(head: int) -> int:
        return head + growth * (head >= old.words.stop)

    kept = [word._replace(head=moved(word.head)) for word in old.sentence.words]
    grafted = [
        word._replace(head=kept[old.head - 1].head if number == new.head else word.head + shift)
        for number, word in zip(new.words, new.sentence.words[new.words.start - 1 :], strict=False)
    ]
    tokens, (*inner, last) = [*old.sentence.tokens], new.sentence.tokens[new.tokens]
    tokens[old.tokens] = [*inner, last._replace(after=tokens[old.tokens][-1].after)]
    return Sentence(tuple(tokens)).with_words([*kept[: old.words.start - 1], *grafted, *kept[old.words.stop - 1 :]])
