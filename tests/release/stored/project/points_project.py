"""A user's Lightning code, which knows nothing of koja. The stored runs of both adapters train it."""

import random
from pathlib import Path

import numpy as np
import torch
import torchmetrics
from pytorch_lightning import LightningDataModule, LightningModule
from torch.utils.data import DataLoader, Dataset, WeightedRandomSampler, random_split


class Points(Dataset):
    """Rows of three numbers and a class. Training rows are shifted by draws from all three global generators."""

    def __init__(self, folder, split):
        self.rows = torch.from_numpy(np.loadtxt(Path(folder, f"{split}.csv"), np.float32, delimiter=","))
        self.split = split

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        point = self.rows[index, :-1]
        if self.split == "train":
            point = point + torch.randint(2, point.shape) - random.randrange(2) + int(np.random.randint(2))
        return point / 8, int(self.rows[index, -1])


class PointsModule(LightningDataModule):
    def __init__(self, data_dir):
        super().__init__()
        self.data_dir = data_dir

    def setup(self, stage):
        if stage == "fit":
            self.train, self.held_out = random_split(Points(self.data_dir, "train"), [24, 6])

    def train_dataloader(self):
        sampler = WeightedRandomSampler(range(1, 25), 20)
        return DataLoader(self.train, batch_size=32, sampler=sampler, drop_last=True)

    def val_dataloader(self):
        return DataLoader(self.held_out, batch_size=32)

    def test_dataloader(self):
        return DataLoader(Points(self.data_dir, "test"), batch_size=32)


class Classifier(LightningModule):
    def __init__(self, optimizer, scheduler):
        super().__init__()
        self.make_optimizer, self.make_scheduler = optimizer, scheduler
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(3, 8, bias=False),
            torch.nn.BatchNorm1d(8),
            torch.nn.Tanh(),
            torch.nn.Dropout(0.2),
            torch.nn.Linear(8, 2),
        )
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=2)

    def forward(self, points):
        return self.layers(points)

    def training_step(self, batch, batch_idx):
        return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.accuracy(self(batch[0]).argmax(1), batch[1])
        self.log("val/accuracy", self.accuracy)
        self.log("val/loss", self.training_step(batch, batch_idx))

    def test_step(self, batch, batch_idx):
        self.log("test/loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        optimizer = self.make_optimizer(self.parameters())
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": self.make_scheduler(optimizer), "interval": "epoch"}}
