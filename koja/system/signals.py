"""Signals ask for a stop; the run grants it at the next step boundary, where all ranks can agree on it."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

from koja.system.processes import STOP_SIGNALS

TIME_LIMIT_EXIT_CODE = 75
_ECHO_SECONDS = 0.02  # `timeout` and the like deliver one signal twice: to the process, and to its group


class Stopped(BaseException):
    """Leaves Lightning's loop once the checkpoint is written. Not an `Exception`, so that nothing swallows it."""

    def __init__(self, signal_number: int | None, tick: int | None = None) -> None:
        self.exit_code = TIME_LIMIT_EXIT_CODE if signal_number is None else 128 + signal_number
        cause = "trainer.max_time" if signal_number is None else signal.Signals(signal_number).name
        super().__init__(f"Stopped by {cause}{'' if tick is None else f' at tick {tick:,}'}.")


class StopSignals:
    """Until `defer` is called there is nothing to save, and a signal ends the process at once.

    Args:
        last_words: Called with the signal's number just before such an exit.
        counts_interrupts: Whether a second Ctrl-C ends the process. A supervised rank hears each one twice, from
            the terminal and from its supervisor, so it leaves the counting to the supervisor.
    """

    def __init__(self, last_words: Callable[[int], object], *, counts_interrupts: bool = True) -> None:
        self.received = 0
        self._last_words = last_words
        self._counts_interrupts = counts_interrupts
        self._on_request: Callable[[int], object] | None = None
        self._first_interrupt: float | None = None
        for number in STOP_SIGNALS:
            signal.signal(number, self._handle)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def defer(self, on_request: Callable[[int], object] = lambda number: None) -> None:
        self._on_request = on_request

    def _handle(self, number: int, frame: FrameType | None) -> None:
        insists = False
        if number == signal.SIGINT and self._counts_interrupts:
            self._first_interrupt = self._first_interrupt or time.monotonic()
            insists = time.monotonic() - self._first_interrupt > _ECHO_SECONDS
        if self._on_request is None or insists:
            try:
                self._last_words(number)
            finally:
                os._exit(128 + number)  # every write is atomic, so there is nothing to unwind
        if not self.received:
            self.received = number
            if self._first_interrupt is not None:
                with suppress(OSError):  # not through sys.stderr, which this may have interrupted
                    os.write(2, b"\nFinishing the step, then saving. Ctrl-C again stops at once.\n")
            self._on_request(number)
