"""Code that says `import lightning`. With SPELLING=old it is the same code on `pytorch_lightning`, for comparison."""

import os

import torch
from ordinary import Noisy
from torch.utils.data import DataLoader

if os.environ.get("SPELLING") == "old":
    import pytorch_lightning as L
    from pytorch_lightning import callbacks
    from pytorch_lightning.callbacks import EarlyStopping
else:
    import lightning as L
    from lightning.pytorch import callbacks
    from lightning.pytorch.callbacks import EarlyStopping

MADE_ON_IMPORT = callbacks.EMAWeightAveraging(decay=0.9)


class Points(L.LightningDataModule):
    def __init__(self, records=24):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        return DataLoader(Noisy(records=self.hparams.records), 6)

    def val_dataloader(self):
        return DataLoader(Noisy(records=6), 6)


class Inner(L.LightningModule):
    def __init__(self):
        L.LightningModule.__init__(self)
        self.layer = torch.nn.Linear(4, 2)

    def forward(self, points):
        assert not self.training or self.trainer.max_epochs, "the trainer reaches nested modules"
        return self.layer(points)


class Base(L.LightningModule):
    def training_step(self, batch, batch_idx):
        return torch.nn.functional.cross_entropy(self.inner(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", self.training_step(batch, batch_idx))


class Outer(Base):
    def __init__(self, lr=0.1):
        super().__init__()
        self.save_hyperparameters()
        self.inner = Inner()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)

    def configure_callbacks(self):
        return [MADE_ON_IMPORT, Patient()]


class Patient(EarlyStopping):
    def __init__(self):
        EarlyStopping.__init__(self, "val/loss", patience=100)


class Shrinks(L.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        assert isinstance(module, L.LightningModule) and isinstance(trainer, L.Trainer)
        assert any(isinstance(callback, EarlyStopping) for callback in trainer.callbacks)
        module.inner.layer.weight.data *= 0.99
