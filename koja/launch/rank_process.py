"""The life of one rank, from joining the others to leaving no process behind."""

from collections.abc import Callable

from koja.config.plan import Plan
from koja.distributed.ranks import Ranks
from koja.runs.folder import Run
from koja.system.processes import end_children
from koja.system.signals import Stopped, StopSignals
from koja.training.attempt import Attempt
from koja.training.outcome import Outcome
from koja.training.spinning import giving_way
from koja.training.trainer import choose_device


def run_rank(
    plan: Plan, ranks: Ranks, signals: StopSignals, deadline: float | None, on_open: Callable[[Run], None]
) -> Outcome:
    try:
        ranks.join(on_gpu=choose_device(plan.config["trainer"], ranks).type == "cuda")
        with giving_way(plan.config["threads"]):
            outcome = Outcome("finished", 0, Attempt(plan, ranks, signals, deadline).train(on_open))
    except (Exception, Stopped, SystemExit) as error:
        outcome = Outcome.of(error)
    end_children()
    if outcome.status != "failed":  # after a failure the other ranks may never answer
        ranks.leave()
    return outcome
