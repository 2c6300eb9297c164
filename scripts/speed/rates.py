"""Training rates: beside a bare loop, with the usual tweaks, and on two ranks."""

import os
from pathlib import Path
from statistics import median

from scripts.running import ratios, spread
from scripts.speed.bare import TWEAKS
from scripts.speed.jobs import Jobs, Raced

_LAPS = 15
_ROUNDS = 3
_USUAL_SPIN = {"GOMP_SPINCOUNT": "300000"}


def beside_a_bare_loop(jobs: Jobs, work: Path) -> None:
    """A process's threads all wait in one way, so the loop also runs in a second one, whose threads spin as usual."""
    print("| Job | Step | Against the bare loop | Against one that spins | Waiting for data |\n" + "| --- " * 5 + "|")
    for name, job in jobs.each(work):
        seconds = Raced(job, laps=_LAPS, rivals=["bare"]).wait().seconds
        step = 1000 * median(seconds["koja"]) / job.steps_per_lap
        waiting = [100 * share for share in ratios(seconds["waiting"], seconds["koja"])]
        spinning = Raced(job, laps=_LAPS, rivals=["bare"], env=os.environ | _USUAL_SPIN).wait().seconds
        rates = (spread(ratios(own["bare"], seconds["koja"]), "×") for own in (seconds, spinning))
        print(f"| {name} | {step:.3g} ms | {' | '.join(rates)} | {spread(waiting, '%')} |", flush=True)


def tweaks(jobs: Jobs, work: Path) -> None:
    print(f"| Job | {' | '.join(TWEAKS)} | First lap, compiled |\n{'| --- ' * (len(TWEAKS) + 2)}|")
    for name, job in jobs.each(work):
        seconds, warming, _ = Raced(job, laps=_LAPS // 2, rivals=["bare", *TWEAKS]).wait()
        rates = (spread(ratios(seconds["bare"], seconds[tweak]), "×") for tweak in TWEAKS)
        print(f"| {name} | {' | '.join(rates)} | {warming['compiled']:.0f} s |", flush=True)


def two_ranks(jobs: Jobs, work: Path) -> None:
    """Both ways cut the same global batch into two micro-batches. Two unrelated runs show what the cores can do."""
    print("| Job | Two ranks | Two unrelated runs at once |\n| --- | --- | --- |")
    for name, job in jobs.each(work):
        halves = "threads=1", f"data.micro_batch_size={job.half_batch}"
        alone, ranks, side_by_side = [], [], []
        for _ in range(_ROUNDS):
            alone.append(_lap(Raced(job, *halves, laps=_LAPS // 2)))
            ranks.append(_lap(Raced(job, *halves, "trainer.devices=2", laps=_LAPS // 2)))
            side_by_side.append(max(map(_lap, [Raced(job, *halves, laps=_LAPS // 2) for _ in range(2)])) / 2)
        print(
            f"| {name} | {spread(ratios(alone, ranks), '×')} | {spread(ratios(alone, side_by_side), '×')} |", flush=True
        )


def _lap(raced: Raced) -> float:
    return median(raced.wait().seconds["koja"])
