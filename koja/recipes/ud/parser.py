"""What `koja.load` returns for either model: batching, sentences of any length, and the text's own white space."""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from koja.contract import Service
from koja.data.buckets import like_lengths
from koja.errors import InputError
from koja.recipes.ud.conllu import write_sentence
from koja.recipes.ud.sentences import Sentence, Token, Word
from koja.recipes.ud.serving import parse_service
from koja.recipes.ud.splitter import Splitter
from koja.recipes.ud.text import restore_spaces, simplify_spaces

Request = str | Sentence
"""Simplified text whose words are to be found, or a sentence whose words are given."""
MAX_CHARACTERS = 2000
"""A longer sentence is parsed in sections."""
_BATCH_CHARACTERS = 3000
_BREAKS = (r"[.!?]\s|[。！？]\s?(?!\s)", r"\s", r"\W", ".")


class Document(list[Sentence]):
    """Parsed sentences. As a string, their CoNLL-U."""

    def __str__(self) -> str:
        named = any(sentence.comments for sentence in self)
        return "".join(write_sentence(sentence, number, among_named=named) for number, sentence in enumerate(self, 1))


class Parser(nn.Module, ABC):
    def __init__(self, spec: dict[str, Any]) -> None:
        super().__init__()
        self._splitter = Splitter(spec["splitter"]) if "splitter" in spec else None

    def parse(self, text: str | Iterable[str], *, split_sentences: bool = False) -> Document:
        """Parse a string, or each of several. A line is a sentence, unless the parser is to `split_sentences`."""
        texts = [text] if isinstance(text, str) else list(text)
        if not all(isinstance(item, str) for item in texts):
            raise InputError("parse takes text. For sentences whose words are given, use parse_words.")
        if split_sentences:
            return self.parse_cut([own for item in texts for own in self.cut([_normal(item).lstrip("\ufeff")])])
        lines = [line.lstrip("\ufeff") for item in texts for line in re.split("[\r\n]", _normal(item))]
        return Document(self._parse_each([line for line in lines if line.strip()]))

    def cut(self, blocks: Iterable[str]) -> Iterator[str]:
        """Cut one running text, which may arrive in any blocks, into the texts of its sentences."""
        if self._splitter is None:
            raise InputError(
                "This model was trained before koja learnt where sentences end. Train it again, or give it one "
                "sentence a line."
            )
        return self._splitter.split(blocks)

    def parse_cut(self, texts: Sequence[str]) -> Document:
        """Parse what `cut` has yielded."""
        return Document(replace(own, is_in_running_text=True) for own in self._parse_each(texts))

    def _parse_each(self, texts: Sequence[str]) -> Iterator[Sentence]:
        return map(restore_spaces, self.answer([*map(simplify_spaces, texts)]), texts)

    @property
    def splits_sentences(self) -> bool:
        return self._splitter is not None

    def parse_words(self, sentences: Iterable[Sentence | Sequence[str]]) -> Document:
        """Keep the given words: a `Sentence`'s, or a list of forms, which are read as if written with spaces."""
        return Document(
            self.answer([own.unannotated() if isinstance(own, Sentence) else _of_forms(own) for own in sentences])
        )

    def service(self) -> Service:
        return parse_service(self.parse)

    @torch.no_grad()
    def answer(self, requests: Sequence[Request]) -> list[Sentence]:
        sections = [self._sections(request) for request in requests]
        flat = [section for own in sections for section in own]
        answers: dict[int, Sentence] = {}
        for batch in like_lengths(np.array([len(text_of(section)) for section in flat]), _BATCH_CHARACTERS):
            answers.update(zip(batch.tolist(), self.analyse([flat[index] for index in batch]), strict=True))
        in_order = (answers[index] for index in range(len(flat)))
        return [_join(request, [next(in_order) for _ in own]) for request, own in zip(requests, sections, strict=True)]

    @abstractmethod
    def analyse(self, requests: Sequence[Request]) -> list[Sentence]:
        """One batch of requests that fit."""

    def fits(self, request: Request) -> bool:
        return len(text_of(request)) <= MAX_CHARACTERS

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def _sections(self, request: Request) -> list[Request]:
        if len(request if isinstance(request, str) else request.tokens) == 1 or self.fits(request):
            return [request]
        return [section for half in _halves(request) for section in self._sections(half)]


def text_of(request: Request) -> str:
    return request if isinstance(request, str) else request.text


def _normal(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"The text holds {text[error.start]!r}, which is no character.") from None
    return unicodedata.normalize("NFC", text)


def _of_forms(forms: Sequence[str]) -> Sentence:
    if isinstance(forms, str) or not forms or not all(isinstance(form, str) and form.strip() for form in forms):
        raise InputError("parse_words takes a list of sentences, each a list of words that are not blank.")
    clean = [" ".join(_normal(form).split()) for form in forms]
    return Sentence(
        tuple(Token(form, (Word(form),), " " * (place < len(clean))) for place, form in enumerate(clean, 1))
    )


def _halves(request: Request) -> list[Request]:
    if isinstance(request, Sentence):
        middle = len(request.tokens) // 2
        return [Sentence(request.tokens[:middle]), Sentence(request.tokens[middle:])]
    quarter = len(request) // 4
    for pattern in _BREAKS:
        places = [match.end() for match in re.compile(pattern).finditer(request, quarter, len(request) - quarter)]
        if places := [place for place in places if place < len(request)]:
            break
    middle = min(places, key=lambda place: abs(2 * place - len(request)))
    return [request[:middle].strip(), request[middle:].strip()]


def _join(request: Request, sections: list[Sentence]) -> Sentence:
    """Later sections hang from the first one's root."""
    if len(sections) == 1:
        return sections[0]
    root = 1 + [word.head for word in sections[0].words].index(0)
    words = list(sections[0].words)
    for section in sections[1:]:
        offset = len(words)
        words += [
            word._replace(head=word.head + offset) if word.head else word._replace(head=root, deprel="parataxis")
            for word in section.words
        ]
    joined = Sentence(tuple(token for section in sections for token in section.tokens)).with_words(words)
    return restore_spaces(joined, request) if isinstance(request, str) else replace(request, tokens=joined.tokens)
