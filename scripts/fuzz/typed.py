"""What people type: names, ages, sentences and command lines."""

import unicodedata
from contextlib import suppress
from pathlib import Path

from hypothesis import strategies as st

from koja.config.overrides import Override, apply, parse, parse_interval, parse_sweep
from koja.errors import InputError
from koja.recipes.names.spelling import LANGUAGES, MAX_AGE, UnusableError, clean_age, clean_name, language_of
from koja.recipes.ud.conllu import blocks, read_sentence, write_sentence
from koja.recipes.ud.sentences import Sentence
from koja.recipes.ud.text import restore_spaces, simplify_spaces, token_spans
from scripts.fuzz.files import Draw, one_of

_HIRAGANA = "".join(map(chr, range(ord("ぁ"), ord("ゖ") + 1)))
_TO_KATAKANA = {ord(letter): ord(letter) + 0x60 for letter in _HIRAGANA}
_TO_FULL_WIDTH = str.maketrans("0123456789", "０１２３４５６７８９")
_NAME_SPLINTERS = st.text("김ㄱ\u1100さｶﾞ゛ー-・ 佐\u200b259٣.,e+만세歳", max_size=8)
_LINES = st.text(st.sampled_from("a猫가#_|=\\ \t\u3000\xa0\u2028\x1c\u0301\u200d👍🏽") | st.characters(codec="utf-8"))
_SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(" a1.,=~()[]{}:'\"\\$가")
_VALUES = st.recursive(_SCALARS, lambda own: st.lists(own) | st.dictionaries(st.sampled_from("ab"), own), max_leaves=4)
_FUNCTIONS = "range", "choice", "interval", "glob", "sort", "shuffle", "tag", "int", "float", "str", "bool"
_EXPRESSIONS = st.recursive(
    st.sampled_from(
        ["0", "1", "-3", "0.5", "1e99", "inf", "nan", "9" * 30, "null", "log", "'a'", "*", "가", "${a}", ""]
    ),
    lambda own: st.builds(
        lambda form, parts: form.replace("…", ",".join(parts)),
        st.sampled_from(["…", "[…]", "{a:…}", "(…", "step=…", *(f"{name}(…)" for name in _FUNCTIONS)]),
        st.lists(own, max_size=3),
    ),
    max_leaves=6,
)


def typed_names(draw: Draw, folder: Path) -> None:
    korean = draw(st.text(st.characters(min_codepoint=ord("가"), max_codepoint=ord("힣")), min_size=2, max_size=4))
    japanese = " ".join(draw(st.text(_HIRAGANA, min_size=1, max_size=4)) for _ in range(2))
    for language, name in (("ko", korean), ("ja", japanese)):
        typed = name.translate(one_of(draw, {}, _TO_KATAKANA)).replace(" ", one_of(draw, " ", "\u3000", "・", "  "))
        typed = one_of(draw, "", " ", "\ufeff") + unicodedata.normalize(one_of(draw, "NFC", "NFD"), typed) + "\xa0"
        assert (language_of(typed), clean_name(typed, language)) == (language, name)
    age = draw(st.integers(0, MAX_AGE))
    typed = one_of(draw, "{}", " {}.0", "{},0", "만 {}세", "{}歳", "{:03}").format(age)
    assert clean_age(typed.translate(one_of(draw, {}, _TO_FULL_WIDTH))) == age


def garbled_names(draw: Draw, folder: Path) -> None:
    text, language = draw(_NAME_SPLINTERS | st.text()), one_of(draw, *LANGUAGES)
    with suppress(UnusableError):
        assert 0 <= clean_age(text) <= MAX_AGE
    try:
        name = clean_name(text, language)
    except UnusableError:
        return
    assert (clean_name(name, language), language_of(name)) == (name, language)


def typed_sentences(draw: Draw, folder: Path) -> None:
    """Wherever a model ends its words, the CoNLL-U keeps every character of the line."""
    line = unicodedata.normalize("NFC", draw(_LINES.filter(str.strip)))
    text = simplify_spaces(line)
    ends = draw(st.lists(st.booleans(), min_size=len(text), max_size=len(text)))
    sentence = restore_spaces(Sentence.from_spans(text, token_spans(text, ends, draw(st.booleans()))), line)
    assert sentence.original == line
    (block,) = blocks(write_sentence(sentence, 1).split("\n"))
    assert unicodedata.normalize("NFC", read_sentence(block, annotated=False).original) == line


def typed_overrides(draw: Draw, folder: Path) -> None:
    """The command that koja prints gives the same value again."""
    override = Override("model.option", draw(_VALUES), one_of(draw, "set", "add"))
    assert parse(str(override)) == override


def garbled_overrides(draw: Draw, folder: Path) -> None:
    key = one_of(draw, "a", "a.b", "+a.b.0.c", "~a.b.1", "a.b." + "9" * 5000, "a.b.²", "a..", "data.path", "")
    argument = f"{key}={draw(_EXPRESSIONS)}"
    with suppress(InputError):
        if (interval := parse_interval(argument)) is not None:
            assert interval.low < interval.high
    with suppress(InputError):
        override = parse_sweep(argument, options=lambda group: ["a"])[0]
        assert parse(str(override)).key == override.key
        apply({"a": {"b": [None, 1]}}, override)


TARGETS = [typed_names, typed_sentences, typed_overrides, garbled_names, garbled_overrides]
