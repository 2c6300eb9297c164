"""Modules and callbacks that keep state without declaring it, and that log by epoch."""

import collections
import dataclasses
import enum
import itertools
import random
import tempfile

import numpy as np
import torch
import torchmetrics
from pytorch_lightning import Callback, LightningModule
from torch import nn
from toy_recipe import ToyData, fault


class Base(LightningModule):
    """Each subclass adds its state to `scale`, so that losing any of it changes the weights."""

    def __init__(self, lr, dropout=None, extra=None):
        super().__init__()
        self.lr = lr
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 1))

    def scale(self, batch):
        return 1.0

    def training_step(self, batch, batch_idx):
        fault("step", self.global_step, self.global_rank)
        return self.scale(batch) * (self.net(batch["x"])[:, 0] - batch["y"]).square().mean()

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", (self.net(batch["x"])[:, 0] - batch["y"]).square().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)


class Phase(enum.Enum):
    EARLY, LATE = 1, 2


@dataclasses.dataclass
class Meter:
    total: float = 0.0


class Centre(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean, self.generator = torch.zeros(4), torch.Generator().manual_seed(1)
        self.register_buffer("warmth", torch.zeros(()), persistent=False)

    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
        return self.mean.sum() + torch.rand((), generator=self.generator) + self.warmth


class KeepsEverything(Base):
    calls = 0

    def __init__(self, **options):
        super().__init__(**options)
        self.centre, self.phase, self.counter = Centre(), Phase.EARLY, itertools.count()
        self.generators = {
            "numpy": np.random.default_rng(1),
            "old": np.random.RandomState(2),
            "python": random.Random(3),
        }
        self.recent, self.by_id = collections.deque(maxlen=3), collections.defaultdict(float)
        self.alias, self.array = self.recent, np.zeros(2)

    def on_train_start(self):
        """It changes the weights, the rate and the state, and keeps a copy of the first weights."""
        self.calls, self.file = 5, tempfile.TemporaryFile("w")  # noqa: SIM115
        self.net[0].weight.data *= 0.5
        self.optimizers().param_groups[0]["lr"] *= 2
        self.anchor = self.net[0].weight.detach().clone()

    def on_train_epoch_start(self):
        self.meter = Meter()
        self.centre.warmth += 0.1
        if self.current_epoch == 1:
            self.phase, self.net[1].p = Phase.LATE, 0.3
            self.net[0].bias.requires_grad_(False)
        self.net[1].train(self.current_epoch != 4)

    def scale(self, batch):
        self.file.write("a step\n")
        self.calls += 1
        self.recent.append(float(batch["y"].mean()))
        self.by_id[int(batch["ids"][0])] += 1
        self.array += 0.01
        self.meter.total += 0.1
        drawn = sum(generator.random() for generator in self.generators.values())
        counts = self.calls + next(self.counter) + sum(self.by_id.values()) + self.phase.value
        drift = (self.net[0].weight - self.anchor).square().sum()
        return (
            1
            + 0.01 * (counts + drawn + sum(self.alias) + self.array[0] + self.meter.total + self.centre(batch["x"]))
            + drift
        )


class Tallies(Callback):
    def __init__(self):
        self.steps = []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.steps.append(float(outputs["loss"]))
        module.net[2].bias.data += 0.001 * sum(self.steps)


class CountsMicroBatches(Base):
    calls = 0

    def scale(self, batch):
        self.calls += 1
        return 1 + 0.01 * self.calls


class IteratesOverRates(Base):
    def __init__(self, **options):
        super().__init__(**options)
        self.rates = itertools.cycle([1.0, 2.0, 3.0])

    def scale(self, batch):
        return next(self.rates)


class SwapsAFunction(Base):
    def on_train_epoch_start(self):
        self.shape = lambda: 1.0


class NeedsNoSwappedFunction(SwapsAFunction):
    transient_attributes = ("shape",)


class HooksALayer(Base):
    def on_train_epoch_start(self):
        self.net[0].register_forward_hook(lambda *_: None)


class GrowsALayer(Base):
    def on_train_epoch_start(self):
        self.late = nn.Linear(1, 1)


class SwapsItsOptimizer(Base):
    def on_train_epoch_start(self):
        self.trainer.optimizers = [torch.optim.SGD(self.parameters(), 0.1)]


class Curriculum(ToyData):
    noise = 0.0

    def load(self, indices):
        batch = super().load(indices)
        return batch | {"y": batch["y"] + self.noise}


class SetsTheCurriculum(Base):
    def on_train_epoch_start(self):
        self.trainer.datamodule.noise = float(self.current_epoch)


class ActsOnValidation(Base):
    beta = 1.0

    def scale(self, batch):
        return self.beta

    def on_validation_epoch_end(self):
        self.beta *= 0.9


class LogsByEpoch(Base):
    """An epoch has the ids 0 to 49, so each of these values is known."""

    def __init__(self, **options):
        super().__init__(**options)
        self.counted, self.joined = torchmetrics.SumMetric(), torchmetrics.CatMetric()
        self.highest = torchmetrics.MaxMetric()

    def on_train_start(self):
        self.log("started", 1)

    def on_train_epoch_start(self):
        self.log("epoch_started", self.current_epoch)

    def training_step(self, batch, batch_idx):
        ids = batch["ids"].float()
        self.log("id", ids.mean(), on_step=True, on_epoch=True)
        self.log("least", ids.min(), on_step=False, on_epoch=True, reduce_fx="min")
        self.counted(float(len(ids)))
        self.log("counted", self.counted, on_step=True, on_epoch=True)
        self.joined.update(ids)
        return super().training_step(batch, batch_idx)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.logger.log_metrics({"direct": batch_idx})

    def on_train_epoch_end(self):
        self.log("distinct", len(self.joined.compute().unique()))
        self.joined.reset()
        self.log("seen_by_the_hook", self.trainer.callback_metrics["id"])

    def on_train_end(self):
        self.log("ended", 1)


class ReadsItsBatch(Base):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch | {"moved": True}

    def on_train_batch_start(self, batch, batch_idx):
        assert batch["moved"] and "x" in batch and set(batch) == batch.keys() == batch.batch.keys()
        batch["y"] = torch.zeros_like(batch["y"])

    def training_step(self, batch, batch_idx):
        assert not batch["y"].any()
        return {"loss": super().training_step(batch, batch_idx), "ids": batch["ids"]}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        assert torch.equal(outputs["ids"], batch["ids"])


class ReturnsExtras(Base):
    def training_step(self, batch, batch_idx):
        return {"loss": super().training_step(batch, batch_idx), "ids": batch["ids"]}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log("returned", len(outputs["ids"]))
