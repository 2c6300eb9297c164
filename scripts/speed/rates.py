"""Training rates: beside a bare loop, with the usual tweaks, and on two ranks."""

import os
from pathlib import Path
from statistics import median

from scripts.running import middle_half, ratios, spread
from scripts.speed.bare import TWEAKS
from scripts.speed.jobs import Jobs, Raced, take_turns

_FEW_LAPS = 9
_USUAL_PROCESS = {"GOMP_SPINCOUNT": "300000", "MALLOC_PERTURB_": "0"}
"""These are the defaults of OpenMP and glibc. When they are given, koja changes neither."""


def beside_a_bare_loop(jobs: Jobs, work: Path) -> None:
    """koja's settings of threads and memory hold for its whole process, so the loop also runs in one without them."""
    print("| Job | Step | Against the bare loop | Against it in a usual process | Waiting for data |")
    print("| --- " * 5 + "|")
    for name, job in jobs.each(work):
        here, elsewhere = (
            Raced(job, laps=jobs.laps, rivals=["bare"], env=os.environ | own, takes_turns=True)
            for own in ({}, _USUAL_PROCESS)
        )
        take_turns([here], [elsewhere])
        (seconds, _, _, waiting), usual = here.wait(), elsewhere.wait().seconds
        step = 1000 * median(seconds["koja"]) / job.steps_per_lap
        rates = (middle_half(ratios(own["bare"], seconds["koja"]), "×") for own in (seconds, usual))
        shares = middle_half([100 * share for share in waiting], "%")
        print(f"| {name} | {step:.3g} ms | {' | '.join(rates)} | {shares} |", flush=True)


def tweaks(jobs: Jobs, work: Path) -> None:
    print(f"| Job | {' | '.join(TWEAKS)} | First lap, compiled |\n{'| --- ' * (len(TWEAKS) + 2)}|")
    for name, job in jobs.each(work):
        seconds, warming, *_ = Raced(job, laps=_FEW_LAPS, rivals=["bare", *TWEAKS]).wait()
        rates = (spread(ratios(seconds["bare"], seconds[tweak]), "×") for tweak in TWEAKS)
        print(f"| {name} | {' | '.join(rates)} | {warming['compiled']:.0f} s |", flush=True)


def two_ranks(jobs: Jobs, work: Path) -> None:
    """Both ways cut the same global batch into two micro-batches. Two unrelated runs show what the cores can do."""
    print("| Job | Two ranks | Two unrelated runs at once |\n| --- | --- | --- |")
    for name, job in jobs.each(work):
        halves = "threads=1", f"data.micro_batch_size={job.half_batch}"
        runs = [Raced(job, *halves, f"trainer.devices={own}", laps=jobs.laps, takes_turns=True) for own in (1, 2, 1, 1)]
        take_turns(runs[:1], runs[1:2], runs[2:])
        alone, ranks, *unrelated = (own.wait().seconds["koja"] for own in runs)
        side_by_side = [max(both) / 2 for both in zip(*unrelated, strict=True)]
        rates = (middle_half(ratios(alone, own), "×") for own in (ranks, side_by_side))
        print(f"| {name} | {' | '.join(rates)} |", flush=True)
