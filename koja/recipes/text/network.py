"""What `koja.load` returns: the autoencoder, with the language model that it reads and what its features mean."""

import unicodedata
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from koja.contract import Service
from koja.errors import InputError, check_number
from koja.hooks import Hooks
from koja.models.backbones import Backbone, position_limit
from koja.recipes.text.autoencoder import SparseAutoencoder
from koja.recipes.text.controller import SaeController
from koja.recipes.text.feature_index import EXAMPLES, Example, FeatureIndex
from koja.recipes.text.language_model import LanguageModel
from koja.recipes.text.saelens import write_saelens
from koja.recipes.text.serving import features_service
from koja.seeding import seeded

_STORED_MODEL = "language_model"
_PROMOTED_TOKENS = 8
_USUAL_FREQUENCIES = (1e-4, 1e-2)


class Feature(NamedTuple):
    number: int
    frequency: float
    """The share of training tokens on which it fires."""
    examples: list[Example]
    promotes: list[str]


class TextAutoencoder(SparseAutoencoder):
    """A language model from the Hub is fetched by name and revision. One from a folder is copied into `model/`."""

    def __init__(self, spec: dict[str, Any], *, saved_files: Path | None = None, **autoencoder: Any) -> None:
        super().__init__(spec["mean"], spec["scale"], **autoencoder)
        source = Backbone(*spec["backbone"])
        if saved_files is not None and source.is_local:
            source = source._replace(name=str(saved_files.absolute() / _STORED_MODEL))
        self.language_model = LanguageModel(source, spec["layer"])
        self.context: int = spec["context"]
        self._saved_files = saved_files
        self.make_index: Callable[[], FeatureIndex] | None = None

    @cached_property
    def index(self) -> FeatureIndex:
        """Training sets it when it ends. A network from a checkpoint has `make_index` in its place."""
        if self._saved_files is not None:
            return FeatureIndex.read(self._saved_files)
        if self.make_index is None:
            raise InputError("Features are indexed when training ends.")
        return self.make_index()

    def save_files(self, folder: Path) -> None:
        self.index.write(folder)
        if self.language_model.source.is_local:
            self.language_model.source.copy_to(folder / _STORED_MODEL)

    def save_for_saelens(self, folder: Path, final_folder: Path) -> None:
        write_saelens(self, self.language_model, self.context, folder, final_folder)

    def move_other_parts(self, device: torch.device) -> None:
        self.language_model.move_to(device)

    def features(self, numbers: Iterable[int] | None = None, *, count: int = 10, examples: int = 3) -> list[Feature]:
        """Those that are named, or else the `count` with the strongest examples, rare and ubiquitous ones last."""
        if numbers is None:
            check_number("count", count, whole=True, at_least=1)
            low, high = _USUAL_FREQUENCIES
            is_usual = (self.index.frequencies >= low) & (self.index.frequencies <= high)
            numbers = _ranked(is_usual, self.index.activations.mean(1), where=self.index.frequencies > 0)[:count]
        return [self.feature(number, examples=examples) for number in numbers]

    @torch.no_grad()
    def feature(self, number: int, *, examples: int = 3) -> Feature:
        check_number("feature", number, whole=True, at_least=0, below=self.latents)
        check_number("examples", examples, whole=True, at_least=0, at_most=EXAMPLES)
        return Feature(
            number,
            float(self.index.frequencies[number]),
            self.index.examples(number, examples, self.language_model.decode),
            self.language_model.promoted_tokens(self.directions[number], _PROMOTED_TOKENS),
        )

    @torch.no_grad()
    def search(self, word: str, *, count: int = 10, examples: int = 3) -> list[Feature]:
        """The features that fire on `word`. First come those whose strongest examples mark it most often."""
        check_number("count", count, whole=True, at_least=1)
        model, word = self.language_model, _normal(word).strip()
        spellings = [model.tokenizer.encode(own, add_special_tokens=False).ids for own in (word, f" {word}")]
        if not word or not all(0 < len(ids) < self.context for ids in spellings):
            raise InputError(f"Search for a word or phrase of 1 to {self.context - 1} tokens.")
        with model.stopping_at_layer():
            peaks = self.encode(torch.cat(model.states([np.array(ids) for ids in spellings])).to(self.mean)).amax(0)
        # Of a word in several tokens, any one may stand in other words too.
        marks = self.index.marks([ids[0] for ids in spellings if len(ids) == 1])
        # Some features fire strongly on any word that opens a text, so a common feature counts for less.
        rarities = -self.index.frequencies.clamp(_USUAL_FREQUENCIES[0], 0.99).log()
        numbers = _ranked(marks, peaks.cpu() * rarities, where=(peaks.cpu() > 0) | (marks > 0))
        return self.features(numbers[:count], examples=examples)

    def service(self) -> Service:
        return features_service(self)

    def controller(self, **options: Any) -> SaeController:
        """For `koja.hooks.Hooks(self.language_model.model, ...)`."""
        return SaeController(self, self.language_model.layer, **options)

    @torch.no_grad()
    def steer(
        self, prompt: str, feature: int, strength: float, *, tokens: int = 40, temperature: float = 0, seed: int = 0
    ) -> str:
        """The continuation, with `strength` times the feature's direction added at every position.

        A strength is in the units of the examples' activations. At a `temperature` of 0 the likeliest token is taken.
        """
        from transformers import GenerationConfig

        check_number("tokens", tokens, whole=True, at_least=1)
        check_number("temperature", temperature, at_least=0)
        check_number("seed", seed, whole=True)
        hook, source = self.controller(shifts={feature: strength}), self.language_model
        ids = source.tokenizer.encode(_normal(prompt)).ids or [source.start_token]
        if len(ids) + tokens > (limit := position_limit(source.model.config) or len(ids) + tokens):
            raise InputError(f"The prompt's {len(ids)} tokens and {tokens} more exceed the model's {limit} positions.")
        sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {"do_sample": False}
        ends = source.model.generation_config.eos_token_id
        settings = GenerationConfig(max_new_tokens=tokens, eos_token_id=ends, pad_token_id=ids[0], **sampling)
        inputs = torch.tensor([ids], device=source.model.device)
        with Hooks(source.model, hook), seeded(seed, device=inputs.device):
            output = source.model.generate(inputs, settings, attention_mask=torch.ones_like(inputs))[0].tolist()
        return source.tokenizer.decode(output)[len(source.tokenizer.decode(ids)) :]


def _ranked(first: torch.Tensor, second: torch.Tensor, *, where: torch.Tensor) -> list[int]:
    order = np.lexsort((-second.numpy(), -first.long().numpy()))
    return order[where.numpy()[order]].tolist()


def _normal(text: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"Expected text, and got {type(text).__name__}.")
    return unicodedata.normalize("NFC", text.encode(errors="replace").decode())
