"""A LightningModule with AdamW, whose learning rate follows the budget."""

import math
from typing import Any

import torch
from pytorch_lightning import LightningModule
from pytorch_lightning.plugins import Precision

from koja.data.step import Step
from koja.errors import InputError, check_number, suggest


def warmup_cosine(progress: float, warmup: float) -> float:
    """Rise from 0 to 1 over the first `warmup` share of the budget, and then fall to 0 along a cosine."""
    if progress < warmup:
        return progress / warmup
    return 0.5 * (1 + math.cos(math.pi * (progress - warmup) / (1 - warmup)))


def warmup_linear(progress: float, warmup: float) -> float:
    return progress / warmup if progress < warmup else (1 - progress) / (1 - warmup)


def set_learning_rate(optimizer: torch.optim.Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate * group.get("lr_scale", 1)


_DECAYS = {"cosine": warmup_cosine, "linear": warmup_linear}


class ScheduledAdamW(LightningModule):
    """Trains with AdamW. The learning rate rises to `lr` over the first `warmup` share of the budget, then decays."""

    def __init__(
        self, *, lr: float, warmup: float = 0.05, weight_decay: float = 0.01, beta2: float = 0.98, decay: str = "cosine"
    ) -> None:
        super().__init__()
        check_number("model.warmup", warmup, at_least=0, below=1)
        check_number("model.weight_decay", weight_decay, at_least=0)
        check_number("model.beta2", beta2, at_least=0, below=1)
        if decay not in _DECAYS:
            raise InputError(f"There is no model.decay={decay}.{suggest(decay, _DECAYS)}")
        self.lr = lr
        self.warmup = warmup
        self.weight_decay = weight_decay
        self.beta2 = beta2
        self.decay = decay

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Return the parameter groups. A group may have an `lr_scale`, which multiplies its learning rate."""
        return [{"params": [parameter for parameter in self.parameters() if parameter.requires_grad]}]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # Under float16 a fused optimiser unscales the gradients itself, too late for clipping.
        fused = not (self.trainer.gradient_clip_val and self.trainer.precision == "16-mixed")
        groups = self.parameter_groups()
        return torch.optim.AdamW(groups, self.lr, (0.9, self.beta2), weight_decay=self.weight_decay, fused=fused)

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: Any = None
    ) -> None:
        """Clip the gradients. Lightning's method refuses a fused optimiser even under bfloat16, which is not scaled."""
        Precision().clip_gradients(optimizer, gradient_clip_val or 0, gradient_clip_algorithm or "norm")  # type: ignore[arg-type]

    def on_train_batch_start(self, batch: Step, batch_idx: int) -> None:
        self.step = batch
        rate = self.lr * _DECAYS[self.decay](batch.progress, self.warmup)
        set_learning_rate(self.trainer.optimizers[0], rate)
        self.log("lr", rate)


def require_float32_weights(module: LightningModule) -> None:
    if (precision := module.trainer.precision) != "32-true" and not precision.endswith("-mixed"):
        raise InputError(
            f"This model keeps float32 weights. Use trainer.precision=32-true or bf16-mixed, not {precision}."
        )
