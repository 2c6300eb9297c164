"""Times training under several limits on OpenMP's spinning, on an idle machine and beside a busy process."""

import os
import subprocess
import sys
from pathlib import Path
from statistics import median

from scripts.speed.jobs import Job, Jobs, Raced, take_turns

_SPIN_COUNTS = (300_000, 30_000, 10_000, 3_000, 1_000, 0)
"""The first is OpenMP's default, and the last is what `OMP_WAIT_POLICY=PASSIVE` means."""
_LAPS = 5


def by_spin_count(jobs: Jobs, work: Path) -> None:
    """Print each lap's time as a multiple of the time that OpenMP's default takes on the idle machine."""
    print(f"| Job | Machine | {' | '.join(f'{count:,}' for count in _SPIN_COUNTS)} |")
    print("| --- " * (len(_SPIN_COUNTS) + 2) + "|")
    for name, job in jobs.each(work):
        seconds = {"idle": _lap_seconds(job, is_crowded=False), "crowded": _lap_seconds(job, is_crowded=True)}
        for machine, by_count in seconds.items():
            multiples = (f"{lap / seconds['idle'][0]:.2f}×" for lap in by_count)
            print(f"| {name} | {machine} | {' | '.join(multiples)} |", flush=True)


def _lap_seconds(job: Job, *, is_crowded: bool) -> list[float]:
    """Return the median lap under each spin count. The runs take turns, so that they meet the same machine."""
    environments = (os.environ | {"GOMP_SPINCOUNT": str(count)} for count in _SPIN_COUNTS)
    runs = [Raced(job, laps=_LAPS, env=env, takes_turns=True) for env in environments]
    with subprocess.Popen([sys.executable, "-c", f"while {is_crowded}: pass"]) as neighbour:
        try:
            take_turns(*([run] for run in runs))
        finally:
            neighbour.kill()
    return [median(run.wait().seconds["koja"]) for run in runs]
