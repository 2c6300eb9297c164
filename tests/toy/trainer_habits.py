"""Modules and callbacks that run under the stock Trainer as well as under koja. Nothing in them is random."""

import os
import signal

import torch
from pytorch_lightning import Callback, LightningModule, callbacks
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import koja


def points(count, seed):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, (inputs.sum(1) > 0).long())


class EndlessPoints(koja.FromDatasets):
    def schedule(self, seed):
        return _WithoutEpochs(super().schedule(seed))


class _WithoutEpochs(koja.Schedule):
    def __init__(self, epochs):
        self.epochs = epochs

    def __getitem__(self, step):
        return self.epochs[step]

    def ticks_before(self, step):
        return self.epochs.ticks_before(step)


class Interrupter(Callback):
    """Sends this process a signal in the step that STOP_AT names, as in '2:1' for SIGTERM or '2:1 SIGKILL'."""

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        place, _, name = os.environ.get("STOP_AT", "").partition(" ")
        if place == f"{trainer.current_epoch}:{batch_idx}":
            signal.raise_signal(signal.Signals[name or "SIGTERM"])


class Plain(LightningModule):
    higher_is_better = True  # Otherwise every validation would be the best, and would take the time to save.
    has_batch_norm = False

    def __init__(self):
        super().__init__()
        self.make_layers()

    def make_layers(self):
        torch.manual_seed(0)
        # A bias before BatchNorm has only rounding errors for a gradient, which Adam would magnify.
        first = nn.Linear(4, 6, bias=not self.has_batch_norm)
        self.backbone = nn.Sequential(first, nn.BatchNorm1d(6) if self.has_batch_norm else nn.Identity(), nn.Tanh())
        self.head = nn.Linear(6, 2)

    def forward(self, inputs):
        return self.head(self.backbone(inputs))

    def loss(self, batch):
        return cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("train/loss", loss, on_step=True, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", self.loss(batch))

    def test_step(self, batch, batch_idx):
        self.log("test/records", float(len(batch[1])), reduce_fx="sum")

    def adam(self):
        return torch.optim.Adam([weight for weight in self.parameters() if weight.requires_grad], 0.05)

    def configure_optimizers(self):
        return self.adam()


# Epochs and schedulers


class Cosine(Plain):
    def configure_optimizers(self):
        optimizer = self.adam()
        return [optimizer], [lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs)]


class WarmCosine(Plain):
    def configure_optimizers(self):
        optimizer, steps = self.adam(), self.trainer.estimated_stepping_batches
        warm_up = lr_scheduler.LinearLR(optimizer, 0.1, total_iters=steps // 4)
        decay = lr_scheduler.CosineAnnealingLR(optimizer, steps - steps // 4)
        scheduler = lr_scheduler.SequentialLR(optimizer, [warm_up, decay], [steps // 4])
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class CountsEpochs(Cosine):
    """Each of Lightning's counters, and each of its epoch hooks, leaves a mark on the weights."""

    def training_step(self, batch, batch_idx):
        trainer = self.trainer
        counters = self.current_epoch + batch_idx / trainer.num_training_batches + trainer.is_last_batch
        strength = 0.01 * (counters + self.global_step / len(trainer.train_dataloader))
        return self.loss(batch) + strength * self.head.weight.square().sum()

    def on_train_epoch_start(self):
        self.backbone.requires_grad_(self.current_epoch != 1)
        self.head.bias.data += 0.1 * self.trainer.is_last_batch
        self.trainer.gradient_clip_val = 0.1 / (1 + self.current_epoch)

    def on_train_epoch_end(self):
        self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.8
        self.trainer.lr_scheduler_configs[0].scheduler.T_max += 1

    def on_train_end(self):
        self.head.weight.data *= 0.5


class PlateauByEpoch(Plain):
    monitor, interval = "val/loss", "epoch"

    def configure_optimizers(self):
        optimizer = self.adam()
        scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.7, patience=1, threshold=0.6)
        return [optimizer], [{"scheduler": scheduler, "monitor": self.monitor, "interval": self.interval}]


class PlateauByStep(PlateauByEpoch):
    monitor, interval = "train/loss_step", "step"


class SkipsTheRestOfEpochs(PlateauByStep):
    def on_train_batch_start(self, batch, batch_idx):
        self.head.bias.data[0] += 0.01 * self.trainer.fit_loop.total_batch_idx
        return -1 if batch_idx == 2 and self.current_epoch != 1 else None


class AsksToStop(Cosine):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.trainer.should_stop |= self.global_step == 3


class StopsAtAnEpochsStart(Plain):
    def on_train_epoch_start(self):
        self.trainer.should_stop = self.current_epoch == 3


class StopsAtOnce(Plain):
    def on_train_start(self):
        self.trainer.should_stop = True


class OverridesTheOptimisation(Cosine):
    """Uses each hook through which a module can take over a part of automatic optimisation."""

    def backward(self, loss):
        (2 * loss).backward()

    def on_after_backward(self):
        self.head.bias.grad += 0.01

    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        if batch_idx % 3 == 0:
            optimizer.zero_grad()

    def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
        if self.current_epoch != 1:
            self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)

    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer.step(closure=optimizer_closure)
        self.head.weight.data *= 0.99

    def lr_scheduler_step(self, scheduler, metric):
        if self.current_epoch % 2:
            scheduler.step()


class ClosureOptimiser(Plain):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), 0.05, max_iter=2, history_size=2)


