import itertools
import math
from collections import Counter

import numpy as np
import pytest
import torch
from support.recordings import speech
from torchmetrics.functional.text import char_error_rate, word_error_rate
from transformers import AutoConfig, AutoModelForCTC, Wav2Vec2CTCTokenizer

from koja.recipes.speech.alphabet import Alphabet, outputs_needed
from koja.recipes.speech.augment import Augment
from koja.recipes.speech.convolutional import ConvolutionalRecogniser
from koja.recipes.speech.decoding import BeamSearch, greedy
from koja.recipes.speech.language_model import EDGE, LanguageModel, count_ngrams
from koja.recipes.speech.module import CtcModule
from koja.recipes.speech.scores import Heard, error_rates
from koja.recipes.speech.wav2vec2 import Wav2Vec2Recogniser
from koja.seeding import reseed

DECODING = {"beam": 4, "lm_weight": 0.5, "letter_bonus": 0.5}
AUGMENT = {"speed": 0.4, "warp": 0.1, "colour": 0.3, "band_masks": 2, "band_mask_share": 0.2}
AUGMENT |= {"time_masks_per_second": 2, "time_mask_frames": 12}


def convolutional(data):
    sizes = {"channels": 4, "width": 16, "convolutions": 2, "kernel": 7, "lstms": 1, "dropout": 0.1}
    return ConvolutionalRecogniser(data.spec(), **sizes, **DECODING)


def pretrained(folder, model_type):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    config = AutoConfig.for_model(model_type, **sizes, conv_dim=[8] * 7, num_conv_pos_embeddings=16, vocab_size=4)
    AutoModelForCTC.from_config(config).save_pretrained(folder)
    (folder / "vocab.json").write_text('{"<pad>": 0, "|": 1, "に": 2, "<unk>": 3}')
    Wav2Vec2CTCTokenizer(str(folder / "vocab.json")).save_pretrained(folder)
    data = speech(features="waveform", sample_rate=16000, frames_per_output=2, backbone=str(folder))
    return data, Wav2Vec2Recogniser(data.spec(), frozen_layers=1, **DECODING)


@pytest.mark.parametrize("kind", ["log_mel", "mfcc", "wav2vec2", "hubert", "wavlm"])
def test_a_clips_scores_do_not_depend_on_its_batch(kind, tmp_path):
    if kind in ("log_mel", "mfcc"):
        network = convolutional(data := speech(features=kind)).eval()
    else:
        data, network = pretrained(tmp_path, kind)
    batch = data.load(np.arange(6))
    assert len(set(batch["frames"].tolist())) > 3
    batch["features"][torch.arange(batch["features"].shape[1]) >= batch["frames"][:, None]] = 9
    for index, row in enumerate(network.eval()(batch["features"], batch["frames"])):
        own = data.load(np.array([index]))
        (alone,) = network(own["features"], own["frames"])
        assert len(alone) == network.outputs(own["frames"])
        torch.testing.assert_close(row[: len(alone)], alone, atol=1e-4, rtol=0)


def test_wav2vec2_inherits_its_letters_trains_its_upper_layers_and_is_stored_whole(tmp_path):
    data, network = pretrained(tmp_path, "wav2vec2")
    original = AutoModelForCTC.from_pretrained(tmp_path).lm_head.weight
    assert torch.equal(network.head[1].weight[[0, *network.alphabet.encode(" に")]], original[:3])
    reseed(0)
    CtcModule(network, augment=Augment(**AUGMENT), lr=1).training_step(batch := data.load(np.arange(3)))[
        "loss"
    ].backward()
    trained = {
        name.removeprefix("backbone.encoder.")[:8] for name, own in network.named_parameters() if own.grad is not None
    }
    assert trained == {"layers.1", "head.1.w", "head.1.b"}
    (tmp_path / "model").mkdir()
    network.save_files(tmp_path / "model")
    loaded = Wav2Vec2Recogniser(data.spec(), frozen_layers=1, saved_files=tmp_path / "model", **DECODING)
    loaded.load_state_dict(network.state_dict())
    assert torch.equal(*(own.eval()(batch["features"], batch["frames"]) for own in (network, loaded)))


def test_speed_never_leaves_a_transcript_too_few_frames():
    data = speech()
    module, batch = CtcModule(convolutional(data), augment=Augment(**AUGMENT), lr=1), data.load(np.arange(4))
    batch["texts"][0] = ("いちに" * 99)[: math.ceil(batch["frames"][0] / 3)]
    assert outputs_needed(batch["texts"][0]) == module.network.outputs(batch["frames"])[0]
    for seed in range(30):
        reseed(seed)
        assert module.training_step(batch)["loss"].isfinite()


def test_augmentation_follows_its_key_and_spares_most_of_a_short_clip():
    augment, frames = Augment(**AUGMENT), torch.tensor([300, 20])

    def drawn(seed):
        reseed(seed)
        features, lengths = augment.perturb(torch.ones(2, 300, 40), frames, frames // 9, "log_mel")
        return augment.mask(features, lengths), lengths

    assert torch.equal(drawn(0)[0], drawn(0)[0])
    draws = [drawn(seed) for seed in range(40)]
    assert 180 <= min(lengths[0] for _, lengths in draws) < 240 < 360 < max(lengths[0] for _, lengths in draws) <= 420
    assert 0.15 < np.mean([(features[0] == 0).float().mean() for features, _ in draws]) < 0.4
    assert all(features[1, : lengths[1]].any(1).float().mean() > 0.7 for features, lengths in draws)


@pytest.mark.parametrize("opening", ["", "a", "ab", "cc", "abab"])
def test_the_language_model_is_a_distribution(opening):
    model = LanguageModel(count_ngrams(["abab", "ab", "ba"], 3), "abc")
    assert sum(math.exp(model.log_probability(opening, letter)) for letter in "abc" + EDGE) == pytest.approx(1)
    assert model.log_probability(opening + "a", "b") > model.log_probability(opening + "a", "c") > -10


def test_beam_search_finds_the_text_whose_paths_are_likeliest_together():
    alphabet, rng = Alphabet("ab"), np.random.default_rng(0)
    search, differs = BeamSearch(alphabet, LanguageModel({}, "ab"), width=100, weight=0, bonus=0), 0
    for _ in range(30):
        steps, totals = rng.dirichlet([1] * 3, size=5), Counter()
        for path in itertools.product(range(3), repeat=5):
            totals[alphabet.decode(index for index, _ in itertools.groupby(path))] += steps[range(5), path].prod()
        assert search(np.log(steps)) == totals.most_common(1)[0][0]
        differs += search(np.log(steps)) != greedy(np.log(steps), alphabet)
    assert differs


def test_the_language_model_settles_doubts_but_not_certainties():
    search = BeamSearch(Alphabet("abc"), LanguageModel(count_ngrams(["ab"] * 9, 3), "abc"), 4, 0.5, 0.5)
    assert search(np.log([[0.01, 0.97, 0.01, 0.01], [0.01, 0.01, 0.4, 0.58]])) == "ab"
    assert search(np.log([[0.01, 0.97, 0.01, 0.01], [1e-6, 1e-6, 1e-6, 1]])) == "ac"


def test_error_rates_equal_torchmetrics():
    said, heard = ["the cat sat", "안녕 하세요", "a"], ["the bat sat down", "", "a"]
    expected = {"WER": 100 * word_error_rate(heard, said).item(), "CER": 100 * char_error_rate(heard, said).item()}
    assert error_rates([*map(Heard, said, heard)]) == pytest.approx(expected)
