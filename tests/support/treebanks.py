"""Small treebanks for the UD tests, and the official tools' verdicts on CoNLL-U."""

import functools
import io
from unittest import mock

from udtools import data, udeval
from udtools.validator import Validator

from koja.recipes.ud.conllu import blocks, read_sentence
from koja.recipes.ud.sources import SAMPLE

_language_data = functools.cache(data.Data)  # Each new Validator would read megabytes of JSON.


def conllu(*sentences):
    """Lines are given as `id form upos head deprel [misc [lemma [feats]]]`, with `~` for a space in a form."""
    text = ""
    for sentence in sentences:
        for line in sentence.strip().splitlines():
            if line.strip().startswith("#"):
                text += line.strip() + "\n"
                continue
            id_, form, upos, head, deprel, misc, lemma, feats = [*line.split(), *"______"][:8]
            misc = "SpaceAfter=No" if misc == "+" else misc
            text += "\t".join([id_, form.replace("~", " "), lemma, upos, "_", feats, head, deprel, "_", misc]) + "\n"
        text += "\n"
    return text


def read(text):
    return [read_sentence(block) for block in blocks(text.split("\n"))]


def sample():
    return read(SAMPLE.read_text())


def chain(words):
    """Each word is headed by the next."""
    lines = [f"{place} a X {place + 1} dep" for place in range(1, words)]
    return conllu("\n".join([*lines, f"{words} a X 0 root"]))


def format_and_tree_errors(text):
    report = io.StringIO()
    with mock.patch.object(data, "Data", _language_data):
        state = Validator(lang="ud", level=2, output=report).validate_file_handle(io.StringIO(text, newline=""))
    return "" if state.passed() else report.getvalue()


def official_scores(gold, found):
    loaded = [udeval.load_conllu(io.StringIO(text), "", {}) for text in (gold, found)]
    return {name: 100 * score.f1 for name, score in udeval.evaluate(*loaded).items()}


CAT = conllu("""
    1 猫 NOUN 3 nsubj +
    2 が ADP 1 case +
    3 寝ない VERB 0 root + 寝る Polarity=Neg
""")
AWKWARD = conllu(
    """
    # sent_id = awkward-1
    1 Voy VERB 0 root _ ir Mood=Ind|Person=1
    2-3 al _ _ _
    2 a ADP 4 case _ a
    3 el DET 4 det _ el
    3.1 nada PRON _ _
    4 Río~Grande PROPN 1 obl + Río
    5 . PUNCT 1 punct
    """,
    """
    1 # SYM 3 nmod:tag
    2 _ SYM 3 dep
    3-4 dámelo _ _ _ +
    3 dame VERB 0 root _ dar
    4 lo PRON 3 obj _ él
    5 ! PUNCT 3 punct
    """,
)
