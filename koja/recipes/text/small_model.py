"""A very small language model, made and briefly trained on the user's own text, for work without a network."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from koja.data.cache import cached_folder
from koja.data.loader import one_thread
from koja.models.backbones import Backbone, make_backbone, position_limit
from koja.recipes.text.sources import Texts
from koja.seeding import reseed

_VERSION = 2
_MAX_CHARACTERS = 500_000
_STEPS, _BATCH, _LENGTH, _RATE = 150, 16, 32, 3e-3


def make_small_model(settings: dict[str, Any], texts: Texts) -> Backbone:
    """`settings` is a Transformers config. The same texts give the same model again."""
    untrained = make_backbone(settings, lambda: _opening(texts), texts.fingerprint, "AutoModelForCausalLM")

    def train(folder: Path) -> None:
        model, tokenizer = untrained.model(kind="AutoModelForCausalLM").train(), untrained.plain_tokenizer()
        ids = torch.tensor([token for text in _opening(texts) for token in tokenizer.encode(text).ids])
        length = min(_LENGTH, position_limit(model.config) or _LENGTH)
        starts = torch.full((_BATCH, 1), model.config.bos_token_id)
        optimizer = torch.optim.AdamW(model.parameters(), _RATE)
        with one_thread(), torch.random.fork_rng([]), torch.enable_grad():
            reseed("small model")
            for _ in range(_STEPS):
                places = torch.randint(len(ids), (_BATCH, 1)) + torch.arange(length)
                batch = torch.cat([starts, ids[places % len(ids)]], 1)
                logits = model(input_ids=batch[:, :-1]).logits
                torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten()).backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
                optimizer.step()
                optimizer.zero_grad()
        model.save_pretrained(folder)
        untrained.tokenizer().save_pretrained(folder)

    folder = cached_folder("backbones", [_VERSION, "trained", untrained.revision], train)
    return Backbone(str(folder), folder.name)


def _opening(texts: Texts) -> Iterator[str]:
    room = _MAX_CHARACTERS
    for text in texts.dataset:
        yield text[:room]
        if (room := room - len(text)) <= 0:
            return
