"""How an attempt at a run ended, and the one place that tells the user and the run's folder."""

import logging
import traceback
from contextlib import suppress
from typing import NamedTuple

from koja.config.plan import Plan
from koja.errors import KojaError, LostRankError
from koja.reports.pages import refresh_run_report
from koja.runs.folder import Run
from koja.system import logs
from koja.system.signals import Stopped

log = logging.getLogger(__name__)


class Outcome(NamedTuple):
    status: str
    """One of "finished", "interrupted" and "failed"."""
    exit_code: int
    message: str
    """The text to print for a finished run, and otherwise the reason why it stopped."""
    trace: str = ""
    lost_a_rank: bool = False
    """Whether all that went wrong here is that another rank went away."""

    @classmethod
    def of(cls, error: BaseException) -> "Outcome":
        if isinstance(error, Stopped):
            return cls("interrupted", error.exit_code, str(error))
        if isinstance(error, KojaError):
            return cls("failed", error.exit_code, str(error))
        is_gloo_error = isinstance(error, RuntimeError) and "gloo" in str(error) and "onnection" in str(error)
        if is_gloo_error or isinstance(error, LostRankError):
            return cls("failed", 1, "Lost the connection to another rank.", lost_a_rank=True)
        return cls("failed", 1, f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error)))


def conclude(outcome: Outcome, plan: Plan, run: Run | None) -> int:
    """Report the outcome, and return the exit code. `run` is None if the folder was never opened, and is left alone."""
    if outcome.status == "finished":
        if outcome.message:
            print(outcome.message, flush=True)
        return 0
    if run is not None:
        with suppress(KojaError):  # A full disk may be why the run failed.
            run.lock()
            logs.write_to(run.log_file, backlog=False)
            if run.summary()["status"] == "running":
                run.update_summary(status=outcome.status, reason=outcome.message)
                refresh_run_report(run)
    if outcome.status == "interrupted":
        log.info("%s", outcome.message + (f" Resume with:\n  {plan.resume_command(run)}" if run is not None else ""))
    else:
        log.error("%s", outcome.trace.rstrip() or f"Error: {outcome.message}")
    return outcome.exit_code
