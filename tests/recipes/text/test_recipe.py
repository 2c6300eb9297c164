"""From a user's text to features and steering."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from support import koja, metrics

import koja as library
from koja.recipes.text.measures import cross_entropies
from koja.recipes.text.module import SaeModule
from koja.runs import checkpoint_format

ANIMALS = {"cat": "purrs softly", "dog": "barks loudly", "고양이": "잔다 조용히", "owl": "hoots nightly"}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    names = np.random.default_rng(0).choice([*ANIMALS], (200, 4))
    rows = [" ".join(f"the {name} {ANIMALS[name]} ." for name in row) for row in names]
    (path := tmp_path_factory.mktemp("corpus") / "동물.csv").write_text(
        "\n".join(["id,text", *map("7,{}".format, rows)])
    )
    return path


@pytest.fixture(scope="module")
def sae_run(corpus):
    koja("train", "experiment=sae_tiny", f"data.path={corpus}", f"run_dir={corpus.parent / 'run'}")
    return corpus.parent / "run"


def test_the_start_of_a_run_and_inspect_name_what_is_not_used(sae_run, corpus):
    shown = koja("inspect", "experiment=sae_tiny", f"data.path={corpus}").stdout
    assert "Nothing was left out" not in shown
    assert all("동물.csv: the column 'id'" in said for said in (shown, (sae_run / "train.log").read_text()))


def test_it_learns_and_evaluate_says_how_well(sae_run, tmp_path):
    (other := tmp_path / "other.txt").write_text(
        "the owl hoots nightly . the cat purrs softly . the dog barks loudly ."
    )
    for flags in ((), ("--data", other)):
        measures = json.loads(koja("evaluate", sae_run, "--json", *flags).stdout)
        entropy = measures["cross_entropy"]
        assert (measures["explained_variance"] > 0.9, 0 < measures["L0"] <= 4) == (True, True)
        assert (entropy["recovered"] > 0.9, entropy["zeroed"] > entropy["unchanged"]) == (True, True)
        assert ("validation" in measures["split"]) == (not flags)
    torch.testing.assert_close(library.load(sae_run).directions.norm(dim=1), torch.ones(128))


def test_cross_entropy_is_the_models_own_and_a_zero_reconstruction_recovers_nothing(sae_run):
    network, windows = library.load(sae_run), [np.arange(5, 12), np.arange(20, 24)]
    network.decode = lambda latents: torch.zeros(*latents.shape[:-1], 32)
    model, losses = network.language_model, []
    for window in map(torch.from_numpy, windows):
        logits = model.model(torch.tensor([[model.start_token, *window]])).logits[0, 1:-1]
        losses += torch.nn.functional.cross_entropy(logits, window[1:], reduction="none").tolist()
    entropy = cross_entropies(network, windows)
    assert (entropy["unchanged"], entropy["recovered"]) == pytest.approx((np.mean(losses), 0))


def test_features_and_steering_need_only_the_model_folder(sae_run, tmp_path):
    model, empty = shutil.copytree(sae_run / "model", tmp_path / "model"), {"KOJA_CACHE": str(tmp_path / "cache")}
    assert library.load(model).language_model.source.name == str(model / "language_model")
    (found,) = json.loads(koja("features", model, "--search", "고양이", "--count", 1, "--json", env=empty).stdout)
    assert ({own["token"] for own in found["examples"]}, len(found["promotes"])) == ({" 고양이"}, 8)
    assert 0 < found["frequency"] < 0.5
    assert "« 고양이»" in koja("features", model, "--feature", found["number"], env=empty).stdout
    steered = koja("steer", model, "the cat", "--feature", found["number"], "--strength", 50, env=empty).stdout
    network = library.load(model)
    assert steered[:-1] == network.steer("the cat", found["number"], 50) != network.steer("the cat", found["number"], 0)
    assert "feature must be" in koja("steer", model, "a", "--feature", 128, "--strength", 1, code=2).stderr


def test_of_two_features_that_fire_alike_on_a_word_a_search_gives_the_rarer_first(sae_run):
    network = library.load(sae_run)
    network.encode = lambda states: torch.eye(128)[[3, 4]].expand(len(states), 2, 128).sum(1)
    for rare, common in ((3, 4), (4, 3)):
        network.index.frequencies[[rare, common]] = torch.tensor([0.01, 0.5])
        assert [feature.number for feature in network.search("zqx jv", count=2)] == [rare, common]


def test_strength_zero_is_the_unhooked_model(sae_run):
    folder = sae_run / "model" / "language_model"
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    plain = model.generate(**tokenizer("the owl", return_tensors="pt"), max_new_tokens=12, do_sample=False)
    assert "the owl" + library.load(sae_run).steer("the owl", 3, 0, tokens=12) == tokenizer.decode(plain[0])


def test_checkpoints_name_the_language_model_and_do_not_copy_it(sae_run):
    state = checkpoint_format.read(sorted(sae_run.glob("checkpoints/*"))[-1])["state_dict"]
    assert sum(map(torch.numel, state.values())) == 2 * 128 * 32 + 128 + 32 + 128
    assert library.load(sae_run).language_model.source.revision in (sae_run / "model" / "model.json").read_text()


def test_l1_trades_variance_for_sparsity(corpus, tmp_path):
    rows = []
    for weight in (0.01, 2):
        run = tmp_path / str(weight)
        kind = "model.network.kind=l1", f"model.l1_weight={weight}"
        koja("train", "experiment=sae_tiny", f"data.path={corpus}", *kind, f"run_dir={run}")
        rows.append(metrics(run)[-1])
    assert rows[0]["val/L0"] > 2 * rows[1]["val/L0"] > 0
    assert rows[0]["val/explained_variance"] > rows[1]["val/explained_variance"] > 0


def test_only_the_auxiliary_loss_teaches_a_latent_that_never_fires(sae_run):
    def gradient(tick):
        network = library.load(sae_run).requires_grad_()
        network.encoder.bias.data[:] = 50 + 50 * (torch.arange(128) < 4)
        network.encoder.weight.data.zero_()
        module = SaeModule(network, lr=1, dead_after_tokens=100)
        module.step, module.log_dict = SimpleNamespace(tick=tick, records=8), lambda _: None
        module.last_fired[:4] = tick
        module.training_step(torch.randn(8, 32)).backward()
        return network.directions.grad[4:].abs().sum()

    assert gradient(99) == 0 < gradient(100)


def test_batch_top_k_keeps_k_latents_a_token_over_the_whole_step_however_it_is_cut(corpus, tmp_path):
    options = "experiment=sae_tiny", "model.network.kind=batch_top_k", "max_ticks=2880"
    koja("train", *options, "data.micro_batch_size=96", f"run_dir={tmp_path / 'whole'}")
    koja("train", *options, "data.micro_batch_size=8", "trainer.devices=2", f"run_dir={tmp_path / 'cut'}")
    whole, cut = (library.load(tmp_path / name) for name in ("whole", "cut"))
    torch.testing.assert_close(whole.state_dict(), cut.state_dict(), atol=2e-3, rtol=0)
    assert [row["L0"] for row in metrics(tmp_path / "cut")][-5:] == pytest.approx([4] * 5, abs=0.05)
    assert metrics(tmp_path / "cut")[-1]["val/L0"] == pytest.approx(4, rel=0.25)


def test_one_pass_is_not_cached_and_keeps_that_route_when_its_budget_grows(corpus, run, tmp_path):
    options, cache = ("experiment=sae_tiny", f"data.path={corpus}"), {"KOJA_CACHE": str(tmp_path / "cache")}
    assert "written to the cache" in koja("inspect", *options, "max_epochs=2").stdout
    assert "written to the cache" in koja("inspect", *options, "max_epochs=1", "data.always_cache=true").stdout
    koja("train", *options, "max_epochs=1", "data.held_out_share=0", f"run_dir={run}", env=cache)
    koja("train", f"resume={run}", "max_epochs=2", env=cache)
    assert "recomputed in blocks" in koja("inspect", f"resume={run}", env=cache).stdout
    koja("verify", run, "--from-start", env=cache)
    assert not (tmp_path / "cache" / "activations").exists()
