"""Exports, checked against SAELens itself."""

import json

import pytest
import torch
from support import koja

import koja as library
from koja.models.backbones import Backbone
from koja.recipes.text.saelens import _place


@pytest.mark.parametrize("kind", ["top_k", "batch_top_k", "l1"])
def test_saelens_finds_our_activations_at_the_hook_that_the_folder_names(kind, finished_run, tmp_path):
    from sae_lens import SAE
    from sae_lens.load_model import load_model

    run = finished_run("experiment=sae_tiny", f"model.network.kind={kind}", "max_ticks=1920")
    koja("export", run, "--format", "saelens", "--out", tmp_path / "out")
    ours, theirs = library.load(run), SAE.load_from_disk(tmp_path / "out")
    facts, model = theirs.cfg.metadata, ours.language_model
    hooked = load_model(facts.model_class_name, facts.model_name, "cpu", facts.model_from_pretrained_kwargs)
    ids = hooked.to_tokens(
        text := "The for statement is used to iterate over a sequence.",
        prepend_bos=False,
        truncate=False,
        move_to_device=False,
    )
    assert ids[0].tolist() == model.tokenizer.encode(text).ids
    _, cache = hooked.run_with_cache(torch.cat([torch.tensor([[model.start_token]]), ids], 1))
    with model.stopping_at_layer():
        latents = ours.encode(*model.states([ids[0].numpy()]))
    assert latents.count_nonzero() > len(latents)
    torch.testing.assert_close(theirs.encode(cache[facts.hook_name][0, 1:]), latents, atol=1e-4, rtol=0)
    torch.testing.assert_close(theirs(cache[facts.hook_name][0, 1:]), ours.decode(latents), atol=1e-4, rtol=0)
    assert json.loads((tmp_path / "out" / "cfg.json").read_text())["normalize_activations"] == "none"


def test_a_block_of_a_model_from_the_hub_goes_by_its_name_in_transformer_lens(finished_run, tmp_path):
    from transformer_lens.model_bridge import TransformerBridge

    model = library.load(
        finished_run("experiment=sae_tiny", "model.network.kind=top_k", "max_ticks=1920")
    ).language_model
    bridge, ids = TransformerBridge.boot_transformers(model.source.name, device="cpu"), torch.arange(9)
    with model.stopping_at_layer():
        (states,) = model.states([ids[1:].numpy()])
    model.source = Backbone("someone/model", "a commit")
    _, cache = bridge.run_with_cache(ids[None])
    torch.testing.assert_close(cache[_place(model, tmp_path)["hook_name"]][0, 1:], states)


@pytest.mark.parametrize(("kind", "message"), [("saelens", "needs a run of data=text"), ("onnx", "model=progan")])
def test_another_model_is_told_which_can_be_exported(names_run, kind, message, tmp_path):
    assert message in koja("export", names_run, "--format", kind, "--out", tmp_path / "out", code=2).stderr
    assert not [*tmp_path.iterdir()]
