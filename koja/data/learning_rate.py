"""Learning rates as a function of the budget spent. They keep no state, so a resume has none to restore."""

import math

from torch.optim import Optimizer


def warmup_cosine(progress: float, warmup: float) -> float:
    """From 0 up to 1 over the first `warmup` share of the budget, then down to 0 along a cosine."""
    if progress < warmup:
        return progress / warmup
    return 0.5 * (1 + math.cos(math.pi * (progress - warmup) / (1 - warmup)))


def warmup_linear(progress: float, warmup: float) -> float:
    return progress / warmup if progress < warmup else (1 - progress) / (1 - warmup)


def set_learning_rate(optimizer: Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate * group.get("lr_scale", 1)
