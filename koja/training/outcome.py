"""How a start of a run ended, and the one place that tells the user and the run folder."""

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
    """"finished", "interrupted" or "failed"."""
    exit_code: int
    message: str
    """For a finished run its closing words, and otherwise the reason."""
    trace: str = ""
    is_echo: bool = False
    """True if all that went wrong here is that another rank went away."""

    @classmethod
    def of(cls, error: BaseException) -> "Outcome":
        if isinstance(error, Stopped):
            return cls("interrupted", error.exit_code, str(error))
        if isinstance(error, KojaError):
            return cls("failed", error.exit_code, str(error))
        is_gloos = isinstance(error, RuntimeError) and "gloo" in str(error) and "onnection" in str(error)
        if is_gloos or isinstance(error, LostRankError):
            return cls("failed", 1, "Lost the connection to another rank.", is_echo=True)
        return cls("failed", 1, f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error)))


def conclude(outcome: Outcome, plan: Plan, run: Run | None) -> int:
    """`run` is None if the folder was never opened; it is then left exactly as it was."""
    if outcome.status == "finished":
        if outcome.message:
            print(outcome.message, flush=True)
        return 0
    if run is not None:
        with suppress(KojaError):  # the disk may be the reason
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
