"""The toy's model with habits that ordinary LightningModules have, chosen by `model._target_`."""

import signal

import torch
import torchmetrics
from torch import nn
from toy_recipe import Regressor, ToyData


class FreezesAtEpochStart(Regressor):
    def on_train_epoch_start(self):
        self.net[1].eval()


class GathersInTheStep(Regressor):
    def training_step(self, batch, batch_idx):
        self.error.update(batch["x"], self.all_gather(batch["x"]) + 1)
        self.log("error", self.error.compute())
        return super().training_step(batch, batch_idx)


class ClipsAfterBackward(Regressor):
    def on_after_backward(self):
        nn.utils.clip_grad_norm_(self.net.parameters(), 0.1)


class OneCycle(Regressor):
    def on_train_batch_start(self, batch, batch_idx):
        self.log("lr", self.trainer.optimizers[0].param_groups[0]["lr"])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.net.parameters(), self.lr)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.lr, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class HasAMaskAndExtraState(Regressor):
    def __init__(self, **options):
        super().__init__(**options)
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))
        self.steps = 0

    def on_train_batch_start(self, batch, batch_idx):
        self.steps += 1

    def get_extra_state(self):
        return {"steps": self.steps}

    def set_extra_state(self, state):
        self.steps = state["steps"]


class Ranks(Regressor):
    def __init__(self, **options):
        super().__init__(**options)
        self.auroc = torchmetrics.AUROC("binary")

    def validation_step(self, batch, batch_idx):
        self.auroc.update(batch["ids"] / 11, batch["ids"] % 3 == 0)
        self.log("val/auroc", self.auroc)


class AveragesItsOwnShare(Regressor):
    def on_validation_epoch_end(self):
        self.log("val/mine", self.global_rank)


class Renormalises(Regressor):
    def __init__(self, **options):
        super().__init__(**options)
        self.table = nn.Embedding(50, 4, max_norm=1.0)

    def losses(self, batch):
        return super().losses({**batch, "x": self.table(batch["ids"])})


class KeepsAnUnsavedBuffer(Regressor):
    def __init__(self, **options):
        super().__init__(**options)
        self.register_buffer("seen", torch.zeros(()), persistent=False)

    def losses(self, batch):
        self.seen.data += 1
        return super().losses(batch)


class GrowsInSetup(Regressor):
    def setup(self, stage):
        self.late = nn.Linear(1, 1)


class SumsALot(ToyData):
    def load(self, indices):
        batch = super().load(indices)
        return {**batch, "x": batch["x"] + torch.randn(100_000).sum() / 1000}


class IndexesAWeight(Regressor):
    def __init__(self, **options):
        super().__init__(**options)
        self.net.register_parameter("table", nn.Parameter(torch.zeros(3)))

    def losses(self, batch):
        return super().losses(batch) + (self.net.table[torch.randint(3, (400_000,))] * torch.randn(400_000)).sum()


class AddsTwoWeights(Regressor):
    """Autograd gives both the same memory as their gradient."""

    def __init__(self, **options):
        super().__init__(**options)
        self.net.first, self.net.second = (nn.Parameter(torch.zeros(4)) for _ in range(2))

    def losses(self, batch):
        return super().losses(batch | {"x": batch["x"] * (1 + self.added())})

    def added(self):
        return self.net.first[None] + self.net.second[None]


class AddsTwoCopies(AddsTwoWeights):
    def added(self):
        return (self.net.first * 1.0)[None] + (self.net.second * 1.0)[None]


class ShortCycle(Regressor):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.net.parameters(), self.lr)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 9), "interval": "step"}]


class CompilesInSetup(Regressor):
    def setup(self, stage):
        self.net = torch.compile(self.net, backend="eager")


class ForgetsToReturn(Regressor):
    def training_step(self, batch, batch_idx):
        super().training_step(batch, batch_idx)


class DeclaresItsKeys(ToyData):
    path_keys = ("lexicon",)
    keys_that_may_change = ("mirror*",)

    def __init__(self, lexicon=None, mirror_name="a", flavour="a", **options):
        super().__init__(**options)
        self.lexicon = lexicon

    def setup(self, stage):
        super().setup(stage)
        print(self.lexicon, self.run_context.seed, self.run_context.first_step)


class IgnoresSigterm(Regressor):
    def on_train_start(self):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
