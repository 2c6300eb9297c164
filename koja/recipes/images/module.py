"""Trains a generator against a critic, and keeps the generator's moving average, which is the model."""

import copy
import logging
import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pytorch_lightning import LightningModule
from torch import Tensor

from koja import views
from koja.data.cache import digest
from koja.data.rejects import shown
from koja.data.step import Step, gather
from koja.errors import InputError, check_number
from koja.models.optim import require_float32_weights
from koja.recipes.images import album, evaluation
from koja.recipes.images.augment import augmentations
from koja.recipes.images.critic import Critic
from koja.recipes.images.data import ImageBatch, Images
from koja.recipes.images.distance import Patches, mean_distance, patches_of
from koja.recipes.images.generator import Generator
from koja.recipes.images.guide import Guide
from koja.recipes.images.layers import faded
from koja.recipes.images.losses import Loss
from koja.recipes.images.mixture import Mixture, thumbnails
from koja.recipes.images.pictures import grid, viewing_size
from koja.recipes.images.reconstruction import Reconstruction
from koja.seeding import numpy_generator, seeded
from koja.system.display import command, short, some_of

log = logging.getLogger(__name__)
_GRID_PICTURES = _CALIBRATING_PICTURES = 64
_TOLERATED_COPIES = 0.1  # This is a share of a class.


class Pairs(NamedTuple):
    """A micro-batch's real pictures and its fakes."""

    real: Tensor
    fake: Tensor
    """Both are augmented, for the first critic."""
    real_features: list[Tensor]
    fake_features: list[Tensor]
    """Both are empty in a step without the guide."""
    reconstruction_loss: Tensor | None


