"""Code that knows nothing of koja, in the manner of lightning-hydra-template."""

import random
from pathlib import Path

import numpy as np
import torch
import torchmetrics
from pytorch_lightning import LightningDataModule, LightningModule
from torch.utils.data import DataLoader, Dataset, random_split


class Noisy(Dataset):
    def __init__(self, folder=None, records=70, own_generator=False):
        seed = 0 if folder is None else int((Path(folder) / "seed").read_text())
        self.points = torch.randn(records, 4, generator=torch.Generator().manual_seed(seed))
        self.generator = np.random.default_rng(0) if own_generator else np.random

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        point = self.points[index] + 0.1 * random.random() * torch.randn(4)
        return point * self.generator.uniform(0.9, 1.1), int(self.points[index].sum() > 0)


class NoisyModule(LightningDataModule):
    def __init__(self, data_dir=None, own_generator=False, **loading):
        super().__init__()
        self.own_generator = own_generator
        self.data_dir, self.loading = data_dir, loading or {"shuffle": True, "drop_last": True}

    def setup(self, stage):
        if not hasattr(self, "parts"):
            whole = Noisy(self.data_dir, own_generator=self.own_generator)
            self.parts = random_split(whole, [50, 13, 7])  # from the global generator

    def train_dataloader(self):
        return DataLoader(self.parts[0], **{"batch_size": 32} | self.loading)

    def val_dataloader(self):
        return DataLoader(self.parts[1], batch_size=32)

    def test_dataloader(self):
        return DataLoader(self.parts[2], batch_size=32)


class FlippingModule(NoisyModule):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return (batch[0], 1 - batch[1]) if self.trainer.training else batch


class Classifier(LightningModule):
    def __init__(self, net, optimizer, scheduler):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.net = net
        self.train_loss, self.val_acc = torchmetrics.MeanMetric(), torchmetrics.Accuracy("multiclass", num_classes=2)
        self.tested = torchmetrics.SumMetric()

    def training_step(self, batch, batch_idx):
        loss = torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.train_loss(loss)
        self.log("train/loss", self.train_loss, on_step=False, on_epoch=True, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.val_acc(self.net(batch[0]).argmax(1), batch[1])
        self.log("val/acc", self.val_acc, on_step=False, on_epoch=True)

    def test_step(self, batch, batch_idx):
        self.tested(len(batch[1]))
        self.log("test/records", self.tested)

    def configure_optimizers(self):
        optimizer = self.hparams.optimizer(params=self.trainer.model.parameters())
        scheduler = {"scheduler": self.hparams.scheduler(optimizer=optimizer), "interval": "epoch"}
        return {"optimizer": optimizer, "lr_scheduler": scheduler}
