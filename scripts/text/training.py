"""From a text to saved weights, beside SAELens and sparsify: the same model, layer, latents, k, batch and passes.

Imports and downloads are left out, and no cache is warm. All three are scored on the same activations, of the text's
last part, which none has trained on.
"""

import contextlib
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from koja import TextDataset, cli, load
from koja.readers.text_files import read_blocks
from scripts.running import summary

_MODEL, _BLOCK, _WIDTH = "distilbert/distilgpt2", 2, 768
_HELD_OUT_CHARACTERS = 80_000
Autoencoder = Callable[[torch.Tensor], torch.Tensor]
Trained = tuple[int, Autoencoder]
"""The tokens that a system has trained on, and its reconstruction of activations."""
_LATENTS, _K, _CONTEXT, _BATCH = 4096, 32, 128, 1024


def rate_beside_peers(texts: list[Path], characters: int | None, passes: list[int], work: Path) -> None:
    import sae_lens  # noqa: F401
    import sparsify  # noqa: F401

    import koja.recipes.text.module
    import koja.training.sequencer  # noqa: F401

    text = "".join(block for file in texts for block in read_blocks(file))[:characters]
    (file := work / "text.txt").write_text(text[:-_HELD_OUT_CHARACTERS], encoding="utf-8")
    (work / "held-out.txt").write_text(text[-_HELD_OUT_CHARACTERS:], encoding="utf-8")
    states = _activations(work / "held-out.txt")
    systems: dict[str, Callable[[Path, int, Path], Trained]] = {
        "koja": _koja,
        "SAELens": _sae_lens,
        "sparsify": _sparsify,
    }
    for count in passes:
        rates = {}
        for name, train in systems.items():
            torch.set_num_threads(2)
            started = time.perf_counter()
            with contextlib.redirect_stdout(sys.stderr):
                tokens, autoencoder = train(file, count, work / f"{name}-{count}")
            rates[name] = tokens / (time.perf_counter() - started)
            with torch.no_grad():
                explained = 1 - (autoencoder(states) - states).square().sum() / (states - states.mean(0)).square().sum()
            print(f"{name}: {tokens:,} tokens at {rates[name]:,.0f} a second; explained variance {explained:.3f}")
        print(f"{count} passes: {rates.pop('koja') / max(rates.values()):.2f}× the faster peer", flush=True)


@torch.no_grad()
def _activations(file: Path) -> torch.Tensor:
    """The windows have no start token, as the peers' have none. Their first position is left out."""
    from transformers import AutoModel

    model = AutoModel.from_pretrained(_MODEL, n_layer=_BLOCK + 2)
    batches = _windows(file, 1).iter(_BATCH // _CONTEXT)
    layers = (model(**batch, output_hidden_states=True).hidden_states[_BLOCK + 1] for batch in batches)
    return torch.cat([own[:, 1:].flatten(0, 1) for own in layers])


def _koja(file: Path, passes: int, folder: Path) -> Trained:
    """Without validation or the search for examples, which the peers do not do here either."""
    sizes = {"model.network.latents": _LATENTS, "model.network.k": _K, "data.context": _CONTEXT, "data.layer": _BLOCK}
    plain = {"data.held_out_share": 0, "model.indexed_tokens": 1, "trainer.enable_progress_bar": False}
    keys = {"data": "text", "data.path": file, "max_epochs": passes, "run_dir": folder / "run", **sizes, **plain}
    with mock.patch.dict("os.environ", KOJA_CACHE=str(folder / "cache")):
        if cli.main(["train", *(f"{key}={value}" for key, value in keys.items())]):
            raise SystemExit(1)
    network = load(folder / "run")
    return summary(folder / "run")["ticks"], lambda states: network.decode(network.encode(states))


def _windows(file: Path, passes: int) -> Any:
    import datasets
    from transformers import AutoTokenizer

    texts = TextDataset.from_local(file, unit="passage").get_all_texts()
    ids = torch.tensor([own for row in AutoTokenizer.from_pretrained(_MODEL)(texts)["input_ids"] for own in row])
    windows = ids[: len(ids) // _CONTEXT * _CONTEXT].view(-1, _CONTEXT).repeat(passes, 1)
    return datasets.Dataset.from_dict({"input_ids": windows}).with_format("torch")


def _sae_lens(file: Path, passes: int, folder: Path) -> Trained:
    import sae_lens

    windows = _windows(file, passes)
    config = sae_lens.LanguageModelSAERunnerConfig(
        sae=sae_lens.TopKTrainingSAEConfig(d_in=_WIDTH, d_sae=_LATENTS, k=_K),
        model_name=_MODEL,
        model_class_name="AutoModelForCausalLM",
        hook_name=f"transformer.h.{_BLOCK}",
        context_size=_CONTEXT,
        train_batch_size_tokens=_BATCH,
        training_tokens=len(windows) * _CONTEXT,
        store_batch_size_prompts=_BATCH // _CONTEXT,
        n_sequences_in_buffer=2 * _BATCH // _CONTEXT,  # so that it reads little that it never trains on
        logger=sae_lens.LoggingConfig(log_to_wandb=False),
        checkpoint_path=str(folder),
        output_path=str(folder),
        verbose=False,
    )
    return config.training_tokens, sae_lens.LanguageModelSAETrainingRunner(config, override_dataset=windows).run()


def _sparsify(file: Path, passes: int, folder: Path) -> Trained:
    """It would run the later blocks too, so it gets a model without them."""
    import sparsify
    from transformers import AutoModel

    windows, model = _windows(file, passes), AutoModel.from_pretrained(_MODEL, n_layer=_BLOCK + 1)
    sizes = sparsify.SaeConfig(num_latents=_LATENTS, k=_K)
    config = sparsify.TrainConfig(
        sizes, batch_size=_BATCH // _CONTEXT, layers=[_BLOCK], log_to_wandb=False, save_dir=str(folder)
    )
    with mock.patch("sparsify.sparse_coder.decoder_impl", sparsify.utils.eager_decode):  # the other needs a GPU
        (trainer := sparsify.Trainer(config, windows, model)).fit()
    (coder,) = trainer.saes.values()

    def reconstruct(states: torch.Tensor) -> torch.Tensor:
        values, indices, *_ = coder.encode(states)
        return sparsify.utils.eager_decode(indices, values, coder.W_dec.mT) + coder.b_dec

    return len(windows) * _CONTEXT, reconstruct
