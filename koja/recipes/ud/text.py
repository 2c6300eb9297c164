"""Between a user's line and what a model reads, and from a model's word endings back to spans."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace

from koja.recipes.ud.sentences import Sentence, Span, Token

_JOINER = "\u200d"


def simplify_spaces(line: str) -> str:
    """One character for each run of white space: a space if the run could lie within a word, or else a newline."""
    return re.sub(
        r"\s+", lambda run: " " if len(run[0]) == 1 and unicodedata.category(run[0]) == "Zs" else "\n", line.strip()
    )


def token_spans(text: str, ends: Sequence[bool], spaces_in_words: bool) -> list[Span]:
    """Spans that cover all of a simplified `text` but its gaps. `ends` marks where tokens should end."""
    spans, start = [], 0
    for place, (letter, following) in enumerate(zip(text, text[1:] + "\n", strict=True)):
        if letter.isspace():
            start += start == place
        elif (
            following == "\n"
            or (following == " " and (ends[place] or not spaces_in_words))
            or (ends[place] and not is_attached(letter, following))
        ):
            spans.append((start, place + 1))
            start = place + 1
    return spans


def restore_spaces(sentence: Sentence, line: str) -> Sentence:
    """Give the tokens of `simplify_spaces(line)` the line's own white space."""
    before = line[: len(line) - len(line.lstrip())]
    tokens, place = [], len(before)
    gap = re.compile(r"\s*")
    for token in sentence.tokens:
        form = line[place : place + len(token.form)]
        after = gap.match(line, place + len(form))[0]  # type: ignore[index]
        is_kept = form == token.form or len(token.words) > 1
        tokens.append(Token(form, token.words if is_kept else (token.words[0]._replace(form=form),), after, token.misc))
        place += len(form) + len(after)
    return replace(sentence, tokens=tuple(tokens), before=before)


def is_attached(letter: str, following: str) -> bool:
    """Accents, vowel signs and the parts of an emoji stay with what they modify."""
    is_skin_tone = "\U0001f3fb" <= following <= "\U0001f3ff"
    return _JOINER in (letter, following) or is_skin_tone or unicodedata.category(following)[0] == "M"
