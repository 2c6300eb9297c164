import itertools
import random

import numpy as np
import pytest
from support.treebanks import official_scores

from koja.recipes.ud.parser import Document
from koja.recipes.ud.scores import MEASURES, f1_scores
from koja.recipes.ud.sentences import Sentence
from koja.recipes.ud.text import token_spans
from koja.recipes.ud.trees import best_tree


def random_analysis(text, rng):
    spans = token_spans(text, [rng.random() < 0.5 for _ in text], spaces_in_words=True)
    forms = [
        rng.choices(["a", "B", "b", "ab"], k=rng.randint(2, 3)) if rng.random() < 0.25 else [text[start:end]]
        for start, end in spans
    ]
    sentence = Sentence.from_spans(text, spans, forms)
    return sentence.with_words(
        word._replace(
            lemma=rng.choice("ab_"),
            upos=rng.choice(["NOUN", "VERB"]),
            feats=rng.choice(["_", "Case=Nom", "Case=Nom|Style=Rare", "Style=Rare"]),
            head=place and rng.randint(max(1, place - 1), place),
            deprel=rng.choice(["obj", "obj:x", "nsubj"]),
        )
        for place, word in enumerate(sentence.words)
    )


@pytest.mark.parametrize("seed", range(5))
def test_scores_equal_the_official_scorers(seed):
    rng = random.Random(seed)
    texts = [" ".join("".join(rng.choices("aAb", k=rng.randint(1, 4))) for _ in range(3)) for _ in range(300)]
    gold, found = (Document(random_analysis(text, rng) for text in texts) for _ in range(2))
    ours, official = f1_scores(gold, found), official_scores(str(gold), str(found))
    assert ours == pytest.approx({name: official[name] for name in MEASURES})
    assert 0 < ours["LAS"] < ours["UAS"] < ours["Words"] < 100


def is_single_rooted_tree(heads):
    def reaches_root(word):
        for _ in heads:
            word = word and heads[word - 1]
        return word == 0

    return list(heads).count(0) == 1 and all(map(reaches_root, range(1, len(heads) + 1)))


@pytest.mark.parametrize("words", range(1, 7))
def test_the_tree_is_the_best_of_all_with_one_root(words):
    trees = np.array([own for own in itertools.product(range(words + 1), repeat=words) if is_single_rooted_tree(own)])
    rng = np.random.default_rng(words)
    for attempt in range(100):
        scores = rng.normal(size=(words, words + 1)).round(attempt % 3)  # with ties
        scores[:, 0] += attempt % 5  # which tempts several roots
        heads = best_tree(scores)
        assert is_single_rooted_tree(heads)
        assert scores[range(words), heads].sum() == pytest.approx(scores[range(words), trees].sum(1).max())


def test_any_scores_give_a_tree():
    assert is_single_rooted_tree(best_tree(np.full((5, 6), np.nan)))
    assert is_single_rooted_tree(best_tree(np.random.default_rng(0).normal(size=(700, 701))))
