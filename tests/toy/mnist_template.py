"""A digit classifier in the shape of lightning-hydra-template's MNIST example, on small generated pictures.

It knows nothing of koja, and must stay as a user of that template would have written it.
"""

import lightning as L
import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, TensorDataset, random_split
from torchmetrics import MaxMetric, MeanMetric
from torchmetrics.classification import Accuracy

CLASSES = 10


def generated_digits(count, seed):
    """Each class is a fixed pattern under so much noise that the validation loss soon stops falling."""
    patterns = torch.randn(CLASSES, 1, 6, 6, generator=torch.Generator().manual_seed(0))
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(CLASSES, (count,), generator=generator)
    return TensorDataset(patterns[labels] + 2 * torch.randn(count, 1, 6, 6, generator=generator), labels)


class DigitsDataModule(L.LightningDataModule):
    def __init__(self, train_val_test_split=(88, 40, 16), batch_size=16, num_workers=0, pin_memory=False):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.data_train = self.data_val = self.data_test = None
        self.batch_size_per_device = batch_size

    def prepare_data(self):
        generated_digits(1, seed=1)  # This stands for the download.

    def setup(self, stage=None):
        if self.trainer is not None:
            if self.hparams.batch_size % self.trainer.world_size:
                raise RuntimeError("The batch size must be a multiple of the number of devices.")
            self.batch_size_per_device = self.hparams.batch_size // self.trainer.world_size
        if not self.data_train and not self.data_val and not self.data_test:
            self.data_train, self.data_val, self.data_test = random_split(
                ConcatDataset([generated_digits(120, seed=1), generated_digits(24, seed=2)]),
                self.hparams.train_val_test_split,
                generator=torch.Generator().manual_seed(42),
            )

    def _loader(self, dataset, shuffle):
        workers, pin_memory = self.hparams.num_workers, self.hparams.pin_memory
        return DataLoader(dataset, self.batch_size_per_device, shuffle, num_workers=workers, pin_memory=pin_memory)

    def train_dataloader(self):
        return self._loader(self.data_train, shuffle=True)

    def val_dataloader(self):
        return self._loader(self.data_val, shuffle=False)

    def test_dataloader(self):
        return self._loader(self.data_test, shuffle=False)

    def teardown(self, stage=None):
        pass

    def state_dict(self):
        return {}

    def load_state_dict(self, state_dict):
        pass


class DenseNet(nn.Module):
    def __init__(self, input_size, hidden_sizes):
        super().__init__()
        layers = []
        for inputs, outputs in zip([input_size, *hidden_sizes], hidden_sizes, strict=False):
            layers += nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), nn.ReLU()
        self.model = nn.Sequential(*layers, nn.Linear(hidden_sizes[-1], CLASSES))

    def forward(self, pictures):
        return self.model(pictures.view(pictures.size(0), -1))


class DigitsModule(L.LightningModule):
    def __init__(self, net, optimizer, scheduler, compile):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.net = net
        self.criterion = nn.CrossEntropyLoss()
        self.train_acc, self.val_acc, self.test_acc = (Accuracy("multiclass", num_classes=CLASSES) for _ in range(3))
        self.train_loss, self.val_loss, self.test_loss = MeanMetric(), MeanMetric(), MeanMetric()
        self.val_acc_best = MaxMetric()

    def forward(self, pictures):
        return self.net(pictures)

    def setup(self, stage):
        if self.hparams.compile and stage == "fit":
            self.net = torch.compile(self.net)

    def on_train_start(self):
        """Forget what the sanity check measured."""
        self.val_loss.reset()
        self.val_acc.reset()
        self.val_acc_best.reset()

    def model_step(self, batch, split, mean_loss, accuracy):
        pictures, labels = batch
        logits = self.forward(pictures)
        loss = self.criterion(logits, labels)
        mean_loss(loss)
        accuracy(logits.argmax(dim=1), labels)
        self.log(f"{split}/loss", mean_loss, on_step=False, on_epoch=True, prog_bar=True)
        self.log(f"{split}/acc", accuracy, on_step=False, on_epoch=True, prog_bar=True)
        return loss

    def training_step(self, batch, batch_idx):
        return self.model_step(batch, "train", self.train_loss, self.train_acc)

    def on_train_epoch_end(self):
        pass

    def validation_step(self, batch, batch_idx):
        self.model_step(batch, "val", self.val_loss, self.val_acc)

    def on_validation_epoch_end(self):
        self.val_acc_best(self.val_acc.compute())
        self.log("val/acc_best", self.val_acc_best.compute(), sync_dist=True, prog_bar=True)

    def test_step(self, batch, batch_idx):
        self.model_step(batch, "test", self.test_loss, self.test_acc)

    def configure_optimizers(self):
        optimizer = self.hparams.optimizer(params=self.trainer.model.parameters())
        if self.hparams.scheduler is None:
            return {"optimizer": optimizer}
        scheduler = self.hparams.scheduler(optimizer=optimizer)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "monitor": "val/loss", "interval": "epoch", "frequency": 1},
        }
