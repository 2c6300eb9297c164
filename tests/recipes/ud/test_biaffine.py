import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from support import koja, weights

import koja as library
from koja.recipes.ud.biaffine.data import BiaffineTreebank
from koja.recipes.ud.biaffine.edits import apply_edits, find_edits
from koja.recipes.ud.biaffine.parser import BiaffineParser
from koja.recipes.ud.biaffine.vocabulary import Vocabulary, describe_treebank
from koja.recipes.ud.sentences import Sentence

BERT = {"model_type": "bert", "hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
BERT |= {"intermediate_size": 16, "max_position_embeddings": 32}
forms = st.text(st.characters(exclude_categories=["C"]), min_size=1, max_size=8) | st.text("aAbİß+", min_size=1)


@pytest.fixture(scope="module")
def data():
    return BiaffineTreebank(backbone=BERT, encoder_layers=2, mixed_layers=2, fine_tune=False, batch_size=4)


@pytest.fixture(scope="module")
def network(data):
    network = BiaffineParser(data.spec(), character_width=16, word_width=24, word_layers=2, dropout=0.3).eval()
    for layer in (network.words.arcs, network.words.distances):
        torch.nn.init.normal_(layer.weight)
    return network


@settings(derandomize=True, database=None, deadline=None)
@given(forms, forms)
def test_edits_spell_their_target(source, target):
    assert apply_edits(source, find_edits(source, target)) == target


def test_edits_carry_over_to_other_words():
    assert apply_edits("Talked", find_edits("Walked", "walk")) == "talk"
    assert apply_edits("학교가", find_edits("나비가", "나비+가")) == "학교+가"


def test_an_unseen_multiword_token_is_split_by_its_edits():
    known = [Sentence.from_spans(f"{stem}lo", [(0, 5)], [[stem, "lo"]]) for stem in ("dar", "ver")]
    vocabulary = Vocabulary(describe_treebank(known))
    edits = vocabulary.ids("split_edits", find_edits("darlo", "dar\tlo"))
    assert vocabulary.split("serlo", edits) == ["ser", "lo"]
    assert vocabulary.split("ser", edits[:1] * 3) == ["ser"]


def test_a_sentences_scores_do_not_depend_on_its_batch(data, network):
    indices = np.array([30, 18, 0])
    characters, words = network(data.load(indices))
    for row, index in enumerate(indices):
        own_characters, own = network(data.load(np.array([index])))
        for together, alone in (
            (characters.boundaries, own_characters.boundaries),
            (words.arcs, own.arcs),
            (words.lemma_edits, own.lemma_edits),
        ):
            torch.testing.assert_close(together[row, : alone.shape[1], : alone.shape[2]], alone[0], atol=1e-4, rtol=0)


def test_the_cache_holds_what_the_encoder_reads(data, network):
    batch = data.load(np.array([18, 30]))
    live = network.encoder(batch["pieces"], batch.lengths["pieces"]) * batch.mask("pieces")[..., None]
    torch.testing.assert_close(batch["encoded"], live, atol=5e-3, rtol=0)
    assert len(network.encoder.model.encoder.layer) == 2


def test_a_text_longer_than_the_encoder_is_read_in_windows(network):
    pieces = torch.randint(1, 200, (2, 100))
    together = network.encoder(pieces, torch.tensor([100, 30]))
    assert together.shape == (2, 100, 16)
    torch.testing.assert_close(together[1, :30], network.encoder(pieces[1:, :30], torch.tensor([30]))[0])


def test_multiword_tokens_lemmas_and_spaces_in_words_are_learnt(trained):
    (sentence,) = library.load(trained("ud_biaffine")).parse("Voy al Río Grande.")
    assert [token.form for token in sentence.tokens] == ["Voy", "al", "Río Grande", "."]
    assert [word[:2] for word in sentence.words[:3]] == [("Voy", "ir"), ("a", "a"), ("el", "el")]
    assert sentence.words[0].feats == "Mood=Ind|Person=1"


def test_checkpoints_leave_out_a_frozen_encoder_and_refuse_another(data, tmp_path, run):
    backbone = shutil.copytree(data.backbone.name, tmp_path / "backbone")
    koja("train", "experiment=ud_tiny", "model.backbone=backbone", "max_ticks=6", f"run_dir={run}", cwd=tmp_path)
    state = torch.load(next((run / "checkpoints").iterdir()), weights_only=True)["state_dict"]
    assert {name.split(".")[1] for name in state} == {"characters", "words"}
    koja("train", f"resume={run}", "max_ticks=12")  # from another working folder
    stored = load_file(backbone / "model.safetensors")
    save_file({name: weight + 1 for name, weight in stored.items()}, backbone / "model.safetensors")
    assert "have changed since this run began" in koja("train", f"resume={run}", "max_ticks=24", code=2).stderr
    shutil.rmtree(backbone)
    assert len(library.load(run).parse("猫")) == 1


def test_a_fine_tuned_encoder_changes_and_needs_no_cache_to_resume(tmp_path):
    tuned = "train", "experiment=ud_tiny", "model.encoder.fine_tune=true", "max_ticks=18", "checkpoint.every_ticks=6"
    koja(*tuned, f"run_dir={tmp_path / 'a'}")
    first = sorted((tmp_path / "a" / "checkpoints").iterdir())[-2]
    koja("train", f"resume={first}", f"run_dir={tmp_path / 'b'}", env={"KOJA_CACHE": str(tmp_path / "empty")})
    assert weights(tmp_path / "a") == weights(tmp_path / "b")
    name = "encoder.model.encoder.layer.0.output.dense.weight"
    earlier = torch.load(first, weights_only=True)["state_dict"][f"network.{name}"]
    assert not torch.equal(load_file(tmp_path / "a" / "model" / "model.safetensors")[name], earlier)
