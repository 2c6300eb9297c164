"""Sentences as Universal Dependencies has them: tokens cover the text, and each token is one word or several."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import NamedTuple

BLANK = "_"
ROOT = "root"
Span = tuple[int, int]


class Word(NamedTuple):
    form: str
    lemma: str = BLANK
    upos: str = BLANK
    xpos: str = BLANK
    feats: str = BLANK
    head: int = 0
    """The head's place in the sentence, counted from 1; 0 for the root."""
    deprel: str = BLANK
    misc: str = BLANK


class Token(NamedTuple):
    form: str
    words: tuple[Word, ...]
    after: str = " "
    """The white space that follows it."""
    misc: str = BLANK
    """Of a multiword token's own line."""


@dataclass
class Sentence:
    tokens: tuple[Token, ...]
    comments: tuple[str, ...] = ()
    before: str = ""
    """The white space that precedes it."""
    is_in_running_text: bool = False
    """Whether another sentence may follow on its line, so that one space after it is the usual case."""

    @cached_property
    def words(self) -> list[Word]:
        return [word for token in self.tokens for word in token.words]

    @cached_property
    def text(self) -> str:
        """What a model reads: the tokens, with one space wherever there is any."""
        return " ".join("".join(token.form + " " * bool(token.after) for token in self.tokens).split())

    @property
    def original(self) -> str:
        """The text with its white space as it was."""
        return self.before + "".join(token.form + token.after for token in self.tokens)

    @property
    def spans(self) -> list[Span]:
        """Each token's place in `text`."""
        spans, start = [], 0
        for token in self.tokens:
            spans.append((start, start + len(token.form)))
            start += len(token.form) + bool(token.after)
        return spans

    @classmethod
    def from_spans(cls, text: str, spans: Sequence[Span], forms: Iterable[Sequence[str]] | None = None) -> "Sentence":
        """Tokens at `spans` of `text`, each made of its `forms`, or else of one word."""
        surfaces = [text[start:end] for start, end in spans]
        gaps = [text[end:start] for (_, end), (start, _) in zip(spans, [*spans[1:], (len(text), 0)], strict=True)]
        words = [tuple(map(Word, own)) for own in forms or ([surface] for surface in surfaces)]
        return cls(tuple(map(Token, surfaces, words, gaps)), before=text[: spans[0][0]])

    def with_words(self, words: Iterable[Word]) -> "Sentence":
        supply = iter(words)
        tokens = (Token(form, tuple(islice(supply, len(old))), after, misc) for form, old, after, misc in self.tokens)
        return replace(self, tokens=tuple(tokens))

    def unannotated(self) -> "Sentence":
        return self.with_words(Word(word.form, misc=word.misc) for word in self.words)

    def bracketed(self) -> str:
        """The tree on one line, for a log: each word with its relation and its head's number."""
        return " ".join(f"{place}:{word.form}/{word.deprel}→{word.head}" for place, word in enumerate(self.words, 1))