class ProGan(LightningModule):
    """`network` is the average. Nothing here depends on the budget, so a run trained on is the longer run.

    Args:
        guide: It joins the critic once the last resolution has faded in.
        critic_width: The critic's channels, as a share of the generator's.
        reconstruction: With it, most fakes are reconstructions of the step's real pictures.
    """

    expects = "pictures of growing size"
    main_metric = "val/SWD"
    transient_attributes = ("_has_started",)

    def __init__(
        self,
        network: Generator,
        *,
        loss: Loss,
        lr: float,
        beta1: float = 0.0,
        beta2: float = 0.99,
        average_decay: float = 0.999,
        augment: str | Sequence[str] | None = None,
        guide: Guide | None = None,
        critic_width: float = 1,
        reconstruction: Reconstruction | None = None,
    ) -> None:
        super().__init__()
        for name, share in (("beta1", beta1), ("beta2", beta2), ("average_decay", average_decay)):
            check_number(f"model.{name}", share, at_least=0, below=1)
        if not isinstance(guide, Guide | None):
            raise InputError(f"model.guide={guide} is no guide. To train without one, set model.guide=null.")
        is_one_alone = (reconstruction is None) != (network.mixture is None)
        if is_one_alone or not isinstance(reconstruction, Reconstruction | None):
            raise InputError(
                "model.reconstruction and model.network.components work only together. To train without them, set "
                "model.reconstruction=null model.network.components=null."
            )
        self.automatic_optimization, self.reconstruction = False, reconstruction
        self.generator = copy.deepcopy(network)
        self.network = network.requires_grad_(False)
        check_number("model.critic_width", critic_width, at_least=0.01, at_most=100)
        channels = {size: math.ceil(critic_width * count) for size, count in network.channels.items()}
        self.critic, self.guide = Critic(channels, len(network.classes)), guide
        self.loss, self.augmentations = loss, augmentations(augment)
        self.lr, self.betas, self.average_decay = lr, (float(beta1), float(beta2)), average_decay
        self._patches: list[list[Patches]] = []
        self.tick = 0

    def setup(self, stage: str) -> None:
        require_float32_weights(self)
        self._has_started = False
        if self.network.classes:
            self.trainer.datamodule.require_labels()  # type: ignore[attr-defined]
            log.info("%d classes: %s", len(self.network.classes), shown(self.network.classes))
        if self.guide is not None:
            data: Images = self.trainer.datamodule  # type: ignore[attr-defined]
            chosen = numpy_generator("guide").permutation(len(data.store))[:_CALIBRATING_PICTURES]
            self.guide.calibrate(data.pictures(chosen, data.max_resolution))

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        # Listed once, since walking the layers in every step shows at the low resolutions.
        self._weights = {name: [*getattr(self, name).parameters()] for name in ("critic", "generator", "network")}
        critics: list[dict[str, Any]] = [{"params": self._weights["critic"]}]
        if self.guide is not None:
            critics.append({"params": [*self.guide.heads.parameters()], "lr": self.guide.lr})
        self._weights["critics"] = [weight for group in critics for weight in group["params"]]
        return [torch.optim.Adam(own, self.lr, self.betas, fused=True) for own in (critics, self._weights["generator"])]

    def _fit_mixture(self, mixture: Mixture) -> None:
        """Fit the mixture to the data, unless it came from a checkpoint or from `init_from` and fits already."""
        data: Images = self.trainer.datamodule  # type: ignore[attr-defined]
        facts = digest(data.fingerprint(), data.classes, data.flip, data.decoding.background, [*mixture.means.shape])
        if mixture.data_digest.tolist() != (wanted := [*bytes.fromhex(facts)[:16]]):
            fitted = copy.deepcopy(mixture).cpu()
            if self.trainer.is_global_zero:  # Another rank's processor might round otherwise.
                self._warn_of_copies(fitted.fit(data.some_thumbnails))
                fitted.data_digest.copy_(torch.tensor(wanted))
            (state,) = gather([fitted.state_dict()] if self.trainer.is_global_zero else [])
            mixture.load_state_dict(state)
        self.generator.mixture.load_state_dict(mixture.state_dict())  # type: ignore[union-attr]

    def _warn_of_copies(self, shares: list[float]) -> None:
        names = [f"the class {name!r}" for name in self.network.classes] or ["the data"]
        if affected := [name for name, share in zip(names, shares, strict=True) if share > _TOLERATED_COPIES]:
            log.warning(
                "Many pictures of %s are repeated or too few, so samples will be little more than copies of them. "
                "Remove the duplicates, or add other pictures.",
                some_of(affected),
            )

    def on_train_batch_start(self, batch: Step, batch_idx: int) -> None:
        # This cannot be in on_train_start, whose effects koja undoes when it resumes a run on amended data.
        if not self._has_started and self.network.mixture is not None:
            self._fit_mixture(self.network.mixture)
        self._has_started = True
        place = self.trainer.datamodule.growth.place(batch.index)  # type: ignore[attr-defined]
        for generator in (self.generator, self.network):
            generator.resolution, generator.fade = place.resolution, place.fade
        for name, value in place._asdict().items():
            self.log(name, value, prog_bar=name == "resolution")
        self.tick = batch.tick + batch.records

    def training_step(self, step: Step) -> None:
        if self.guide is not None or self.reconstruction is not None:
            self._turns_on_the_same_fakes(step)
        else:
            self._turn(step, "critic", lambda batch, _: self.critic_loss(batch, step.index))
            self._turn(step, "generator", lambda batch, _: self.generator_loss(batch))
        # The first steps would otherwise be outweighed by the random start for thousands more.
        decay = min(self.average_decay, step.index / (step.index + 10))
        with torch.no_grad():
            torch._foreach_lerp_(self._weights["network"], self._weights["generator"], 1 - decay)

    def _turn(self, step: Step, player: str, loss_of: Callable[[ImageBatch, int], Tensor]) -> None:
        """`loss_of` gets each micro-batch with its slot."""
        optimizer = self.optimizers()[player == "generator"]  # type: ignore[index]
        optimizer.zero_grad()
        for place, batch in enumerate(step.micro_batches()):
            self.log(f"{player}_loss", loss := loss_of(batch, step.share[place].slot), prog_bar=True)
            self.manual_backward(loss, inputs=self._weights["critics" if player == "critic" else player])
        optimizer.step()

    def _turns_on_the_same_fakes(self, step: Step) -> None:
        """This spares the generator and the guide a second pass. One micro-batch of fakes is kept between the turns."""
        fade = self.generator.fade
        is_grown = (self.generator.resolution, fade) == (max(self.generator.channels), 1)
        guide = self.guide if self.guide is not None and is_grown and step.index % self.guide.every == 0 else None
        kept: dict[int, Pairs] = {}

        def pairs(batch: ImageBatch, slot: int) -> Pairs:
            if slot not in kept:
                kept.clear()
                with seeded(self.trainer.datamodule.seed, "fakes", step.index, slot, device=self.device):  # type: ignore[attr-defined]
                    kept[slot] = self.pairs(batch["images"], batch["classes"], guide)
            return kept[slot]

        def critic_loss(batch: ImageBatch, slot: int) -> Tensor:
            own, score = pairs(batch, slot), partial(self.critic, classes=batch["classes"], fade=fade)
            loss = self.loss.critic(score, own.real, own.fake.detach(), step.index)
            if guide is not None:
                guided = guide.critic_loss(own.real_features, [features.detach() for features in own.fake_features])
                self.log("guide_loss", guided)
                loss = loss + guided
            return loss

        def generator_loss(batch: ImageBatch, slot: int) -> Tensor:
            own = pairs(batch, slot)
            loss = self.loss.generator(self.critic(own.fake, batch["classes"], fade))
            if own.reconstruction_loss is not None:
                self.log("reconstruction_loss", own.reconstruction_loss)
                loss = loss + own.reconstruction_loss
            return loss if guide is None else loss + guide.generator_loss(own.fake_features)

        self._turn(step, "critic", critic_loss)
        self._turn(step, "generator", generator_loss)

    def pairs(self, images: Tensor, classes: Tensor, guide: Guide | None) -> Pairs:
        generator, loss = self.generator, None
        codes = generator.from_latents(self._latents(len(classes)), classes)
        if self.reconstruction is not None and generator.mixture is not None:
            codes, is_redrawn = self.reconstruction.codes(generator.mixture.encode(thumbnails(images)), codes)
        real, fake = faded(images, generator.fade), generator.draw(generator.with_classes(codes, classes)).float()
        features = ([], []) if guide is None else guide.see(real, fake)
        if self.reconstruction is not None:
            gaps = [] if guide is None else guide.gaps(*features)
            loss = self.reconstruction.loss(real, fake, is_redrawn, gaps, generator.fade)
        return Pairs(self._augmented(real), self._augmented(fake), *features, loss)

    def critic_loss(self, batch: ImageBatch, step: int) -> Tensor:
        with torch.no_grad():
            real, fake = self._augmented(faded(batch["images"], batch["fade"])), self._fake(batch)
        return self.loss.critic(partial(self.critic, classes=batch["classes"], fade=batch["fade"]), real, fake, step)

    def generator_loss(self, batch: ImageBatch) -> Tensor:
        return self.loss.generator(self.critic(self._fake(batch), batch["classes"], batch["fade"]))

    def _fake(self, batch: ImageBatch) -> Tensor:
        return self._augmented(self.generator(self._latents(len(batch["classes"])), batch["classes"]).float())

    def _latents(self, count: int) -> Tensor:
        return torch.randn(count, self.generator.latent_size, device=self.device)

    def _augmented(self, images: Tensor) -> Tensor:
        for change in self.augmentations:
            images = change(images).float()  # under autocast it may have narrowed
        return images

    def validation_step(self, batch: dict[str, Tensor], slot: int) -> None:
        fake = evaluation.generated(self.network, batch["classes"], batch["real"].shape[-1], slot)
        sets = {"real": batch["real"], "model": fake, "other": batch["other"]}
        self._patches.append([patches_of(images, name, slot) for name, images in sets.items()])

    def on_validation_epoch_end(self) -> None:
        real, fake, other = zip(*gather(self._patches), strict=True)
        self._patches = []
        self.log("val/SWD", mean_distance(real, fake), prog_bar=True)
        self.log("val/SWD_floor", mean_distance(real, other))
        if self.trainer.is_global_zero and not self.trainer.sanity_checking:
            sheet = grid(self.network.sample(_GRID_PICTURES), tile=viewing_size(max(self.network.channels)))
            file = album.add_grid(Path(self.trainer.default_root_dir), sheet, self.tick, self.network.resolution)
            log.info("  %s", short(file))

    def evaluate(self, data: Images, is_training_data: bool, folder: Path) -> dict[str, Any]:
        return evaluation.evaluate(self.network, data, folder)

    def view(self, data: Images) -> list[views.Section]:
        latest = {size: (tick, file) for tick, size, file in album.grids(Path(self.trainer.default_root_dir))}
        pngs = [(f"{size} px, after {tick:,} images", album.as_png(file)) for size, (tick, file) in latest.items()]
        return [views.pictures("Samples by stage", pngs, "The averaged generator, from the same latents.")] * bool(pngs)

    def showcase(self, data: Images, run: str) -> str:
        animation = Path(run, album.FOLDER, album.ANIMATION)
        lines = [f"The budget ended {data.early_end()}."] * bool(data.early_end())
        lines += [f"How it grew: {animation}"] * animation.exists()
        return "\n".join(
            [*lines, "For new pictures:", f"  {command('sample', run, '--count', 64, '--out', 'grid.png')}"]
        )
