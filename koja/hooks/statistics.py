"""A Lightning callback that logs how chosen layers' activations look in training."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer

from koja.hooks.activations import Call
from koja.hooks.hook import Detector
from koja.hooks.layers import find_layer
from koja.hooks.registry import Hooks

log = logging.getLogger(__name__)


class ActivationStatistics(Callback):
    """Logs `activations/LAYER/mean`, `std`, `max` (absolute) and `zeros` (a share). Padding is counted in.

    Args:
        layers: Of the LightningModule, as in `network.blocks.0`.
    """

    def __init__(self, layers: str | int | Sequence[str | int]) -> None:
        self.layers = [layers] if isinstance(layers, str | int) else list(layers)
        self._hooks: Hooks | None = None

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self._reporters = [_Reporter(find_layer(module, layer)[0], module) for layer in self.layers]

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        # For one step at a time, so that neither validation nor a copy of the module carries them.
        self._hooks = Hooks(module, *self._reporters)

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        if self._hooks is not None:
            self._hooks.clear()

    on_exception = on_train_batch_end

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        for reporter in self._reporters if self._hooks is not None else ():
            if not reporter.has_reported:
                log.warning("No statistics of %s were logged: it gave no activation in training.", reporter.layer)


class _Reporter(Detector):
    def __init__(self, layer: str, module: LightningModule) -> None:
        super().__init__(layer, optional=True)
        self.module = module
        self.has_reported = False

    @torch.no_grad()
    def observe(self, call: Call) -> None:
        if (activation := self.activation(call)) is None or not activation.numel():
            return
        values, self.has_reported = activation.float(), True
        deviation, mean = torch.std_mean(values, correction=0)
        measures = {"mean": mean, "std": deviation, "max": values.abs().max(), "zeros": (values == 0).float().mean()}
        for name, value in measures.items():
            self.module.log(f"activations/{self.layer}/{name}", value, reduce_fx="max" if name == "max" else "mean")
