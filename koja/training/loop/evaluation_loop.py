"""The loop for validating and testing. Each batch is run once, by one rank, and a rank may have none."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from pytorch_lightning.loops import _EvaluationLoop
from pytorch_lightning.loops.utilities import _no_grad_context
from pytorch_lightning.trainer import call
from pytorch_lightning.utilities import CombinedLoader

from koja.data.step import Step
from koja.seeding import reseed
from koja.system.pulse import pulse
from koja.training.hooks import call_hook
from koja.training.step.micro_batches import MicroBatchRunner


class EvaluationLoop(_EvaluationLoop):
    def __init__(self, stock: _EvaluationLoop, runner: MicroBatchRunner) -> None:
        super().__init__(stock.trainer, stock._trainer_fn, stock._stage, False, stock.inference_mode)
        self.runner = runner
        self.around_hooks: Callable[[], AbstractContextManager[None]] = nullcontext

    def setup_data(self) -> None:
        if self._combined_loader is None:
            self._combined_loader = CombinedLoader(self._data_source.dataloader(), "sequential")
            limit = self.trainer.limit_test_batches if self.trainer.testing else 1.0  # Validation's loaders are cut.
            self._max_batches = [
                math.ceil(limit * len(loader)) if isinstance(limit, float) else min(limit, len(loader))
                for loader in self._combined_loader.flattened
            ]

    @_no_grad_context
    def run(self) -> list[dict[str, Any]]:
        """Return a list that holds the logged values, reduced over all ranks."""
        self.setup_data()
        assert self._combined_loader is not None
        trainer, metrics, seed = self.trainer, self.runner.metrics, self.runner.stage.seed
        strategy: Any = trainer.strategy
        device = trainer.lightning_module.device
        self.batch_progress.reset_on_run()
        reseed(seed, "validation start", device=device)
        with self.around_hooks(), strategy.guarding():
            self.on_run_start()
            strategy.help_other_ranks()
        for place, (loader, batches) in enumerate(zip(self._combined_loader.flattened, self.max_batches, strict=True)):
            metrics.dataloader_idx = place if self.num_dataloaders > 1 else None
            for step in loader:
                if step.index >= batches:  # A sanity check, or a limited test, runs only the first few.
                    break
                self.batch_progress.is_last_batch = step.index == batches - 1
                self._run_batch(step, metrics.dataloader_idx)
        strategy.help_other_ranks()
        metrics.dataloader_idx = None
        metrics.collect(metrics.validation)
        reseed(seed, "validation end", device=device)
        with self.around_hooks(), strategy.guarding():
            self._on_evaluation_epoch_end()
            strategy.help_other_ranks()
            metrics.collect(metrics.validation)
            self._on_evaluation_end()
            metrics.collect(metrics.validation)
            values = metrics.close(metrics.validation)
            self._on_evaluation_model_train()
        return [values]

    def _run_batch(self, step: Step, dataloader_idx: int | None) -> None:
        trainer, kind = self.trainer, "test" if self.trainer.testing else "validation"
        pulse.beat()
        with self.runner.prepared(step, step.share[0], "validation", dataloader_idx=dataloader_idx or 0) as batch:
            arguments = self._build_kwargs(step, step.index, dataloader_idx)
            self.batch_progress.increment_ready()
            call_hook(trainer, f"on_{kind}_batch_start", *arguments.values())
            step_arguments = self._build_step_args_from_hook_kwargs(arguments | {"batch": batch}, f"{kind}_step")
            output = call._call_strategy_hook(trainer, f"{kind}_step", *step_arguments)
            call_hook(trainer, f"on_{kind}_batch_end", output, *arguments.values())
            self.batch_progress.increment_completed()
