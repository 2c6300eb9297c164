"""The images data module. `conf/data/images.yaml` explains its options."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, TypedDict, cast

import numpy as np
import torch
from torch import Tensor

from koja.data.module import DataReport, ScheduledDataModule
from koja.data.schedule import Indices, cut
from koja.errors import InputError, check_number
from koja.models.backbones import BackboneChoice
from koja.readers.text_files import check_encoding
from koja.recipes.images.companions import FOLDERS, LabelOptions
from koja.recipes.images.decoding import HIGHEST_MAX_PIXELS, read_colour
from koja.recipes.images.labels import spelt_alike
from koja.recipes.images.mixture import thumbnails
from koja.recipes.images.sample import sample_folder
from koja.recipes.images.schedule import RESOLUTIONS, GrowthStage, ProgressiveSchedule, Table, by_resolution
from koja.recipes.images.store import Decoding, Store, open_store
from koja.seeding import numpy_generator
from koja.system.display import expand, some_of

log = logging.getLogger(__name__)
_PIXELS_AT_ONCE = 64 * 32 * 32
_THUMBNAILS_FROM = 32  # px
_FIRST_RECORDS = 5
_SHOWN_CLASSES = 20


class ImageBatch(TypedDict):
    images: Tensor
    """float32 [pictures, 3, resolution, resolution], from -1 to 1."""
    classes: Tensor
    stage_tick: int
    """After this step."""
    fade: float


class Images(ScheduledDataModule):
    provides = "pictures of growing size"
    loads_without_sums = True
    keys_that_may_change = ("validation_images", "labels", "feature_*")

    def __init__(
        self,
        *,
        path: str | None = None,
        encoding: str | None = None,
        labels: str | None = None,
        label_column: str | None = None,
        background: str | Sequence[int] = "white",
        max_pixels: int = 128_000_000,
        max_unusable_share: float = 0.1,
        max_resolution: int = 32,
        images_per_stage: Table,
        fade_share: float = 0.5,
        flip: bool = True,
        batch_size: Table,
        micro_batch_size: Table | None = None,
        num_workers: Table = 0,
        validation_images: int = 512,
        feature_model: str | None = "facebook/dinov2-small",
        feature_images: int = 1000,
        feature_resolution: int = 224,
    ) -> None:
        if max_resolution not in RESOLUTIONS:
            raise InputError(f"data.max_resolution must be a power of two from 8 to 1024; got {max_resolution!r}.")
        check_encoding("data.encoding", encoding)
        for key, value in (("labels", labels), ("label_column", label_column)):
            if not isinstance(value, str | None):
                raise InputError(f"data.{key} must be text or null; got {value!r}.")
        check_number("data.max_pixels", max_pixels, whole=True, at_least=1, at_most=HIGHEST_MAX_PIXELS)
        check_number("data.max_unusable_share", max_unusable_share, at_least=0, at_most=1)
        check_number("data.fade_share", fade_share, at_least=0, at_most=1)
        check_number("data.validation_images", validation_images, whole=True, at_least=0)
        check_number("data.feature_images", feature_images, whole=True, at_least=4, at_most=20_000)
        check_number("data.feature_resolution", feature_resolution, whole=True, at_least=14, at_most=1024)
        self.feature_model = None if feature_model is None else BackboneChoice(feature_model, "data.feature_model")
        self.feature_images, self.feature_resolution = feature_images, feature_resolution
        sizes = [size for size in RESOLUTIONS if size <= max_resolution]
        batches = by_resolution("data.batch_size", batch_size, sizes)
        budgets = by_resolution("data.images_per_stage", images_per_stage, sizes)
        micro = batch_size if micro_batch_size is None else micro_batch_size
        self.micro_batch_sizes = by_resolution("data.micro_batch_size", micro, sizes)
        self.workers = by_resolution("data.num_workers", num_workers, sizes, at_least=0)
        super().__init__(batch_size=batches[max_resolution], micro_batch_size=self.micro_batch_sizes[max_resolution])
        self.stages = [GrowthStage(size, batches[size], budgets[size]) for size in sizes]
        self.decoding = Decoding(sizes, read_colour(background), max_pixels, encoding)
        self.label_options = LabelOptions(labels, label_column, encoding)
        self.path, self.max_unusable_share, self.max_resolution = path, max_unusable_share, max_resolution
        self.fade_share, self.flip, self.validation_images = fade_share, flip, validation_images
        self._label_problems: list[str] = []

    @cached_property
    def store(self) -> Store:
        if self.path is None:
            log.info("No data.path: using the embedded sample, generated pictures of three shapes.")
        path = sample_folder() if self.path is None else expand(self.path).absolute()
        store = open_store(path, self.decoding, self.label_options)
        store.rejects.check(self.max_unusable_share, "data.max_unusable_share")
        found = store.findings
        if self._began_without_labels() and (found.problems or found.classes is not None):
            files = some_of(found.label_files, 3)
            if found.problems or not any(found.classes or ()):
                log.warning("The run began with its folders as classes, and keeps them.")
                return open_store(path, self.decoding, self.label_options._replace(labels=FOLDERS))
            advice = f"To go on as it began, add +data.labels={FOLDERS}."
            log.warning("The run took its classes from the folders, and did not read %s. %s", files, advice)
        if found.problems:
            if self.label_options[:2] != (None, None) or "labels" in self.run_context.pins:
                raise _refusal_of(found.problems)
            self._label_problems = found.problems[:_FIRST_RECORDS]
            log.warning("No label file is read, so the model cannot be conditional. %s", " ".join(self._label_problems))
            return open_store(path, self.decoding, self.label_options._replace(labels=FOLDERS))
        if found.classes and len(store.classes) > 1 and (count := found.classes.count("")):
            log.warning("%s of the %s pictures have no label, and so no class.", f"{count:,}", f"{len(store):,}")
        if found.classes and (alike := spelt_alike(store.classes)):
            log.warning("These labels are different classes, though spelt almost alike: %s.", some_of(alike))
        return store

    @cached_property
    def classes(self) -> list[str]:
        """Amended data keeps the run's classes. A run of one class cannot be conditional, so it takes any pictures."""
        if self.run_context.spec is None:
            return self.store.classes
        kept, found = self.run_context.spec["classes"], self.store.classes
        if len(kept) == 1:
            return kept
        if new := [name for name in found if name not in kept]:
            where = f"of the class {some_of([*map(repr, new)])}" if all(new) else "outside any class, or in a lone one"
            raise InputError(
                f"{self.store.rejects.source} has pictures {where}, and the run's classes are "
                f"{some_of([*map(repr, kept)])}. To train on other classes, start a new run with init_from."
            )
        if missing := [repr(name) for name in kept if name not in found]:
            log.warning("The data no longer has any picture of the class %s.", some_of(missing))
        return kept

    @cached_property
    def labels(self) -> np.ndarray:
        """Each picture's place in `classes`."""
        places = {name: place for place, name in enumerate(self.classes)}
        return np.array([places.get(name, 0) for name in self.store.classes], np.int64)[self.store.labels]

    def require_labels(self) -> None:
        """Refuse label files that cannot be read. Only a model that learns classes needs them."""
        self.store  # noqa: B018 (opening it finds the problems)
        if self._label_problems:
            raise _refusal_of(self._label_problems)

    def _began_without_labels(self) -> bool:
        context = self.run_context
        return context.is_under_way and "labels" not in context.pins and self.label_options.labels is None

    def pins(self) -> dict[str, Any]:
        """Record that label files were read, which a run of an earlier koja did not do."""
        return {"labels": True} if self.store.findings.label_files else {}

    def schedule(self, seed: int) -> ProgressiveSchedule:
        return ProgressiveSchedule(len(self.store), self.stages, seed=seed, fade_share=self.fade_share)

    @property
    def growth(self) -> ProgressiveSchedule:
        """The run's schedule, which knows the resolution, stage tick and fade of a step."""
        return cast(ProgressiveSchedule, self.run_schedule)

    def micro_batches(self, indices: Indices, step: int) -> list[Indices]:
        return cut(indices, self.micro_batch_sizes[self.growth.place(step).resolution])

    def workers_from_step(self) -> Mapping[int, int]:
        return dict(zip(self.growth.first_steps, self.workers.values(), strict=True))

    def load(self, indices: Indices) -> ImageBatch:
        place = self.growth.place(int(indices[0, 2]))
        pixels = self.store.gather(indices[:, 0], place.resolution)
        if self.flip:
            flipped = indices[:, 1] == 1
            pixels[flipped] = pixels[flipped, :, :, ::-1]
        classes = torch.from_numpy(self.labels[indices[:, 0]])
        return ImageBatch(images=_scaled(pixels), classes=classes, stage_tick=place.stage_tick, fade=place.fade)

    def validation_batches(self) -> Sequence[Indices]:
        return self.pairs(self.validation_images)

    def pairs(self, count: int) -> list[Indices]:
        """Two sets of up to `count` pictures that share none, as two columns. Nothing is held out of training."""
        count = min(count, len(self.store) // 2)
        chosen = numpy_generator("validation").permutation(len(self.store))[: 2 * count].reshape(count, 2)
        return cut(chosen, max(1, _PIXELS_AT_ONCE // self.max_resolution**2))

    def load_validation(self, indices: Indices) -> dict[str, Tensor]:
        """At the final resolution from the start, so that a run's distances can be compared with one another."""
        real, other = (self.pictures(column, self.max_resolution) for column in indices.T)
        return {"real": real, "other": other, "classes": torch.from_numpy(self.labels[indices[:, 0]])}

    def pictures(self, indices: Indices, resolution: int) -> Tensor:
        return _scaled(self.store.gather(indices, resolution))

    def some_thumbnails(self, label: int | None, count: int) -> Tensor:
        """Choose up to `count` among the pictures of a class, or of any, and their mirror images if those train."""
        own = np.arange(len(self.store)) if label is None else np.flatnonzero(self.labels == label)
        places = numpy_generator("thumbnails").permutation(len(own) * (2 if self.flip else 1))[:count]
        images = self.pictures(np.tile(own, 2)[places], min(self.max_resolution, _THUMBNAILS_FROM))
        return thumbnails(images.flip(-1).where(torch.from_numpy(places >= len(own))[:, None, None, None], images))

    def spec(self) -> dict[str, Any]:
        return {"max_resolution": self.max_resolution, "classes": self.classes}

    def fingerprint(self) -> str:
        return self.store.fingerprint

    def name_records(self, indices: Indices) -> list[str]:
        return [repr(self.store.names[index]) for index in indices[:, 0]]

    def early_end(self) -> str | None:
        """Where the budget ends, if that is before the last resolution has faded in."""
        place = self.growth.place(self.budget_steps - 1)
        if place.resolution == self.max_resolution and place.fade == 1:
            return None
        whole = self.growth.ticks_before(self.growth.steps_in_all)
        return f"at {place.resolution} px, {place.fade:.0%} faded in; all the stages take max_ticks={whole}"

    def report(self) -> DataReport:
        store = self.store
        facts: dict[str, Any] = {"pictures": len(store)}
        objections = [*self._idle_keys(), *self._hidden_pictures()]
        if objections and not self.run_context.is_under_way:  # A run that is under way goes on as it began.
            raise InputError("\n".join(objections))
        if files := store.findings.label_files:
            facts["labels"] = some_of(files, 3)
        if len(store.classes) > 1:
            counts = Counter(store.classes[label] for label in store.labels).most_common(_SHOWN_CLASSES)
            facts[f"{len(store.classes)} classes"] = {repr(name): count for name, count in counts}
            if "" in store.classes:
                loose = np.flatnonzero(store.labels == 0)[:_FIRST_RECORDS]
                facts["outside any class"] = ", ".join(repr(store.names[index]) for index in loose)
        facts["stages"] = {
            f"{stage.resolution} px": f"{stage.steps:,} steps of {stage.batch_size}" for stage in self.stages
        }
        if (early_end := self.early_end()) is not None:
            facts["the budget ends"] = early_end
        first = [repr(name) for name in store.names[:_FIRST_RECORDS]]
        unused = [*store.findings.unused, *self._label_problems, *objections]
        return DataReport(facts, [store.rejects, *store.findings.rejects], first, unused)

    def _idle_keys(self) -> Iterator[str]:
        findings, (_, label_column, encoding) = self.store.findings, self.label_options
        if label_column is not None and not findings.columns_read:
            yield f"data.label_column={label_column} has no effect, because no table of labels is read."
        if encoding is not None and not findings.label_files and (self.path is None or expand(self.path).is_dir()):
            yield "data.encoding has no effect, because it concerns only an archive's names and label files."

    def _hidden_pictures(self) -> list[str]:
        hidden = self.store.findings.hidden_pictures
        count = sum(hidden.values())
        return [*hidden] if count > self.max_unusable_share * (count + len(self.store)) else []


def _refusal_of(problems: Sequence[str]) -> InputError:
    advice = f"To read only one file, name it in data.labels. To read none, set data.labels={FOLDERS}."
    return InputError("\n".join([*problems[:_FIRST_RECORDS], advice]))


def _scaled(pixels: np.ndarray) -> Tensor:
    return torch.from_numpy(pixels).float().div_(127.5).sub_(1)
