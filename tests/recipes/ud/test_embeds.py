"""The ud-embeds method, position by position."""

from itertools import accumulate, pairwise

import numpy as np
import pytest
import torch
from support.treebanks import AWKWARD, CAT, chain, conllu, read, sample
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers
from transformers import AutoConfig, AutoModelForTokenClassification, AutoTokenizer

from koja.config.compose import Request
from koja.config.overrides import parse
from koja.data.rows import Padded
from koja.models.backbones import position_limit
from koja.recipes.ud.embeds import layout
from koja.recipes.ud.embeds.data import EmbedsTreebank, example
from koja.recipes.ud.embeds.decoding import Decoder
from koja.recipes.ud.embeds.kernels import causal_attention
from koja.recipes.ud.embeds.module import EmbedsModule
from koja.recipes.ud.embeds.parser import EmbedsParser
from koja.recipes.ud.embeds.tokens import Specials, Tokens, spaced_forms

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
BACKBONES = {
    "lfm2": {**SIZES, "num_key_value_heads": 1, "layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
    "gpt2": {"n_embd": 16, "n_layer": 1, "n_head": 2},
    "llama": SIZES,
    "bert": SIZES,
    "opt": {
        "hidden_size": 16,
        "word_embed_proj_dim": 8,
        "ffn_dim": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    },
    "mpnet": SIZES,
    "t5": {"d_model": 16, "d_ff": 16, "d_kv": 8, "num_layers": 1, "num_heads": 2},
}


def data_for(model_type, **options):
    return EmbedsTreebank(backbone={"model_type": model_type, **BACKBONES[model_type]}, batch_size=4, **options)


def word_tokens(*vocabulary):
    entries = ["BOS", "EOS", "<|endoftext|>", *vocabulary]
    tokenizer = Tokenizer(models.WordLevel({entry: index for index, entry in enumerate(entries)}, "<|endoftext|>"))
    return Tokens(tokenizer, Specials(0, 1, 2)), entries


def test_the_worked_example():
    (sentence,) = read(CAT)
    tokens, entries = word_tokens("猫", "が", "寝", "な", "い", "寝ない")
    labels = layout.inventory([sentence])
    assert len(labels) == 27
    assert labels == sorted(labels)
    row = example(sentence, tokens, {label: index for index, label in enumerate(labels)})
    vectors = ["+".join(entries[token] for token in row["tokens"][row["vector_of_token"] == v]) for v in row["vectors"]]
    assert [f"{vector} {labels[label]}" for vector, label in zip(vectors, row["labels"], strict=True)] == [
        *("BOS SYM.", "猫 NOUN", "が ADP.", "寝 B-VERB", "な I-VERB", "い I-VERB", "EOS SYM|_"),
        *("猫 NOUN|_", "が ADP|r-case", "寝ない NOUN|l-nsubj", "EOS SYM|_"),
        *("が ADP|_", "寝ない VERB|Polarity=Neg|_", "EOS SYM|_"),
        *("寝ない VERB|Polarity=Neg|root", "EOS SYM|_"),
    ]


def test_a_form_gains_a_space_by_the_previous_word_line_alone():
    first, second = read(AWKWARD)
    assert spaced_forms(first) == ["Voy", " a", " el", " Río Grande", "."]
    assert spaced_forms(second) == ["#", " _", " dame", " lo", " !"]


def test_the_fine_tokenizer_drops_spaces_and_the_coarse_one_keeps_them():
    tokens, entries = word_tokens("a", " a", "b", "-", " a-b")
    (sentence,) = read(conllu("1 a X 0 root\n2 a X 1 dep\n3 a-b X 1 dep"))
    assert [[entries[token] for token in ids] for ids in tokens.fine_ids(sentence)] == [["a"], ["a"], ["a", "-", "b"]]
    assert [[entries[token] for token in ids] for ids in tokens.coarse_ids(sentence)] == [["a"], [" a"], [" a-b"]]


@pytest.mark.parametrize(
    ("part", "rule"),
    [
        ("pre_tokenizer", pre_tokenizers.Metaspace(prepend_scheme="first")),
        ("pre_tokenizer", pre_tokenizers.Sequence([pre_tokenizers.ByteLevel(add_prefix_space=True)])),
        ("normalizer", normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])),
    ],
)
def test_words_one_by_one_give_the_fine_tokens_of_their_raw_text(part, rule):
    coarse = Tokenizer(models.BPE({letter: index for index, letter in enumerate("▁Ġabc")}, []))
    setattr(coarse, part, rule)
    tokens, (sentence,) = Tokens(coarse, Specials(0, 0, 0)), read(conllu("1 a X 0 root +\n2 b X 1 dep\n3 c X 1 dep"))
    assert tokens.fine_ids(sentence) == [[2], [3], [4]]
    assert tokens.fine.encode(sentence.text).ids == [2, 3, 4]


def test_position_limits_of_nested_configs_and_of_models_that_count_from_two():
    nested = AutoConfig.for_model("gemma3", text_config={"max_position_embeddings": 77})
    assert position_limit(nested) == 77
    assert position_limit(AutoConfig.for_model("mpnet", max_position_embeddings=514)) == 512


