"""What a run tells the world as it trains: metrics.jsonl, summary.json and the progress display. Rank 0 writes."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from pytorch_lightning import Trainer

from koja.runs.folder import Run
from koja.training.callbacks.progress import Progress, describe_metrics
from koja.training.stages import Stage

log = logging.getLogger(__name__)
_SUMMARY_SECONDS = 10
_TIMINGS = ("step_seconds", "data_wait_seconds", "saving_seconds")
_SLOW_LOADER_SHARE = 0.1


class Journal:
    def __init__(
        self,
        run: Run,
        *,
        writes: bool,
        shows_progress: bool,
        latest: Mapping[str, float | None],
        on_row: Callable[[dict[str, Any]], None] = lambda row: None,
    ) -> None:
        self._on_row = on_row
        self.run = run
        self.writes = writes
        self.latest = dict(latest)
        """The newest value of every metric."""
        self._progress = Progress() if writes and shows_progress else None
        summary = run.summary() if writes else {}
        self._seconds = {name: summary.get(name, 0.0) for name in _TIMINGS}
        self._summarised_at = time.monotonic()
        self._origin = self._summarised_at - summary.get("seconds", 0.0)

    def begin_stage(self, stage: Stage) -> None:
        if self._progress is not None:
            label = "stage 1" if stage.name == "stage1" else "stage 2" if stage.first_tick else "training"
            self._progress.begin(label, stage.first_tick, stage.tick(stage.data.position), stage.last_tick)

    def end_stage(self) -> None:
        if self._progress is not None:
            self._progress.end()

    def publish(self, trainer: Trainer, values: Mapping[str, float]) -> None:
        """For callbacks, such as early stopping."""
        trainer.callback_metrics.update({name: torch.tensor(value) for name, value in values.items()})

    def record(
        self, trainer: Trainer, tick: int, trained: dict[str, float], validated: dict[str, float], on_bar: Iterable[str]
    ) -> None:
        """Timings stay out of the row, so that metrics.jsonl is the same bytes however a run was interrupted."""
        values = trained | validated
        row = {name: value if math.isfinite(value) else None for name, value in values.items()}
        self.latest |= row
        self.publish(trainer, values)
        if not self.writes:
            return
        self.run.append_metrics({"tick": tick, **row})
        self._on_row({"tick": tick, **row})
        if self._progress is not None:
            self._progress.show({name: self.latest[name] for name in on_bar if name in self.latest})
        if validated:
            log.info(
                "Validation at tick %s: %s", f"{tick:,}", describe_metrics({name: row[name] for name in validated})
            )

    def stepped(self, waited_seconds: float, worked_seconds: float) -> None:
        self._seconds["data_wait_seconds"] += waited_seconds
        self._seconds["step_seconds"] += waited_seconds + worked_seconds

    @property
    def data_wait_share(self) -> float:
        return self._seconds["data_wait_seconds"] / (self._seconds["step_seconds"] or 1)

    def describe_waiting(self) -> str:
        advice = " More data.num_workers may shorten that." * (self.data_wait_share > _SLOW_LOADER_SHARE)
        return f"Steps spent {self.data_wait_share:.1%} of their time waiting for data.{advice}"

    def advance(self, tick: int) -> None:
        if self._progress is not None:
            self._progress.advance(tick, self.data_wait_share)
        if time.monotonic() - self._summarised_at > _SUMMARY_SECONDS:
            self.summarise(ticks=tick)

    def saved(self, tick: int, best: Mapping[str, Any] | None, seconds: float) -> None:
        self._seconds["saving_seconds"] += seconds
        self.summarise(ticks=tick, best=best)

    def summarise(self, **changes: Any) -> None:
        self._summarised_at = time.monotonic()
        if self.writes:
            self.run.update_summary(
                metrics=self.latest,
                seconds=round(self._summarised_at - self._origin, 3),
                **{name: round(seconds, 4) for name, seconds in self._seconds.items()},
                data_wait_share=round(self.data_wait_share, 4),
                **changes,
            )
