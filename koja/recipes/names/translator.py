"""Stage 2's network, which is also what `koja.load` returns: two frozen autoencoders and a bridge each way."""

import logging
import operator
from collections.abc import Callable, Sequence
from typing import Any, Self, overload

import torch
from torch import Tensor, nn

from koja.errors import InputError, check_number
from koja.recipes.names.autoencoders import Autoencoders, on_sphere
from koja.recipes.names.diffusion import Bridge
from koja.recipes.names.spelling import LANGUAGES, OTHER, UnusableError, age_group, clean_age, clean_name, language_of
from koja.recipes.names.tokens import tokenise
from koja.seeding import torch_generator

log = logging.getLogger(__name__)
MAX_COUNT = 1000
_CHUNK = 512
_ALTERNATIVE_ROUNDS = 8


class NameTranslator(nn.Module):
    """Gives a name a counterpart in the other language that suits the same generation.

    Args:
        stage1: The autoencoders, or an earlier translator whose autoencoders to take.
        start_noise: The scale of the noise that DDIM starts from. At zero it goes to a likely name every time.
        variety: The scale of the noise on the guide when alternatives are asked for.
    """

    def __init__(
        self, stage1: nn.Module, bridge: Callable[..., Bridge], start_noise: float = 0.0, variety: float = 0.7
    ) -> None:
        super().__init__()
        check_number("model.network.start_noise", start_noise, at_least=0)
        check_number("model.network.variety", variety, above=0)
        autoencoders = stage1.autoencoders if isinstance(stage1, NameTranslator) else stage1
        if not isinstance(autoencoders, Autoencoders) or set(autoencoders) != set(LANGUAGES):
            raise InputError("Stage 1 must be a names run with autoencoders for both languages.")
        self.autoencoders: Autoencoders = autoencoders.requires_grad_(False).eval()
        self.bridges = nn.ModuleDict(
            {target: bridge(source=autoencoders[OTHER[target]], target=autoencoders[target]) for target in LANGUAGES}
        )
        self.start_noise = start_noise
        self.variety = variety

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.autoencoders.eval()
        return self

    def bridge_to(self, language: str) -> Bridge:
        bridge = self.bridges[language]
        assert isinstance(bridge, Bridge)
        return bridge

    def draw_noise(self, language: str, like: Tensor) -> Tensor:
        return self.start_noise * torch.randn(len(like), *self.bridge_to(language).shape, device=like.device)

    def carry(self, guides: Tensor, ages: Tensor, target: str, noise: Tensor | None = None) -> Tensor:
        """Latents of the `target` language, by DDIM."""
        bridge = self.bridge_to(target)
        return bridge.sample(
            self.draw_noise(target, guides) if noise is None else noise, bridge.condition(guides, ages)
        )

    @overload
    def translate(self, names: str, age: Any, *, seed: int | None = None) -> str: ...
    @overload
    def translate(self, names: list[str] | tuple[str, ...], age: Any, *, seed: int | None = None) -> list[str]: ...
    def translate(self, names: Any, age: Any, *, seed: int | None = None) -> str | list[str]:
        """The counterpart of one name, or of each of several. Each name's script sets its direction.

        Args:
            age: In years: one for all, or one for each name.
            seed: Without one the answer is the model's first choice; each seed gives an alternative.
        """
        if isinstance(names, str):
            return self.translate([names], age, seed=seed)[0]
        names = list(names)
        age = age.tolist() if hasattr(age, "tolist") else age
        is_one_age = isinstance(age, str) or not hasattr(age, "__len__")
        ages = [age] * len(names) if is_one_age else list(age)
        if len(ages) != len(names):
            raise InputError(f"There are {len(names)} names but {len(ages)} ages.")
        requests = [self.read(name, years) for name, years in zip(names, ages, strict=True)]
        return self.answer(requests, [None if seed is None else (seed, 0)] * len(requests))

    def alternatives(self, name: str, age: Any, count: int, *, seed: int | None = None) -> list[str]:
        """`count` counterparts, different as far as the model can make them so. The first is `translate`'s."""
        return self.answer_many(self.read(name, age), operator.index(count), seed)

    def read(self, name: Any, age: Any) -> tuple[str, str, int]:
        """The language, clean name and age, or an error that says what is wrong with them."""
        try:
            language = language_of(name)
            clean, years = clean_name(name, language), clean_age(age)
        except UnusableError as error:
            raise InputError(f"Cannot translate {name!r} at age {age!r}: {error}.") from None
        autoencoder = self.autoencoders[language]
        if len(tokenise(clean)) > autoencoder.max_tokens:
            raise InputError(f"Cannot translate {name!r}: the model reads at most {autoencoder.max_tokens} tokens.")
        if unseen := autoencoder.vocabulary.unseen(clean):
            log.warning("%s: training never saw %s, so the result cannot depend on it.", clean, ", ".join(unseen))
        if language == "ja" and " " not in clean:
            log.warning("%s has no space between surname and given name, which the model relies on.", clean)
        if age_group(years) not in autoencoder.age_groups:
            log.warning("%s: training saw nobody aged about %d, so the nearest age group is used.", clean, years)
        return language, clean, years

    def answer(self, requests: Sequence[tuple[str, str, int]], draws: Sequence[tuple[int, int] | None]) -> list[str]:
        """Translate what `read` returned. A draw is a seed and a number, or None for the first choice."""
        answers = [""] * len(requests)
        for language in LANGUAGES:
            own = [place for place, request in enumerate(requests) if request[0] == language]
            for start in range(0, len(own), _CHUNK):
                places = own[start : start + _CHUNK]
                names, years = ([requests[place][field] for place in places] for field in (1, 2))
                written = self.write(language, names, years, [draws[place] for place in places])  # type: ignore[arg-type]
                for place, text in zip(places, written, strict=True):
                    answers[place] = text
        return answers

    def answer_many(self, request: tuple[str, str, int], count: int, seed: int | None) -> list[str]:
        check_number("count", count, whole=True, at_least=1, at_most=MAX_COUNT)
        drawn = self.answer([request], [None if seed is None else (seed, 0)])
        for _ in range(_ALTERNATIVE_ROUNDS):
            if len(set(drawn)) < count:
                draws = [(seed or 0, number) for number in range(len(drawn), len(drawn) + count)]
                drawn += self.answer([request] * count, draws)
        if len(set(drawn)) < count:
            log.warning("%s: found only %d different counterparts, so some repeat.", request[1], len(set(drawn)))
        return [*dict.fromkeys(drawn), *drawn][:count]

    @torch.no_grad()
    def write(
        self,
        language: str,
        names: Sequence[str],
        years: Sequence[int],
        draws: Sequence[tuple[int, int] | None] | None = None,
    ) -> list[str]:
        """One batch of clean names of `language`, through text, latent, bridge, latent and text again."""
        source, target = self.autoencoders[language], self.autoencoders[OTHER[language]]
        tokens, ages = source.tensors(names, years)
        guides = source.encode(tokens[:, : source.max_tokens + 1], ages)
        shape = self.bridge_to(target.language).shape
        # The first choice starts from the same noise for every name: it is a function of the name and age alone.
        noise = torch.randn(shape, generator=torch_generator("first choice")).repeat(len(names), 1, 1)
        for row, draw in enumerate(draws or ()):
            if draw is not None:
                generator = torch_generator(*draw, names[row], int(ages[row]))
                noise[row] = torch.randn(shape, generator=generator)
                shake = torch.randn(guides.shape[1:], generator=generator).to(guides.device)
                guides[row] = on_sphere(guides[row] + self.variety * shake)
        latents = self.carry(guides, ages, target.language, self.start_noise * noise.to(guides.device))
        return target.vocabulary.decode(target.decode(latents, ages).tolist())
