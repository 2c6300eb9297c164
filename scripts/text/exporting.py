"""An exported autoencoder in SAELens, on the language model and at the hook that its folder names."""

from pathlib import Path

import torch

from koja import load
from koja.readers.text_files import read_blocks
from scripts.running import koja

_WINDOWS = 32


@torch.no_grad()
def latents_in_saelens(run: Path, text: Path, work: Path) -> None:
    from sae_lens import SAE
    from sae_lens.load_model import load_model

    koja("export", run, "--format", "saelens", "--out", work / "out")
    ours, theirs = load(run), SAE.load_from_disk(work / "out")
    facts, model, length = theirs.cfg.metadata, ours.language_model, ours.context - 1
    hooked = load_model(facts.model_class_name, facts.model_name, "cpu", facts.model_from_pretrained_kwargs)
    ids = torch.tensor(model.tokenizer.encode(next(read_blocks(text))).ids[: _WINDOWS * length]).view(-1, length)
    started = torch.nn.functional.pad(ids, (1, 0), value=model.start_token)
    _, cache = hooked.run_with_cache(started, names_filter=facts.hook_name)
    with model.stopping_at_layer():
        latents = ours.encode(states := torch.stack(model.states([*ids.numpy()])))
    for name, own in (("our activations", states), (facts.hook_name, cache[facts.hook_name][:, 1:])):
        gap = (theirs.encode(own) - latents).abs().max()
        print(
            f"From {name}, latents of up to {latents.max():.0f} differ by at most {gap:.1e}, over {ids.numel()} tokens."
        )
