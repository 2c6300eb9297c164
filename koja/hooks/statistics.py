"""A Lightning callback that logs statistics of chosen layers' activations during training."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer

from koja.hooks.activations import Call
from koja.hooks.hook import Detector
from koja.hooks.registry import Hooks, find_layer

log = logging.getLogger(__name__)


class ActivationStatistics(Callback):
    """Logs `activations/LAYER/mean`, `std`, `max` (absolute) and `zeros` (a share), with padding included.

    `layers` are named from the LightningModule down, as in `network.blocks.0`.
    """

    def __init__(self, layers: str | int | Sequence[str | int]) -> None:
        self.layers = [layers] if isinstance(layers, str | int) else list(layers)
        self._hooks: Hooks | None = None

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self._detectors = [_StatisticsDetector(find_layer(module, layer)[0], module) for layer in self.layers]

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        # The hooks are attached for one step at a time, so that neither validation nor a copy of the module has them.
        self._hooks = Hooks(module, *self._detectors)

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        if self._hooks is not None:
            self._hooks.clear()

    on_exception = on_train_batch_end

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        for detector in self._detectors if self._hooks is not None else ():
            if not detector.has_logged:
                log.warning("No statistics of %s were logged: it gave no activation in training.", detector.layer)


class _StatisticsDetector(Detector):
    def __init__(self, layer: str, module: LightningModule) -> None:
        super().__init__(layer, optional=True)
        self.module = module
        self.has_logged = False

    @torch.no_grad()
    def observe(self, call: Call) -> None:
        if (activation := self.activation(call)) is None or not activation.numel():
            return
        values, self.has_logged = activation.float(), True
        deviation, mean = torch.std_mean(values, correction=0)
        measures = {"mean": mean, "std": deviation, "max": values.abs().max(), "zeros": (values == 0).float().mean()}
        for name, value in measures.items():
            self.module.log(f"activations/{self.layer}/{name}", value, reduce_fx="max" if name == "max" else "mean")
