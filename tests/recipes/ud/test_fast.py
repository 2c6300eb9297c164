import pytest
import torch
from support.treebanks import AWKWARD, format_and_tree_errors, read, sample

from koja.recipes.ud.fast.data import FastTreebank
from koja.recipes.ud.fast.grafting import Grafts
from koja.recipes.ud.fast.pieces import PieceTable
from koja.recipes.ud.parser import Document
from koja.seeding import reseed


def arcs(sentences):
    """The kinds of arc: a relation with the parts of speech at its ends, and its direction."""
    return {
        (word.deprel, word.upos, word.head and own.words[word.head - 1].upos, word.head > place)
        for own in sentences
        for place, word in enumerate(own.words, 1)
    }


@pytest.mark.parametrize("shares", [(0.7, 0), (0, 0.7)])
def test_grafting_makes_new_valid_trees_of_only_the_arcs_that_the_treebank_has(shares):
    sentences = sample() + read(AWKWARD)
    grafts = Grafts(sentences)
    reseed(0)
    varied = [grafts.vary(own, *shares) for own in sentences * 3]
    assert not format_and_tree_errors(str(Document(varied)))
    assert arcs(varied) == arcs(sentences)
    assert len({own.text for own in varied} - {own.text for own in sentences}) > len(sentences)


def test_the_table_keeps_the_pieces_of_the_languages_script():
    backbone = {"model_type": "bert", "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    data = FastTreebank(backbone=backbone, pieces=9, piece_width=8, grafted_phrases=0, grafted_words=0, batch_size=4)
    tokenizer = data.backbone.plain_tokenizer()
    ids = torch.tensor([tokenizer.encode(own).ids for own in ("다", "た")]).view(2)
    for script, has_vectors in (("HANGUL", [True, False]), ("HIRAGANA", [False, True])):
        table = PieceTable(tokenizer.get_vocab_size(), 400, 8)
        table.fill(data.backbone, {script: 100})
        assert table(ids, None).any(1).tolist() == has_vectors