class BuildsInConfigureModel(Plain):
    def make_layers(self):
        self.head = None

    def configure_model(self):
        if self.head is None:
            super().make_layers()


class HasItsOwnLoaders(Plain):
    def setup(self, stage):
        self.records = points(32, 0)

    def train_dataloader(self):
        return DataLoader(self.records, 8)

    def val_dataloader(self):
        return DataLoader(points(16, 1), 8)


class SavesItself(Plain):
    def __init__(self, width=torch.Size([6])):  # noqa: B008 (the default stands for any object among the arguments)
        super().__init__()
        self.save_hyperparameters()
        self.backbone.is_pretrained = True
        self.backbone.requires_grad_(False)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.global_step == 3:
            self.trainer.save_checkpoint(f"{self.trainer.default_root_dir}/own/early/third.ckpt")


# Manual optimisation


class Manual(Plain):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False


class TwoOptimisers(Manual):
    def training_step(self, batch, batch_idx):
        for optimizer, scheduler in zip(self.optimizers(), self.lr_schedulers(), strict=True):
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(loss := self.loss(batch))
            self.clip_gradients(optimizer, 0.5, "norm")
            optimizer.step()
            self.untoggle_optimizer(optimizer)
            if self.trainer.is_last_batch:
                scheduler.step()
        self.log("train/loss", loss, on_epoch=True)
        self.log("optimiser steps", float(self.global_step))

    def configure_optimizers(self):
        optimizers = [torch.optim.Adam(self.head.parameters(), 0.05), torch.optim.SGD(self.backbone.parameters(), 0.1)]
        return optimizers, [lr_scheduler.ExponentialLR(optimizer, 0.7) for optimizer in optimizers]


class AccumulatesWithBatchNorm(Manual):
    has_batch_norm = True

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch) / 3)
        if batch_idx == 2:
            self.optimizers().step()
            self.optimizers().zero_grad()

    def on_validation_model_zero_grad(self):
        """Keep the gradient of an epoch's last batch for the next epoch."""


class ManualClosure(Manual, ClosureOptimiser):
    def training_step(self, batch, batch_idx):
        def closure():
            self.optimizers().zero_grad()
            self.manual_backward(loss := self.loss(batch))
            return loss

        self.optimizers().step(closure=closure)


# Modules for Lightning's callbacks, and the callbacks


class Normalised(Cosine):
    has_batch_norm = True


class Pretrained(Plain):
    def __init__(self):
        super().__init__()
        self.backbone.is_pretrained = True
        self.backbone.requires_grad_(False)


class MovesItsPretrainedLayer(Pretrained):
    """Changes frozen weights without an optimiser, as a momentum teacher does."""

    def on_fit_start(self):
        self.backbone[0].weight.data[:2] = self.head.weight.data[:, :4]

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.backbone[0].weight.data *= 0.99


class ThawsForAnEpoch(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.backbone)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.backbone, optimizer, initial_denom_lr=2)
        if epoch == 2:
            self.freeze(module.backbone)


