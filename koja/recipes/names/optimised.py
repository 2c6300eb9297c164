"""What both stages' modules share: AdamW, with warm-up and cosine decay over the budget."""

import torch
from pytorch_lightning import LightningModule

from koja.data.learning_rate import set_learning_rate, warmup_cosine
from koja.data.step import Step
from koja.errors import check_number


class CosineAdamW(LightningModule):
    def __init__(self, *, lr: float, warmup: float = 0.05, weight_decay: float = 0.01, beta2: float = 0.98) -> None:
        super().__init__()
        check_number("model.warmup", warmup, at_least=0, below=1)
        check_number("model.weight_decay", weight_decay, at_least=0)
        check_number("model.beta2", beta2, at_least=0, below=1)
        self.lr = lr
        self.warmup = warmup
        self.weight_decay = weight_decay
        self.beta2 = beta2

    def configure_optimizers(self) -> torch.optim.Optimizer:
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        # Lightning cannot clip the gradients of a fused optimiser under mixed precision.
        fused = not (self.trainer.gradient_clip_val and "mixed" in self.trainer.precision)
        return torch.optim.AdamW(trained, self.lr, (0.9, self.beta2), weight_decay=self.weight_decay, fused=fused)

    def on_train_batch_start(self, batch: Step, batch_idx: int) -> None:
        self.step = batch
        rate = self.lr * warmup_cosine(batch.progress, self.warmup)
        set_learning_rate(self.trainer.optimizers[0], rate)
        self.log("lr", rate)