def test_a_word_without_tokens_becomes_the_unknown_token():
    tokens, _ = word_tokens("a")
    tokens.coarse.pre_tokenizer = pre_tokenizers.Split(Regex("b"), "removed")
    assert tokens.coarse_ids(read(conllu("1 b X 0 root"))[0]) == [[2]]


@pytest.mark.parametrize(("words", "positions"), [(61, 2015), (120, 7502)])
def test_2000_positions_is_no_cap(words, positions):
    rows = layout.select_rows(layout.needed_rows(read(chain(words))[0].words), words)
    assert layout.sequence_length(words, rows, words) == positions


def test_from_62_words_spare_rows_are_added_while_they_fit():
    assert layout.select_rows([True] + [False] * 60, 500) == list(range(61))
    rows = layout.select_rows([True] + [False] * 61, 62)
    # Rows 0 to 49 cost 1,925 positions beside the first part's 64; the next that fits in the remaining 11 is row 52.
    assert rows == [*range(50), 52]
    assert layout.sequence_length(62, rows, 62) == 2000


def test_sentences_over_the_limit_are_reported(tmp_path):
    (tmp_path / "a.conllu").write_text(CAT + chain(61))
    (rejects,) = data_for("gpt2", path=str(tmp_path), held_out_share=0, max_length=4096).report().left_out
    assert rejects.counts == {"over the backbone's 1024 positions": 1}


def test_a_sentence_beyond_the_backbone_is_spread_over_sequences_that_keep_every_row(tmp_path):
    endless = conllu(f"1 {'-' * 600} X 0 root")
    (tmp_path / "a.conllu").write_text(CAT + chain(61) + endless)
    backbone = {"model_type": "gpt2", **BACKBONES["gpt2"], "n_positions": 512}
    data = EmbedsTreebank(
        backbone=backbone, path=str(tmp_path), batch_size=1, held_out_share=0, max_length=4096, spread_rows=True
    )
    (rejects,) = data.report().left_out
    assert rejects.counts == {"over data.max_length=4096 positions, or over the backbone's 512 with a single row": 1}
    assert data.load(np.array([0]))["labels"].tolist() == [data.rows[0]["labels"].tolist()]
    batch, whole = data.load(np.array([1])), data.rows[1]
    first = int(whole["vectors"][-1]) + 1
    assert len(batch["labels"]) > 3
    assert batch["labels"].shape[1] <= 512
    for name in ("vectors", "labels"):
        sequences = [own[:length].tolist() for own, length in zip(batch[name], batch.lengths[name], strict=True)]
        assert {tuple(own[:first]) for own in sequences} == {tuple(whole[name][:first])}
        assert [value for own in sequences for value in own[first:]] == whole[name][first:].tolist()
    assert batch["vectors"].gather(1, batch.lengths["vectors"][:, None] - 1).unique().tolist() == [first - 1]


@pytest.mark.parametrize("spare_rows", [True, False])
def test_gold_labels_decode_to_gold_trees(spare_rows):
    crossing = conllu("1 a X 3 dep\n2 b X 4 obj\n3 c X 0 root\n4 d X 1 nmod")
    sentences = [*sample(), *read(AWKWARD + crossing + chain(70))]
    labels = layout.inventory(sentences)
    decoder, ids = Decoder(labels), {label: index for index, label in enumerate(labels)}
    for gold in sentences:
        counts = [len(word.form) for word in gold.words]
        rows = layout.select_rows(layout.needed_rows(gold.words), sum(counts), spare_rows=spare_rows)
        wanted = layout.labels_of(gold.words, counts, rows)
        logits = 20 * np.eye(len(labels))[[ids[label] for label in wanted]]
        assert decoder.best_path(logits[1 : 1 + sum(counts)], [None] * sum(counts)) == wanted[1 : 1 + sum(counts)]
        bounds = pairwise(accumulate((layout.row_cost(row, len(counts)) for row in rows), initial=2 + sum(counts)))
        by_row = {row: logits[start : end - 1] for row, (start, end) in zip(rows, bounds, strict=True)}
        found = decoder.tree(gold.unannotated(), ["X"] * len(counts), by_row)
        assert found.words == [word._replace(lemma="_") for word in gold.words]


def test_viterbi_gives_only_paths_that_make_words():
    labels = layout.inventory(read(CAT))

    def path(wishes, continues):
        return Decoder(labels).best_path(np.eye(len(labels))[[labels.index(wish) for wish in wishes]], continues)

    assert path(["B-VERB", "NOUN", "I-VERB"], [None] * 3) == ["B-VERB", "I-VERB", "I-VERB"]
    assert [tag[:2] for tag in path(["NOUN", "NOUN"], [None, True])] == ["B-", "I-"]  # bytes of one character
    assert not any(tag[:2] in ("B-", "I-") for tag in path(["B-VERB", "I-VERB"], [None, False]))


