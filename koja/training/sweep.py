"""`-m`: one job after another, each a process and a run folder of its own."""

import logging
import multiprocessing
import os
import re
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from koja import logs
from koja.data.cache import digest
from koja.errors import InputError, KojaError
from koja.hints import expand, short
from koja.processes import die_with_parent
from koja.runs.folder import OUTPUTS
from koja.training.config import Request
from koja.training.launch import train
from koja.training.overrides import Override, combinations, parse_sweep
from koja.training.plan import new_dated_folder
from koja.training.signals import StopSignals

log = logging.getLogger(__name__)


def sweep(arguments: Sequence[str], config_dir: Path | None) -> int:
    jobs = [Request(overrides, config_dir) for overrides in combinations(arguments)]
    swept = [place for place, argument in enumerate(arguments) if len(parse_sweep(argument)) > 1]
    if any(jobs[0].value(key) is not None for key in ("run_dir", "resume")):
        raise InputError("A sweep's folder is hydra.sweep.dir=. Repeat the command on that folder to go on with it.")
    jobs[0].make_recipe_importable()
    recipe = jobs[0].compose()["recipe"]
    chosen = jobs[0].value("hydra.sweep.dir")
    folder = expand(str(chosen)) if chosen else short(new_dated_folder(OUTPUTS / recipe))
    signals = StopSignals(lambda number: None)
    failed = []
    for number, job in enumerate(jobs, 1):
        run_dir = folder / _folder_name([job.overrides[place] for place in swept])
        log.info("Job %d of %d: %s", number, len(jobs), run_dir)
        code = _run_in_a_process(Request([*job.overrides, Override("run_dir", str(run_dir))], config_dir), signals)
        if signals.received or code > 128:
            log.info("To go on with the sweep, repeat the command with hydra.sweep.dir=%s.", folder)
            return 128 + signals.received if signals.received else code
        if code:
            failed.append(str(run_dir))
    if failed:
        log.error("%d of %d jobs did not finish: %s", len(failed), len(jobs), ", ".join(failed))
    return 1 if failed else 0


def _folder_name(swept: list[Override]) -> str:
    """From the values, not the job's number, so that adding values to a sweep leaves the old jobs where they are."""
    name = ",".join(f"{override.key}={override.value}" for override in swept) or "job"
    safe = re.sub(r"[^\w.,=-]", "_", name)[:60]
    return name if safe == name else f"{safe}-{digest(name)[:8]}"


def _run_in_a_process(job: Request, signals: StopSignals) -> int:
    process = multiprocessing.get_context("spawn").Process(target=_job, args=(job,))
    process.start()
    # SIGTERM whatever was received: a Ctrl-C has reached the job already, and a second one would cut its save short.
    signals.defer(lambda number: os.kill(process.pid, signal.SIGTERM) if process.pid and process.is_alive() else None)
    if signals.received:
        process.terminate()
    process.join()
    return process.exitcode or 0


def _job(request: Request) -> None:
    die_with_parent()
    logs.start()
    try:
        sys.exit(train(request))
    except KojaError as error:
        log.error("Error: %s", error)
        sys.exit(error.exit_code)
