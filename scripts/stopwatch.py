"""Times a run's steps from inside, so that starting, saving and exporting are left out."""

import time
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer

from scripts.running import koja


class Stopwatch(Callback):
    def __init__(self, file: str) -> None:
        self.file = Path(file)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.started = time.perf_counter()

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.is_global_zero:
            self.file.write_text(str(time.perf_counter() - self.started))


def training_seconds(run: Path, *overrides: object) -> float:
    """Of a run without validation."""
    file = run.with_suffix(".seconds")
    watch = f"+callbacks.watch={{_target_: {__name__}.Stopwatch, file: '{file}'}}"
    quiet = "trainer.limit_val_batches=0", "trainer.enable_progress_bar=false", "checkpoint.every_seconds=null"
    koja("train", *overrides, watch, *quiet, f"run_dir={run}")
    return float(file.read_text())
