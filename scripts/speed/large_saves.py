"""The pause and the memory of saving and loading a model of 300 million weights with AdamW."""

import json
import os
import shutil
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import psutil
import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn

from koja import cli, gather, shard_block
from koja.runs import background
from koja.system.processes import keep_freed_memory
from koja.testing import Process
from scripts.resume.systems import CONF
from scripts.resume.task import BATCH, POINTS
from scripts.running import spread

_HERE = "scripts.speed.large_saves"
_WIDTH, _LAYERS = 2048, 72
_FSDP = "trainer=fsdp", "trainer.accelerator=cpu", "trainer.precision=32-true", "trainer.devices=4"


class Large(LightningModule):
    def __init__(self, width: int, layers: int, cuts_early: bool = False) -> None:
        super().__init__()
        blocks = (nn.Linear(width, width) for _ in range(layers))
        self.first, self.blocks = (
            nn.Linear(8, width),
            nn.Sequential(*(map(shard_block, blocks) if cuts_early else blocks)),
        )

    def blocks_to_shard(self) -> list[nn.Module]:
        return [*self.blocks]

    def training_step(self, records: Tensor) -> Tensor:
        return self.blocks(self.first(POINTS[records])).square().mean()

    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW(self.parameters(), 1e-5, fused=True)


class Pauses(Callback):
    """Prints the time between each two steps. It lets a save end before the next begins, as a real interval would."""

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.global_step:
            print(json.dumps(time.perf_counter() - Pauses.ended), flush=True)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        trainer.fit_loop.intervals.saver.finish_save(waits=True)  # type: ignore[attr-defined]
        Pauses.ended = time.perf_counter()

    ended = 0.0


def _train(run: Path, *overrides: str, **options: Any) -> Process:
    model = f"model._target_={_HERE}.Large", f"model.width={_WIDTH}", f"model.layers={_LAYERS}"
    keys = f"checkpoint.every_ticks={BATCH}", "checkpoint.keep=1", f"run_dir={run}"
    return Process(
        ["train", "--config-dir", CONF, "data=points", "model=regressor", *model, *keys, *overrides], **options
    )


def _in_the_foreground(arguments: list[str]) -> int:
    """Save, and keep freed memory, as koja 0.1 did."""
    with (
        patch.object(background, "free_bytes", lambda: 0),
        patch("koja.training.sequencer.return_freed_memory", keep_freed_memory),
    ):
        return cli.main(arguments)


def pause_of_a_save(work: Path) -> None:
    pauses = {}
    for name, main in (("foreground", _in_the_foreground), ("background", cli.main)):
        keys = f"max_ticks={5 * BATCH}", f"data.micro_batch_size={BATCH}", "threads=2"
        with _train(work, *keys, f"+callbacks.pauses._target_={_HERE}.Pauses", main=main) as process:
            if (result := process.wait(900)).code:
                sys.exit(result.stderr)
        first, *pauses[name] = map(json.loads, result.stdout.split())
        print(
            f"In the {name}, the first save pauses for {first:.1f} s, and later ones for {spread(pauses[name], ' s')}."
        )
        shutil.rmtree(work)
    print(f"The pause is {median(pauses['background']) / median(pauses['foreground']):.2f}× as long.")


def memory_of_sharded_saves(work: Path) -> None:
    """Each run takes two steps with a save after each, is stopped, and then loads, steps and saves again.

    The model is half as large, because four ranks that each load a whole checkpoint would need over 20 GB.
    """
    idle = _peak(_train(work, *_FSDP, "model.width=8", "model.layers=1", f"max_ticks={BATCH}"))
    peaks = {}
    for name, main in (("whole", _in_the_foreground), ("sharded", cli.main)):
        shutil.rmtree(work)
        keys = (
            *_FSDP,
            f"model.layers={_LAYERS // 2}",
            "data.micro_batch_size=6",
            f"checkpoint.sharded={name == 'sharded'}",
        )
        stops = [f"+callbacks.stop={{_target_: {_HERE}.StopAfterTwoSteps}}"]
        saving, loading = (_peak(_train(work, *keys, *stops, main=main)) - idle for _ in range(2))
        peaks[name] = max(saving, loading)
        print(f"{name}: {saving / 1e6:,.0f} MB from the start, and {loading / 1e6:,.0f} MB on resume.", flush=True)
    print(f"The peak is {peaks['sharded'] / peaks['whole']:.2f}× as high, above an idle rank's {idle / 1e6:,.0f} MB.")


def memory_of_building(work: Path) -> None:
    """Each run builds 300 million weights and stops before its first step."""
    stops = f"+callbacks.stop={{_target_: {_HERE}.PrintsThePeak}}", "data.micro_batch_size=6"
    peaks = {}
    for name, key in (
        ("idle", "model.width=8"),
        ("whole", "+model.cuts_early=false"),
        ("cut", "+model.cuts_early=true"),
    ):
        with _train(work / name, *_FSDP, *stops, key) as process:
            if not (result := process.wait(900)).stdout:
                sys.exit(result.stderr)
        peaks[name] = max(map(int, result.stdout.split()))
    whole, cut = (peaks[name] - peaks["idle"] for name in ("whole", "cut"))
    print(f"Built whole: {whole / 1e6:,.0f} MB. With koja.shard_block: {cut / 1e6:,.0f} MB, or {cut / whole:.2f}×.")


class PrintsThePeak(Callback):
    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        print(max(gather([_peak_of(os.getpid())])), flush=True)
        sys.exit(1)


class StopAfterTwoSteps(Callback):
    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.global_step % 2 == 0:
            psutil.Process().terminate()


def _peak(process: Process) -> int:
    """Return the most memory that any rank has had resident, by the kernel's own record."""
    peak = 0
    with process:
        while process.is_running():
            try:
                peak = max([peak, *(_peak_of(rank.pid) for rank in psutil.Process(process.pid).children())])
            except (OSError, psutil.Error):
                continue
            time.sleep(0.05)
        if (result := process.wait()).code not in (0, 143):
            sys.exit(result.stderr)
    return peak


def _peak_of(pid: int) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return sum(1024 * int(line.split()[1]) for line in lines if line.startswith("VmHWM"))
