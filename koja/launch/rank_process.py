"""The life of one rank, from joining the others to leaving no process behind."""

from collections.abc import Callable

from koja.config.plan import Plan
from koja.distributed.ranks import Ranks
from koja.runs.folder import Run
from koja.system.processes import end_children
from koja.system.signals import Stopped, StopSignals
from koja.training.outcome import Outcome
from koja.training.sequencer import train_segments
from koja.training.trainer import choose_device


def run_rank(
    plan: Plan, ranks: Ranks, signals: StopSignals, deadline: float | None, on_open: Callable[[Run], None]
) -> Outcome:
    try:
        ranks.join(on_gpu=choose_device(plan.config["trainer"], ranks).type == "cuda")
        outcome = Outcome("finished", 0, train_segments(plan, ranks, signals, deadline, on_open))
    except (Exception, Stopped, SystemExit) as error:
        outcome = Outcome.of(error)
    end_children()
    if outcome.status != "failed":  # After a failure, the other ranks may never answer.
        ranks.leave()
    return outcome
