"""The resume contract: whatever happens to a run on the way, it ends with the unbroken run's bytes."""

import os
import shutil
import signal
import sys
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file

from koja.config.compose import Request
from koja.runs import checkpoint_format, checkpoints
from koja.runs.folder import WEIGHTS, Run
from koja.runs.model import load_with_blueprint, split_state
from koja.runs.trust import foreign_packages
from koja.testing.process import Process
from koja.training.callbacks.pretrained import frozen_weights

_SAVES_PER_RUN = 12


class ContractError(AssertionError):
    pass


def tiny_presets() -> list[str]:
    """The names of koja's own `experiment=*_tiny`."""
    return [name for name in Request().options("experiment") if name.endswith("_tiny")]


def check_contract(
    overrides: Sequence[str], folder: str | os.PathLike[str], *, config_dir: str | os.PathLike[str] | None = None
) -> None:
    """Run every check of `Contract`, and raise `ContractError` at the first that fails."""
    contract = Contract(overrides, folder, config_dir=config_dir)
    contract.check_resume()
    contract.check_workers()
    contract.check_ranks()
    contract.check_export()


class Contract:
    """Trains a config several times in `folder`. It should take a few seconds, and have at least twenty steps."""

    def __init__(
        self,
        overrides: Sequence[str],
        folder: str | os.PathLike[str],
        *,
        config_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        self.folder = Path(folder).absolute()
        self.config_dir = None if config_dir is None else Path(config_dir).absolute()
        flags = [] if self.config_dir is None else ["--config-dir", str(self.config_dir)]
        self.command = ["train", *flags, *overrides, "logger.every_ticks=1"]

    @cached_property
    def unbroken(self) -> Run:
        return self._train("unbroken")

    def check_resume(self) -> None:
        """Two SIGKILLs and a SIGTERM change neither the weights nor the metrics."""
        for share, number in ((0.3, signal.SIGKILL), (0.5, signal.SIGTERM), (0.75, signal.SIGKILL)):
            self._interrupt("resumed", share, number)
        resumed = self._train("resumed", self._frequent_saves(), fresh=True)
        self._require_resumed(resumed)
        advice = "Look for an unkeyed generator, or for state that is in no state_dict."
        _compare(self.unbroken, resumed, "Killed and resumed", advice)

    def check_workers(self) -> None:
        """Loader workers, and how often the run validates, logs and saves, do not change the weights."""
        ticks = self.unbroken.summary()["ticks"]
        cadences = f"validation.every_ticks={ticks // 3 + 1}", f"logger.every_ticks={ticks // 4 + 1}"
        workers = 0 if self.unbroken.config()["data"].get("num_workers") else 2
        other = self._train("workers", f"++data.num_workers={workers}", *cadences)
        advice = "`load` must depend only on its indices and the global generators, and validation must change nothing."
        _compare(self.unbroken, other, f"With {workers} workers and other intervals", advice, metrics=False)

    def check_ranks(self) -> None:
        """Under `bitwise`, three ranks, then two, then one end as one process throughout does."""
        single = self._train("one-rank", "bitwise=true", "trainer.devices=1")
        self._interrupt("ranks", 0.35, signal.SIGKILL, "bitwise=true", "trainer.devices=3")
        self._interrupt("ranks", 0.7, signal.SIGTERM, "bitwise=true", "trainer.devices=2")
        self._require_resumed(mixed := self._train("ranks", "bitwise=true", "trainer.devices=1"))
        advice = "Something depends on the rank, or passes from one micro-batch to the next."
        _compare(single, mixed, "On 3, 2 and 1 ranks", advice, metrics=False)
        _compare(
            single, self._train("three-ranks", "bitwise=true", "trainer.devices=3"), "On 3 ranks", advice, metrics=False
        )

    def check_export(self) -> None:
        """`model/` loads on its own, and holds the last checkpoint's weights."""
        alone = shutil.copytree(self.unbroken.model, self.folder / "model-alone", dirs_exist_ok=True)
        with mock.patch.object(sys, "path", list(sys.path)):
            Request(config_dir=self.config_dir).make_recipe_importable()
            network, _ = load_with_blueprint(alone, foreign_packages(self.unbroken.config()))
        last = checkpoint_format.weights(checkpoint_format.read(max(checkpoints.by_tick(self.unbroken).values())))
        last |= frozen_weights(network)  # which checkpoints leave out
        for name, weight in split_state(network)[0].items():
            trained = last.get(f"network.{name}", last.get(name))
            if trained is None or not torch.equal(weight, trained.to(weight.dtype)):
                raise ContractError(f"The exported {name} is not the last checkpoint's.")

    def _frequent_saves(self) -> str:
        return f"checkpoint.every_ticks={self.unbroken.summary()['ticks'] // _SAVES_PER_RUN + 1}"

    def _train(self, name: str, *overrides: str, fresh: bool = False) -> Run:
        with Process([*self.command, *overrides, f"run_dir={self.folder / name}"], fresh=fresh) as process:
            result = process.wait(timeout=600)
        if result.code:
            raise ContractError(f"`koja {' '.join(process.arguments)}` exited with {result.code}:\n{result.stderr}")
        return Run(self.folder / name)

    def _interrupt(self, name: str, share: float, number: int, *overrides: str) -> None:
        """Send a signal once `share` of the steps are logged."""
        metrics = Run(self.folder / name).metrics_file
        rows = share * self.unbroken.metrics_file.read_bytes().count(b"\n")
        command = [*self.command, *overrides, self._frequent_saves(), f"run_dir={self.folder / name}"]
        with Process(command) as process:
            if process.wait_until(lambda: metrics.exists() and metrics.read_bytes().count(b"\n") >= rows):
                process.send(number, group=True)
            result = process.wait()
        if result.code not in (0, -signal.SIGKILL if number == signal.SIGKILL else 128 + number):
            raise ContractError(f"`koja {' '.join(command)}` exited with {result.code}:\n{result.stderr}")

    @staticmethod
    def _require_resumed(run: Run) -> None:
        summary = run.summary()
        if not any(0 < tick < summary["ticks"] for tick in summary["resumed_at"]):
            raise ContractError(
                "The run ended before it could be interrupted, so nothing was checked. Give it more steps."
            )


def _compare(expected: Run, found: Run, what: str, advice: str, *, metrics: bool = True) -> None:
    if (expected.model / WEIGHTS).read_bytes() != (found.model / WEIGHTS).read_bytes():
        first, second = load_file(expected.model / WEIGHTS), load_file(found.model / WEIGHTS)
        gaps = {name: float((first[name].double() - second[name].double()).abs().sum()) for name in first}
        raise ContractError(
            f"{what}, the run ends with other weights, most of all in {max(gaps, key=gaps.__getitem__)}. {advice}"
        )
    if metrics and (rows := expected.metrics()) != (others := found.metrics()):
        differences = (
            f"{name} at tick {row['tick']} is {other.get(name)}, not {row.get(name)}"
            for row, other in zip(rows, others, strict=False)
            for name in row | other
            if row.get(name) != other.get(name)
        )
        raise ContractError(f"{what}, the run logs other metrics: {next(differences, 'the number of rows')}. {advice}")
