"""Modules that replace layers, keep references to live state, or change their data. Nothing in them is random."""

import copy

import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from toy.trainer_habits import Plain


class TrainsALooseTensor(Plain):
    def __init__(self):
        super().__init__()
        self.log_scale = torch.zeros(1, requires_grad=True)

    def loss(self, batch):
        return cross_entropy(self(batch[0]) * self.log_scale.exp(), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam([*self.parameters(), self.log_scale], 0.05)


class ResetsItsHead(Plain):
    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.head = nn.Linear(6, 2)
            for weight in self.head.parameters():
                nn.init.constant_(weight, 0.1)
            self.optimizers().add_param_group({"params": self.head.parameters()})


class SwapsLayersWithoutWeights(Plain):
    def __init__(self):
        super().__init__()
        self.criterion = nn.CrossEntropyLoss()

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.criterion = nn.CrossEntropyLoss(label_smoothing=0.3)
            self.backbone[1] = nn.LeakyReLU(0.2)

    def loss(self, batch):
        return self.criterion(self(batch[0]), batch[1])


class CopiesItsTeacher(Plain):
    has_batch_norm = True

    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.backbone).requires_grad_(False)

    def on_train_epoch_end(self):
        self.teacher = copy.deepcopy(self.backbone).requires_grad_(False).eval()

    def loss(self, batch):
        return super().loss(batch) + mse_loss(self.backbone(batch[0]), self.teacher(batch[0]))


class PerturbsItsInputs(Plain):
    def training_step(self, batch, batch_idx):
        inputs = batch[0].clone().requires_grad_()
        self.loss((inputs, batch[1])).backward()
        return self.loss((batch[0] + 0.1 * inputs.grad.sign(), batch[1]))


class EvaluatesWithinAStep(Plain):
    has_batch_norm = True

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch) + self.eval().loss(batch)
        self.train()
        return loss


class KeepsTheGroupsAndTheWeights(Plain):
    average = None

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)
        self.groups = optimizer.param_groups
        return optimizer

    def on_train_batch_end(self, *_):
        self.groups[0]["lr"] *= 0.9
        if self.average is None:
            self.live, self.average = [*self.state_dict().values()], copy.deepcopy(self)
        torch._foreach_lerp_([*self.average.state_dict().values()], self.live, 0.3)

    def on_train_end(self):
        average = self.average.state_dict()
        del self.average
        self.load_state_dict(average)

    def __setattr__(self, name, value):
        """Keep the average out of the module's own layers."""
        (object if name == "average" else Plain).__setattr__(self, name, value)


class Lookahead(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner, self.param_groups, self.steps = inner, inner.param_groups, 0
        self.slow = [weight.detach().clone() for weight in self.param_groups[0]["params"]]

    def step(self, closure=None):
        loss = self.inner.step(closure)
        self.steps += 1
        if self.steps % 5 == 0:
            for weight, slow in zip(self.param_groups[0]["params"], self.slow, strict=True):
                weight.data.copy_(slow.lerp_(weight.data, 0.5))
        return loss


class LooksAhead(Plain):
    def configure_optimizers(self):
        optimizer = Lookahead(torch.optim.Adam(self.parameters(), 0.05))
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)]


class ChangesItsData(Plain):
    """It relabels in place, sets a value that was absent, and changes a dict, each from another kind of hook."""

    @property
    def dataset(self):
        return self.trainer.train_dataloader.dataset

    def on_train_epoch_start(self):
        self.dataset.tensors[1][self.current_epoch] = 0
        if self.current_epoch == 0:
            self.dataset.options = {"scale": 1.0}

    def on_validation_epoch_end(self):
        self.dataset.shift = torch.full((4,), 0.1) + getattr(self.dataset, "shift", 0)

    def on_train_batch_end(self, *_):
        self.dataset.options["scale"] *= 0.98

    def training_step(self, batch, batch_idx):
        inputs = batch[0] * self.dataset.options["scale"] + getattr(self.dataset, "shift", 0)
        return self.loss((inputs, batch[1]))


class HooksAWeight(Plain):
    def on_train_epoch_start(self):
        self.head.weight.register_hook(torch.zeros_like)


class WidensItsHead(Plain):
    def on_train_epoch_start(self):
        self.head = nn.Linear(6, 3)


class SwapsATransform(Plain):
    def on_train_epoch_start(self):
        self.trainer.train_dataloader.dataset.transform = lambda record: record
