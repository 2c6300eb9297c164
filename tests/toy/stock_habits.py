"""Modules and callbacks as they are written for stock Lightning."""

import os
import random
import signal

import torch
from pytorch_lightning import Callback, LightningModule
from torch import nn


class Kills(Callback):
    def on_train_batch_start(self, trainer, *_):
        if str(trainer.global_step) == os.environ.get("KILL_AT"):
            os.kill(os.getpid(), signal.SIGKILL)


class WritesEachStep(Callback):
    def on_train_batch_end(self, trainer, module, *_):
        module.logger.experiment.add_scalar("own", 1.0, trainer.global_step)


class DrawsEverywhere(LightningModule):
    """Every hook in which koja seeds the generators leaves a random trace in the weights."""

    def __init__(self, lr):
        super().__init__()
        self.lr = lr
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 2))
        self.register_buffer("drawn", torch.zeros(()))

    def draw(self, *_):
        self.drawn += random.random() + torch.rand(())

    on_fit_start = on_train_start = on_train_epoch_start = on_train_batch_start = on_after_backward = draw
    on_train_batch_end = on_train_epoch_end = on_train_end = on_validation_start = on_validation_epoch_end = draw

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] + 0.1 * torch.randn_like(batch[0]), batch[1]

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", self.training_step(batch, batch_idx) * torch.rand(()))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.lr)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val/loss"}}


class DiffersUnderKoja(DrawsEverywhere):
    def on_train_end(self):
        self.net[2].bias.data += 0.001 * type(self.trainer).__module__.startswith("koja")


class ReadsItsBatch(DrawsEverywhere):
    def on_train_batch_start(self, batch, batch_idx):
        self.drawn += batch[0].sum() + torch.rand(())


class ReadsTheStep(DrawsEverywhere):
    def on_train_batch_start(self, batch, batch_idx):
        self.drawn += batch.progress