@pytest.mark.parametrize("model_type", BACKBONES)
def test_on_any_backbone_padding_changes_nothing_and_a_stored_model_is_the_same(model_type, tmp_path):
    data = data_for(model_type)
    network = EmbedsParser(data.spec()).eval()
    indices = np.array([0, 17, 30])
    together = network(data.load(indices))
    for row, index in zip(together, indices, strict=True):
        alone = network(data.load(np.array([index])))[0]
        torch.testing.assert_close(row[: len(alone)], alone, atol=1e-5, rtol=0)
    network.save_files(tmp_path)
    loaded = EmbedsParser(data.spec(), saved_files=tmp_path).eval()
    loaded.load_state_dict(network.state_dict())
    assert torch.equal(loaded(data.load(indices)), together)
    assert str(loaded.parse("私は 本を읽는다.")) == str(network.parse("私は 本を읽는다."))


def test_embeddings_are_summed_in_the_model_in_any_precision_and_get_no_gradient():
    data = data_for("lfm2")
    network = EmbedsParser(data.spec()).to(torch.bfloat16)
    row = layout.whole_sequence([5], [[7, 8]], [0], data.tokens.specials)
    table = network.backbone.get_input_embeddings().weight
    assert torch.equal(network.embed(Padded.stack([row]))[0, 3], table[7] + table[8])
    network(data.load(np.array([0, 1]))).sum().backward()
    assert table.grad is None
    assert network.head.weight.grad.any()


def test_the_faster_kernels_compute_what_the_stock_ones_do():
    data = data_for("gpt2")
    inputs = torch.randn(2, 200, 16)
    expected = data.backbone.model().eval()(inputs_embeds=inputs).last_hidden_state
    torch.testing.assert_close(
        EmbedsParser(data.spec()).eval().backbone(inputs_embeds=inputs).last_hidden_state, expected
    )
    query, key, value = torch.randn(3, 2, 2, 200, 8)
    exact = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2)
    torch.testing.assert_close(causal_attention(None, query, key, value, None, dropout=1e-9)[0], exact)
    one_hot = torch.eye(200).expand(2, 2, -1, -1)
    weights = causal_attention(None, query, key, one_hot, None, dropout=0.25)[0]
    assert weights.count_nonzero() / (4 * 200 * 201 / 2) == pytest.approx(0.75, abs=0.01)
    assert weights.sum(-1).mean() == pytest.approx(1, abs=0.03)


def test_the_reference_set_up():
    config = Request([parse("experiment=ud_lfm2")]).compose()
    wanted = {"backbone": "LiquidAI/LFM2-1.2B", "lr": 5e-5, "weight_decay": 0, "warmup": 0.1, "decay": "linear"}
    assert wanted.items() <= config["model"].items()
    assert (config["max_epochs"], config["data"]["batch_size"], config["checkpoint"]["keep"]) == (3, 1, 2)
    assert (config["trainer"]["gradient_clip_val"], config["model"]["network"]["dropout"]) == (1, 0.1)


@pytest.mark.parametrize("model_type", ["lfm2", "gpt2", "bert"])
def test_transformers_loads_it_as_a_token_classifier_with_its_labels(model_type, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    parser = EmbedsParser((data := data_for(model_type)).spec()).eval()
    (folder := tmp_path / "out").mkdir()
    needs_code = "trust_remote_code" in parser.save_for_transformers(folder)
    model = AutoModelForTokenClassification.from_pretrained(folder, trust_remote_code=needs_code)
    batch = data.load(np.arange(1))
    output = model(inputs_embeds=parser.embed(batch), labels=batch["labels"])
    torch.testing.assert_close(output.logits, parser(batch))
    torch.testing.assert_close(output.loss, torch.nn.functional.cross_entropy(output.logits[0], batch["labels"][0]))
    assert ([*model.config.id2label.values()], needs_code) == (data.labels, model_type == "lfm2")
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=needs_code)
    assert tokenizer("猫が 잔다").input_ids == parser.tokens.coarse.encode("猫が 잔다").ids
    fine, text = AutoTokenizer.from_pretrained(folder, subfolder="fine"), "これは寝ない。 잔다"
    first_part = layout.first_part(parser._pieces(text).ids, parser.tokens.specials)
    assert fine(text).input_ids == first_part["tokens"].tolist() != tokenizer(text).input_ids


@pytest.mark.parametrize(("model_type", "looks_ahead"), [("bert", True), ("lfm2", False), ("gpt2", False)])
def test_a_backbone_that_looks_ahead_is_also_trained_on_the_first_part_as_parsing_runs_it(model_type, looks_ahead):
    parser = EmbedsParser((data := data_for(model_type)).spec()).eval()
    module, batch, seen = EmbedsModule(parser, backbone="", lr=1, first_part_alone=True), data.load(np.arange(3)), []
    parser.register_forward_hook(lambda *call: seen.append(call[2]))
    module.training_step(batch)
    assert len(seen) == 1 + looks_ahead
    fine = [token for ids in parser.tokens.fine_ids(data.training[data.kept[1]]) for token in ids]
    (alone,) = parser(Padded.stack([layout.first_part(fine, parser.tokens.specials)]))
    torch.testing.assert_close(seen[-2][1, : len(alone)], alone)
