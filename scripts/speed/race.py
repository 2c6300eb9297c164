"""A callback that times a real run in laps, each beside bare loops over the same steps."""

import json
import operator
import os
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer

from koja.data.loader import TrainingSteps
from koja.data.step import Step
from scripts.speed.bare import BareLoop

_WARM_STEPS = 3


class Race(Callback):
    """Writes the laps' seconds to `file`, and ends the process. The first lap only warms up.

    Whoever meets a batch's shape first pays for choosing its kernels. So a lap has two halves: the run goes first in
    one, and its rivals in the other.

    Args:
        rivals: "bare", or any of `bare.TWEAKS`.
        baton: A file to make once a lap. The run then rests until someone removes it.
    """

    def __init__(
        self, file: str, laps: int, steps_per_lap: int, rivals: Sequence[str] = (), baton: str | None = None
    ) -> None:
        self.file, self.laps, self.half, self.rivals = Path(file), laps, steps_per_lap // 2, rivals
        self.baton = Path(baton) if baton else None
        self.halves: dict[str, list[float]] = defaultdict(list)
        self.waiting_shares: list[float] = []
        self.loops: dict[str, BareLoop] = {}
        self.started: float | None = None
        self.first_step_at: float | None = None
        self.waited = 0.0

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: Step, batch_idx: int) -> None:
        self.first_step_at = self.first_step_at or time.time()
        self.waited += batch.waited_seconds
        if batch.index < _WARM_STEPS or (batch.index - _WARM_STEPS) % self.half:
            return
        if self.started is not None:
            self.halves["koja"].append(_now(module) - self.started)
        if len(self.halves["koja"]) % 2:
            self.waiting_shares.append(self.waited / self.halves["koja"][-1])  # of records that no rival has touched
            self._rest(trainer)
            for first in (batch.index - self.half, batch.index) if self.rivals else ():
                self._run_rivals(module, _loaded(trainer, range(first, first + self.half)))
        if len(self.halves["koja"]) == 2 * (self.laps + 1):
            self._finish(trainer)
        self.started, self.waited = _now(module), 0.0

    def _rest(self, trainer: Trainer) -> None:
        if self.baton and trainer.is_global_zero:
            self.baton.touch()
            while self.baton.exists():
                time.sleep(0.02)
        trainer.strategy.barrier()

    def _run_rivals(self, module: LightningModule, steps: list[Step]) -> None:
        mode = torch.get_deterministic_debug_mode()
        torch.set_deterministic_debug_mode(0)
        self.loops = self.loops or {name: BareLoop(module, None if name == "bare" else name) for name in self.rivals}
        for name, loop in self.loops.items():
            loop.catch_up()
            self.halves[name].append(_timed(loop.train, steps, module))
        torch.set_deterministic_debug_mode(mode)

    def _finish(self, trainer: Trainer) -> None:
        if trainer.is_global_zero:
            laps = {name: [*map(operator.add, own[::2], own[1::2])] for name, own in self.halves.items()}
            seconds = {name: own[1:] for name, own in laps.items()}
            warming = {name: own[0] for name, own in laps.items()}
            self.file.write_text(json.dumps([seconds, warming, self.first_step_at, self.waiting_shares[1:]]))
        trainer.strategy.barrier()
        os._exit(0)  # saving and exporting would take longer than the race


def _loaded(trainer: Trainer, numbers: range) -> list[Step]:
    data: Any = trainer.datamodule  # type: ignore[attr-defined]
    steps = [*map(TrainingSteps(data, data.schedule(data.seed), data.seed, data.budget_steps).__getitem__, numbers)]
    device = trainer.strategy.root_device
    for step in steps:
        step.share = [own._replace(batch=data.transfer_batch_to_device(own.batch, device, 0)) for own in step.share]
    return steps


def _timed(train: Callable[[list[Step]], None], steps: list[Step], module: LightningModule) -> float:
    started = _now(module)
    train(steps)
    return _now(module) - started


def _now(module: LightningModule) -> float:
    if module.device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()
