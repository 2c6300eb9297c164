"""A sentence as arrays: one entry for each character, each subword piece of the encoder, each word or each letter."""

import unicodedata
from functools import cache

import numpy as np
from tokenizers import Tokenizer

from koja.data.rows import Row
from koja.recipes.ud.biaffine.edits import find_edits
from koja.recipes.ud.biaffine.vocabulary import IGNORED, TAGS, Vocabulary, bigrams, joined_words
from koja.recipes.ud.sentences import BLANK, Sentence

INSIDE, ENDS_WORD, ENDS_MULTIWORD = range(3)
PIECE_EDGES = 4
PLACES_IN_TOKEN = 5
_CATEGORIES = ("Lu", "Ll", "Lo", "Lm", "M", "N", "Ps", "Pe", "Pd", "P", "S", "Z", "")
# Scripts whose changes mark word boundaries: hiragana, katakana, Han and Hangul.
_SCRIPTS = (("\u3041", "\u309f"), ("\u30a0", "\u30ff"), ("\u3400", "\u9fff"), ("\uac00", "\ud7a3"))
KINDS = len(_CATEGORIES) + len(_SCRIPTS)


def example(sentence: Sentence, vocabulary: Vocabulary, tokenizer: Tokenizer) -> Row:
    inputs = text_inputs(sentence.text, vocabulary, tokenizer) | word_inputs(sentence, vocabulary)
    return inputs | targets(sentence, vocabulary)


def text_inputs(text: str, vocabulary: Vocabulary, tokenizer: Tokenizer) -> Row:
    """Characters are tied to pieces by offsets, so any tokenizer serves, wherever its pieces end."""
    text = text.replace("\n", " ")
    encoding = tokenizer.encode(text, add_special_tokens=False)
    owners, edges = np.zeros(len(text), int), np.zeros(len(text), int)
    for piece, (start, end) in enumerate(encoding.offsets):
        if start < end:
            owners[start:end] = piece
            edges[start] |= 1
            edges[end - 1] |= 2
    return _row(
        pieces=encoding.ids or [0],
        piece_of_character=np.maximum.accumulate(owners),
        piece_edges=edges,
        characters=vocabulary.ids("characters", text),
        bigrams=vocabulary.ids("bigrams", bigrams(text)),
        kinds=[*map(_kind, text)],
    )


def word_inputs(sentence: Sentence, vocabulary: Vocabulary) -> Row:
    """The words of a multiword token share its span, and differ by their own forms and their place in it.

    `letters` spells the words one after another, each followed by a space.
    """
    spans, places = [], []
    for token, (start, end) in zip(sentence.tokens, sentence.spans, strict=True):
        spans += [(start, end - 1)] * len(token.words)
        places += [min(place + 1, PLACES_IN_TOKEN - 1) * (len(token.words) > 1) for place in range(len(token.words))]
    forms = [word.form for word in sentence.words]
    letters = "".join(f"{form} " for form in forms)
    lengths = np.array([len(form) + 1 for form in forms])
    return _row(
        forms=vocabulary.ids("forms", map(str.lower, forms)),
        word_spans=spans,
        places_in_token=places,
        letters=vocabulary.ids("characters", letters),
        letter_kinds=[*map(_kind, letters)],
        word_of_letter=np.repeat(np.arange(len(forms)), lengths),
        letter_spans=np.stack([lengths.cumsum() - lengths, lengths.cumsum() - 2], 1),
    )


def targets(sentence: Sentence, vocabulary: Vocabulary) -> Row:
    boundaries = np.full(len(sentence.text), IGNORED)
    character_tags, split_edits = boundaries.copy(), boundaries.copy()
    for token, (start, end) in zip(sentence.tokens, sentence.spans, strict=True):
        boundaries[start:end] = INSIDE
        boundaries[end - 1] = ENDS_WORD if len(token.words) == 1 else ENDS_MULTIWORD
        character_tags[start:end] = vocabulary.ids("upos", [token.words[0].upos])
        if len(token.words) > 1:
            split_edits[start:end] = vocabulary.ids("split_edits", find_edits(token.form, joined_words(token)))
    lemma_edits: list[int] = []
    for word in sentence.words:
        edits = vocabulary.ids("lemma_edits", find_edits(word.form, word.lemma))
        lemma_edits += [*([IGNORED] * len(edits) if word.lemma == BLANK else edits), IGNORED]
    return _row(
        boundaries=boundaries,
        character_tags=character_tags,
        split_edits=split_edits,
        lemma_edits=lemma_edits,
        heads=[word.head for word in sentence.words],
        **{name: vocabulary.ids(name, (getattr(word, name) for word in sentence.words)) for name in (*TAGS, "deprel")},
    )


@cache
def _kind(letter: str) -> int:
    for kind, (first, last) in enumerate(_SCRIPTS, len(_CATEGORIES)):
        if first <= letter <= last:
            return kind
    return next(kind for kind, prefix in enumerate(_CATEGORIES) if unicodedata.category(letter).startswith(prefix))


def _row(**columns: object) -> Row:
    return {name: np.asarray(values, np.int32) for name, values in columns.items()}
