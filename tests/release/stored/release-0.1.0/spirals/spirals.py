"""A koja recipe: sort rows of numbers into classes. Make it yours from the top down."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningModule
from torch import Tensor, nn

import koja
from koja import views
from koja.data.cache import digest
from koja.data.schedule import Indices, cut

Batch = tuple[Tensor, Tensor]
HELD_OUT_SHARE = 0.1


class SpiralsData(koja.ScheduledDataModule):
    """`path` is a CSV file of numbers under a header. Its last column is the class, counted from 0."""

    def __init__(self, path: str | None = None, jitter: float = 0.02, **batching: Any) -> None:
        super().__init__(**batching)
        self.path = path
        self.jitter = jitter

    @cached_property
    def records(self) -> Batch:
        """In a fixed random order, so that the first can be held out."""
        rows = spirals() if self.path is None else read_rows(self.path)
        shuffled = torch.from_numpy(np.random.default_rng(0).permutation(rows))
        return shuffled[:, :-1].float(), shuffled[:, -1].long()

    @property
    def held_out(self) -> int:
        return round(HELD_OUT_SHARE * len(self.records[0]))

    def schedule(self, seed: int) -> koja.Schedule:
        """Which records make up each step."""
        return koja.ShuffledSchedule(len(self.records[0]) - self.held_out, self.batch_size, seed=seed)

    def load(self, indices: Indices) -> Batch:
        """One micro-batch. koja keys the global generators, so random augmentation resumes exactly."""
        features, classes = self.load_validation(self.held_out + indices)
        return features + self.jitter * torch.randn_like(features), classes

    def validation_batches(self) -> list[Indices]:
        return cut(np.arange(self.held_out), self.batch_size)

    def load_validation(self, indices: Indices) -> Batch:
        features, classes = self.records
        return features[indices], classes[indices]

    def spec(self) -> dict[str, Any]:
        """What the model needs to know of the data, as JSON values. It is stored with the weights."""
        features, classes = self.records
        return {"features": features.shape[1], "classes": int(classes.max()) + 1}

    def fingerprint(self) -> str:
        """A resumed run refuses data with another one."""
        return digest(*(part.numpy() for part in self.records))


class SpiralsModel(LightningModule):
    main_metric = "val/accuracy"
    higher_is_better = True

    def __init__(self, spec: dict[str, Any], lr: float, width: int, dropout: float) -> None:
        super().__init__()
        self.lr = lr
        self.layers = nn.Sequential(
            nn.Linear(spec["features"], width),
            nn.GELU(),
            nn.Linear(width, width),
            nn.GELU(),
            nn.Dropout(dropout),
            nn.Linear(width, spec["classes"]),
        )

    def forward(self, features: Tensor) -> Tensor:
        """[records, features] to a score for each class."""
        return self.layers(features)

    def training_step(self, batch: Batch) -> Tensor:
        features, classes = batch
        return nn.functional.cross_entropy(self(features), classes)

    def validation_step(self, batch: Batch) -> None:
        features, classes = batch
        self.log("val/accuracy", (self(features).argmax(1) == classes).float().mean(), prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.lr)

    def view(self, data: SpiralsData) -> list[views.Section]:
        """For report.html."""
        features, classes = data.load_validation(np.arange(min(8, data.held_out)))
        answers = self(features.to(self.device)).argmax(1)
        rows = zip(classes.tolist(), answers.tolist(), strict=True)
        return [views.table("Held-out records", ["Class", "Answer"], rows)]


def read_rows(path: str) -> np.ndarray:
    try:
        rows = np.loadtxt(path, delimiter=",", skiprows=1, ndmin=2, encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise koja.InputError(f"Cannot read {path}: {error}") from error
    if rows.shape[1] < 2 or not np.isfinite(rows).all() or (rows[:, -1] < 0).any() or (rows[:, -1] % 1).any():
        raise koja.InputError(f"Each row of {path} must have finite numbers, and then a class counted from 0.")
    return rows


def spirals(count: int = 1200, arms: int = 3) -> np.ndarray:
    """The data to train on without a path."""
    radii, noise = np.random.default_rng(0).random((2, count))
    classes = np.arange(count) % arms
    angles = 2 * np.pi * classes / arms + 4 * radii + noise
    return np.stack([2 * radii * np.cos(angles), 2 * radii * np.sin(angles), classes], 1)
