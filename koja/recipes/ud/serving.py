"""What `koja serve` offers for a parser: text in, trees out."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from koja import views
from koja.contract import Field, Service
from koja.recipes.ud.conllu import looks_like_conllu
from koja.recipes.ud.sentences import Sentence

log = logging.getLogger(__name__)
MAX_CHARACTERS = 5000
_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel")


def parse_service(parse: Callable[..., Sequence[Sentence]]) -> Service:
    def answer(text: str, split_sentences: bool) -> dict[str, Any]:
        if looks_like_conllu(text):
            log.warning("The text looks like CoNLL-U, and is being read as plain text. Use `koja parse --conllu`.")
        if not (document := parse(text, split_sentences=split_sentences)):
            log.warning("The text is blank, so it gives no sentence.")
        return {"sentences": [*map(_as_json, document)], "conllu": str(document)}

    text = Field(
        "text", str, "Write one sentence a line.", example="고양이가 잔다.", at_most=MAX_CHARACTERS, multiline=True
    )
    splitting = Field("split_sentences", bool, "Find the sentences in running text instead.", default=False)
    return Service("parse", "Parse text", [text, splitting], answer, _show)


def _as_json(sentence: Sentence) -> dict[str, Any]:
    words = [{"id": place, **word._asdict()} for place, word in enumerate(sentence.words, 1)]
    return {"text": sentence.original.strip(), "words": [{key: word[key] for key in _COLUMNS} for word in words]}


def _show(answer: dict[str, Any]) -> list[views.Section]:
    sentences = [sentence["words"] for sentence in answer["sentences"]]
    trees = [
        [views.Node(word["form"], word["upos"], word["head"], word["deprel"]) for word in words] for words in sentences
    ]
    rows = [[word[key] for key in _COLUMNS] for words in sentences for word in words]
    return [views.trees("Trees", trees), views.table("Words", [key.upper() for key in _COLUMNS], rows)] if rows else []
