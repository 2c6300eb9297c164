"""Shows progress in ticks, as a bar on a terminal, and as plain lines elsewhere and in train.log."""

import logging
import sys
import time
from collections.abc import Mapping
from datetime import timedelta

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

log = logging.getLogger(__name__)
_BAR_SECONDS = 0.2
_LINE_SECONDS = 15


def describe_metrics(values: Mapping[str, float | None]) -> str:
    return "  ".join(f"{name} {'n/a' if value is None else f'{value:.4g}'}" for name, value in values.items())


class Progress:
    def __init__(self, label: str, first_tick: int, tick: int, last_tick: int) -> None:
        self._label, self._first_tick, self._resumed_tick, self._last_tick = label, first_tick, tick, last_tick
        self._live: Live | None = None
        self._began = self._drawn = self._printed = time.monotonic()
        self._metrics = ""
        if sys.stderr.isatty() and (console := Console(stderr=True)).is_interactive:
            self._live = Live(console=console, auto_refresh=False, redirect_stdout=False)
            self._live.start()
            console.show_cursor(True)  # A kill would otherwise leave the cursor hidden.

    def show(self, metrics: Mapping[str, float | None]) -> None:
        self._metrics = describe_metrics(metrics)

    def advance(self, tick: int, data_wait_share: float) -> None:
        now, is_last = time.monotonic(), tick >= self._last_tick
        if self._live is not None and (is_last or now - self._drawn > _BAR_SECONDS):
            self._drawn = now
            bar = ProgressBar(self._last_tick - self._first_tick, tick - self._first_tick, width=24)
            row = Table.grid(padding=(0, 1))
            row.add_row(self._label, bar, self._position(tick, data_wait_share))
            self._live.update(Group(row, Text(self._metrics, style="dim")), refresh=True)
        if is_last or now - self._printed > _LINE_SECONDS:
            self._printed = now
            level = logging.INFO if self._live is None else logging.DEBUG
            log.log(level, "%s: %s  %s", self._label, self._position(tick, data_wait_share), self._metrics)

    def end(self) -> None:
        if self._live is not None:
            self._live.stop()

    def _position(self, tick: int, data_wait_share: float) -> str:
        rate = (tick - self._resumed_tick) / max(time.monotonic() - self._began, 1e-9)
        left = timedelta(seconds=round((self._last_tick - tick) / rate)) if rate else "?"
        speed = f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"
        return f"tick {tick:,}/{self._last_tick:,}  {speed}/s  data wait {data_wait_share:.1%}  {left} left"
