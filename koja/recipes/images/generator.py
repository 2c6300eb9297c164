"""The generator, which is also what `koja.load` returns."""

import unicodedata
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from koja.contract import OnnxGraph, Service
from koja.errors import InputError, check_counts, check_number, suggest
from koja.recipes.images.layers import (
    Convolution,
    Dense,
    UpConvolution,
    activate,
    channel_table,
    clipped,
    doubled,
    pixel_norm,
)
from koja.recipes.images.mixture import Mixture
from koja.recipes.images.serving import sample_service
from koja.seeding import torch_generator

_PIXELS_AT_ONCE = 64 * 32 * 32


class GeneratorBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.grow, self.refine = UpConvolution(inputs, outputs), Convolution(outputs, outputs)

    def forward(self, maps: Tensor) -> Tensor:
        return pixel_norm(activate(self.refine(pixel_norm(activate(self.grow(maps))))))


class Generator(nn.Module):
    """It has every resolution's layers from the start. `resolution` and `fade` say how far it has grown.

    Args:
        channel_base: A layer has this many channels divided by its resolution, and at most `max_channels`.
        conditional: Whether it is told which class to draw.
        components: Of the mixture that its codes come from. With None, the latents are the codes.
        clip: Whether its pictures are clipped to their range already in training.
    """

    def __init__(
        self,
        spec: dict[str, Any],
        *,
        latent_size: int,
        channel_base: int,
        max_channels: int,
        conditional: bool = False,
        components: int | None = None,
        clip: bool = False,
    ) -> None:
        super().__init__()
        check_counts("model.network", latent_size=latent_size, channel_base=channel_base, max_channels=max_channels)
        if conditional and len(spec["classes"]) < 2:
            raise InputError("model.network.conditional=true needs two classes or more, from subfolders or labels.")
        if conditional and "" in spec["classes"]:
            raise InputError(
                "model.network.conditional=true, but some pictures have no class. `koja inspect` names them."
            )
        self.latent_size = latent_size
        self.classes: list[str] = spec["classes"] if conditional else []
        self.channels = channel_table(spec["max_resolution"], channel_base, max_channels)
        self.resolution, self.fade, self.clip = 8, 0.0, clip
        self.mixture = None
        if components is not None:
            check_counts("model.network", components=components)
            check_number("model.network.latent_size", latent_size, at_least=2)
            self.mixture = Mixture(components, latent_size, max(1, len(self.classes)))
        first = self.channels[4]
        self.embed = nn.Embedding(len(self.classes), latent_size) if conditional else None
        self.project = Dense(latent_size * (1 + conditional), 16 * first, gain=2**0.5 / 4)
        self.first = Convolution(first, first)
        grown = [size for size in self.channels if size > 4]
        self.blocks = nn.ModuleDict(
            {str(size): GeneratorBlock(self.channels[size // 2], self.channels[size]) for size in grown}
        )
        self.to_rgb = nn.ModuleDict({str(size): Convolution(own, 3, 1, gain=1) for size, own in self.channels.items()})

    def get_extra_state(self) -> dict[str, float]:
        return {"resolution": self.resolution, "fade": self.fade}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.resolution, self.fade = state["resolution"], state["fade"]

    def forward(self, latents: Tensor, classes: Tensor | None = None) -> Tensor:
        """[pictures, 3, resolution, resolution], from about -1 to 1."""
        return self.draw(self.code(latents, classes))

    def code(self, latents: Tensor, classes: Tensor | None) -> Tensor:
        return self.with_classes(self.from_latents(latents, classes), classes)

    def from_latents(self, latents: Tensor, classes: Tensor | None) -> Tensor:
        return latents if self.mixture is None else self.mixture(latents, classes if self.classes else None)

    def with_classes(self, codes: Tensor, classes: Tensor | None) -> Tensor:
        parts = [codes] if self.embed is None else [codes, self.embed(classes)]
        return torch.cat([pixel_norm(part) for part in parts], 1)

    def draw(self, codes: Tensor) -> Tensor:
        maps = activate(self.project(codes)).view(codes.shape[0], 4, 4, -1).permute(0, 3, 1, 2)
        maps = pixel_norm(activate(self.first(pixel_norm(maps))))
        for size, block in self.blocks.items():
            if int(size) <= self.resolution:
                coarse, maps = maps, block(maps)
        images = self.to_rgb[str(self.resolution)](maps)
        if self.fade < 1:
            images = doubled(self.to_rgb[str(self.resolution // 2)](coarse)).to(images.dtype).lerp(images, self.fade)
        return clipped(images) if self.clip else images

    def sample(
        self, count: int = 64, *, seed: int = 0, class_name: str | None = None, interpolate: int | None = None
    ) -> Tensor:
        """uint8 [count, 3, resolution, resolution]. A seed gives the same first pictures for any count.

        Args:
            class_name: For a conditional model. Without it, the classes take turns.
            interpolate: Walk from each picture to the next in this many steps.
        """
        return torch.cat([*self.sample_batches(count, seed=seed, class_name=class_name, interpolate=interpolate)])

    @torch.no_grad()
    def sample_batches(
        self, count: int, *, seed: int = 0, class_name: str | None = None, interpolate: int | None = None
    ) -> Iterator[Tensor]:
        """As `sample`, a few at a time. The batches are always full, since their size can change a float's last bit."""
        check_number("count", count, whole=True, at_least=1)
        check_number("seed", seed, whole=True)
        check_number("interpolate", steps := 1 if interpolate is None else interpolate, whole=True, at_least=1)
        class_id, size = self._class_id(class_name), max(1, _PIXELS_AT_ONCE // self.resolution**2)
        for start in range(0, count, size):
            numbers = torch.arange(start, start + size)
            codes = self._numbered_codes(numbers // steps, seed, class_id)
            if steps > 1:
                following = self._numbered_codes(numbers // steps + 1, seed, class_id)
                codes = pixel_norm(codes.lerp(following, (numbers % steps / steps)[:, None].to(codes)))
            yield as_bytes(self.draw(codes)[: count - start]).cpu()

    def service(self) -> Service:
        return sample_service(self.sample, self.resolution, self.classes)

    def onnx_graphs(self) -> dict[str, OnnxGraph]:
        inputs = {"latents": ["pictures"]} | ({"classes": ["pictures"]} if self.classes else {})
        examples = [
            (torch.randn(count, self.latent_size), torch.arange(count) % max(1, len(self.classes)))[: len(inputs)]
            for count in (2, 1, 5)
        ]
        return {"model": OnnxGraph(self, inputs, ["pictures"], examples, {"classes": self.classes})}

    def _numbered_codes(self, numbers: Tensor, seed: int, class_id: int | None) -> Tensor:
        draws = [torch.randn(self.latent_size, generator=torch_generator(seed, own)) for own in numbers.tolist()]
        classes = numbers % max(1, len(self.classes)) if class_id is None else torch.full_like(numbers, class_id)
        device = self.first.weight.device
        return self.code(torch.stack(draws).to(device), classes.to(device))

    def _class_id(self, name: str | None) -> int | None:
        if name is None:
            return None
        if not self.classes:
            raise InputError("This model has no classes. Train one with model.network.conditional=true.")
        if (name := unicodedata.normalize("NFC", str(name))) not in self.classes:
            raise InputError(f"There is no class {name!r}.{suggest(name, self.classes)}")
        return self.classes.index(name)


def as_bytes(images: Tensor) -> Tensor:
    return ((images.float() + 1) * 127.5).round().clamp(0, 255).to(torch.uint8).contiguous()
