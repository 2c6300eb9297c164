import json

import numpy as np
import pytest
from support.treebanks import conllu, read

from koja.recipes.ud.scores import sentence_f1
from koja.recipes.ud.splitter import Splitter, learn


def sentence(text, *, is_spaced=True):
    forms = text.split() if is_spaced else text
    after = "" if is_spaced else " +"
    return read(conllu("\n".join(f"{at} {form} X {at - 1} dep{after}" for at, form in enumerate(forms, 1))))[0]


def texts(count, seed):
    """A full stop ends no sentence after `Dr.`, and one that ends in `ya` has none."""
    draws = np.random.default_rng(seed)
    words = ["ko", "mira", "Dr. Sun", "telu", "Ana", "bo"]
    return [
        f"Pa {' '.join(draws.choice(words, draws.integers(2, 9)))}{draws.choice(['.', '?', ' ya'])}"
        for _ in range(count)
    ]


@pytest.fixture(scope="module")
def splitter():
    return Splitter(json.loads(json.dumps(learn([*map(sentence, texts(120, 0))]))))


def test_it_learns_the_treebanks_own_boundaries(splitter):
    wanted = texts(50, 1)
    assert [own.strip() for own in splitter.split([" ".join(wanted)])] == wanted


def test_it_learns_them_without_spaces_and_takes_spaces_and_wide_marks_too():
    learnt = ["猫が寝ないよ。", "「犬が走った。」と言った。", "本を読むのですか?", "私は先生ではない。"] * 8
    splitter = Splitter(learn([sentence(text, is_spaced=False) for text in learnt]))
    wanted = ["犬が寝ないよ。", "「猫が走った。」と言った。 ", "猫を読むのですか？", "私は猫ではない。"]
    assert [*splitter.split(["".join(wanted)])] == wanted
    wrapped = ["犬が寝\nないよ\r\n。", "「猫が走った。\n」と言った。\n", "見出し\n\n", "私は猫では\nない。"]
    assert [*splitter.split(["".join(wrapped)])] == wrapped


def test_no_sentence_begins_with_the_bracket_that_closes_the_last():
    splitter = Splitter(learn([sentence(text, is_spaced=False) for text in ["猫が寝ないよ。", "犬が走った。"] * 8]))
    assert not [own for own in splitter.split(["「猫が寝ないよ。」犬が走った。"]) if own.startswith("」")]


def test_a_blank_line_ends_a_sentence_and_a_wrapped_line_does_not(splitter):
    wanted = ["\n Pa ko mira\n \n\n", "Pa telu\nbo\r\nko.\n", "Pa bo\r\n\r\n", "Pa ko.\n"]
    assert [*splitter.split(["".join(wanted)])] == wanted


@pytest.mark.parametrize("size", [1, 7, 100])
def test_the_result_does_not_depend_on_how_the_text_arrives(splitter, size):
    text = " ".join(texts(20, 2)).replace("mira", "mi\u0301ra").replace("? ", "?" + " " * 60)
    assert [*splitter.split(text[at : at + size] for at in range(0, len(text), size))] == [*splitter.split([text])]


@pytest.mark.parametrize("word", ["ko ", "猫"])
def test_text_without_any_end_is_cut_all_the_same(splitter, word):
    pieces = [*splitter.split([word * 12_000])]
    assert ("".join(pieces), max(map(len, pieces)) < 10_010) == (word * 12_000, True)


def test_a_sentence_is_right_only_with_both_of_its_ends():
    assert sentence_f1(["a b", "c", "d", "e"], ["a  b\n", "c d", "e"]) == pytest.approx(400 / 7)
