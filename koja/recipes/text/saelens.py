"""Writes an autoencoder as a folder that SAELens loads, in the language model's own units."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save

from koja.recipes.text.autoencoder import SparseAutoencoder
from koja.recipes.text.language_model import LanguageModel

_ARCHITECTURES = {"top_k": "topk", "batch_top_k": "jumprelu", "l1": "standard"}
_LANGUAGE_MODEL = "language_model"
_FORMAT_VERSION = "6.0.0"


@torch.no_grad()
def write_saelens(
    autoencoder: SparseAutoencoder, model: LanguageModel, context: int, folder: Path, final_folder: Path
) -> None:
    """The mean and the scale are folded into the biases. `folder` will be renamed to `final_folder`."""
    scale, encoder = autoencoder.scale, autoencoder.encoder.weight.cpu()
    offset = scale * autoencoder.decoder_bias.cpu().double()
    weights = {
        "W_enc": encoder.T,
        "b_enc": scale * autoencoder.encoder.bias.cpu().double() + encoder.double() @ offset,
        "W_dec": autoencoder.directions.cpu(),
        "b_dec": autoencoder.mean.cpu().double() + offset,
    }
    if autoencoder.kind == "batch_top_k":
        weights["threshold"] = (scale * autoencoder.threshold.cpu()).expand(autoencoder.latents)
    (folder / "sae_weights.safetensors").write_bytes(
        save({key: own.float().contiguous() for key, own in weights.items()})
    )
    if model.source.is_local:
        model.source.copy_to(folder / _LANGUAGE_MODEL)
    config = {
        "architecture": _ARCHITECTURES[autoencoder.kind],
        **({"k": autoencoder.k} if autoencoder.kind == "top_k" else {}),
        "d_in": len(autoencoder.mean),
        "d_sae": autoencoder.latents,
        "dtype": "float32",
        "device": "cpu",
        "apply_b_dec_to_input": True,
        "normalize_activations": "none",
        "metadata": {
            "sae_lens_version": _FORMAT_VERSION,
            "sae_lens_training_version": None,
            "context_size": context,
            "prepend_bos": True,
            "exclude_special_tokens": True,
            "seqpos_slice": [1, None],  # The start token was never trained on.
            "hf_hook_name": model.layer,
            **_place(model, final_folder),
        },
    }
    (folder / "cfg.json").write_text(json.dumps(config, indent=1) + "\n", encoding="utf-8")


def _place(model: LanguageModel, folder: Path) -> dict[str, Any]:
    """A block of a model from the Hub has a name in TransformerLens. Any other layer goes by its module's name."""
    source = model.source
    name = str(folder / _LANGUAGE_MODEL) if source.is_local else source.name
    options: dict[str, Any] = {} if source.is_local else {"revision": source.revision}
    if source.is_local or model.block is None:
        kind, hook, options = "AutoModelForCausalLM", model.layer, options | {"dtype": "float32"}
    else:
        kind, hook = "TransformerBridge", f"blocks.{model.block}.hook_resid_post"
        options["center_writing_weights"] = False  # That would shift the residual stream.
    return {"model_name": name, "model_class_name": kind, "hook_name": hook, "model_from_pretrained_kwargs": options}