class HeadOnly(Normalised):
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.head.parameters(), 0.05)
        return [optimizer], [lr_scheduler.StepLR(optimizer, 2, 0.5)]


def backbone_finetuning():
    return callbacks.BackboneFinetuning(1, verbose=True)


def swa():
    return callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=3, annealing_epochs=2)


def swa_from_a_share():
    return callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=0.6, annealing_strategy="linear")


def ema_by_step():
    return callbacks.EMAWeightAveraging(decay=0.8, update_every_n_steps=2, update_starting_at_step=3)


def ema_by_epoch():
    return callbacks.EMAWeightAveraging(decay=0.8, update_every_n_steps=0, update_starting_at_epoch=1)


def lottery_ticket():
    return callbacks.ModelPruning("l1_unstructured", amount=0.1, verbose=1)


def local_pruning_with_masks():
    return callbacks.ModelPruning(
        "ln_structured",
        parameter_names=["weight"],
        amount=lambda epoch: 0.2 if epoch in (0, 3) else 0,
        use_global_unstructured=False,
        use_lottery_ticket_hypothesis=False,
        make_pruning_permanent=False,
        pruning_dim=1,
        pruning_norm=2,
    )


def pruning_after_validation():
    return callbacks.ModelPruning(
        "l1_unstructured",
        amount=0.1,
        use_lottery_ticket_hypothesis=lambda epoch: epoch in (2, 3),
        prune_on_train_epoch_end=False,
    )


def stop_on_validation():
    return callbacks.EarlyStopping("val/loss", min_delta=10, patience=3)


def stop_on_training():
    return callbacks.EarlyStopping("train/loss_epoch", min_delta=10, patience=3)


def rate_monitor():
    return callbacks.LearningRateMonitor(log_momentum=True)


def throughput_monitor():
    return callbacks.ThroughputMonitor(lambda batch: len(batch[0]), window_size=2)


def spike_detection():
    return callbacks.SpikeDetection(window=8, warmup=0, rtol=None, atol=0.5)


class Spikes(Plain):
    """Its loss falls so that a spike shows only against the mean of steps from before an interruption."""

    def training_step(self, batch, batch_idx):
        return 0 * self.loss(batch) + {5: 2.0, 6: 2.0, 7: 2.1}.get(self.global_step, 3.0)


def shrink_at_epoch_end():
    return callbacks.LambdaCallback(on_train_epoch_end=lambda trainer, module: module.head.weight.data.mul_(0.9))


class PredictionWriter(callbacks.BasePredictionWriter):
    pass


class Watched(Cosine):
    """Has those of Lightning's callbacks that only watch."""

    def configure_callbacks(self):
        watchers = rate_monitor(), throughput_monitor(), callbacks.DeviceStatsMonitor(), PredictionWriter()
        return [*watchers, callbacks.ModelSummary(max_depth=2), callbacks.RichModelSummary()]


def shipped(name):
    arguments = {"GradientAccumulationScheduler": [{0: 2}], "OnExceptionCheckpoint": ["."]}
    return getattr(callbacks, name)(*arguments.get(name, []))


class BringsACallback(Plain):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def configure_callbacks(self):
        return shipped(self.name)


# The Trainer's settings


class ChangesTheTrainer(Plain):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def on_train_batch_end(self, outputs, batch, batch_idx):
        setattr(self.trainer, self.name, 2)


class ReportsItsSettings(Plain):
    def __init__(self, width=6):
        super().__init__()
        self.save_hyperparameters()
        self.sanity_batches = 0

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log("benchmark", torch.backends.cudnn.benchmark)
        self.log("detect_anomaly", torch.is_anomaly_enabled())
        self.log("deterministic", torch.are_deterministic_algorithms_enabled())
        self.log("limit_predict_batches", self.trainer.limit_predict_batches)
        self.log("sanity batches", self.sanity_batches)

    def validation_step(self, batch, batch_idx):
        self.sanity_batches += self.trainer.sanity_checking
        self.log("val/records", len(batch[1]), reduce_fx="sum")


class LogsInATest(Callback):
    def on_test_epoch_end(self, trainer, module):
        self.log("test/inference_mode", torch.is_inference_mode_enabled())
