"""What more data costs: the time to the first step from an empty cache, the step's time, and memory."""

import os
from pathlib import Path
from statistics import median

from scripts.running import ratios, seconds_of, spread
from scripts.speed import corpora
from scripts.speed.jobs import JOBS, Job, Jobs, Raced

_LAPS = 9
_ONE_A_RECIPE = ("stage1", "ud", "speech", "gan32", "sae")
_MEGABYTE = 10**6


def ten_times(jobs: Jobs, work: Path) -> None:
    """Preparation runs from the start of a process to its first step, less the time that importing Lightning takes."""
    importing = seconds_of("-c", "import pytorch_lightning")
    print("| Job | Records | Preparation | Step | Memory in training | Peak memory |\n" + "| --- " * 6 + "|")
    for name in filter(jobs.names.__contains__, _ONE_A_RECIPE):
        make, records, unit = corpora.SMALL[JOBS[name].recipe]
        starts, laps, runs = [], [], []
        for count in (records, 10 * records):
            (folder := work / f"{name}-{count}" / "data").mkdir(parents=True)
            runs.append(_cold(JOBS[name], make(folder, count), folder.with_name("cache"), *jobs.settings))
            seconds, _, first_step_at = runs[-1].wait(watch=True)
            starts.append(first_step_at - runs[-1].started_at - importing)
            laps.append(seconds["koja"])
        preparation = f"{starts[1] / starts[0]:.1f}× ({starts[0]:.0f} s to {starts[1]:.0f} s)"
        steady, peak = (
            " to ".join(f"{getattr(run, kind) / _MEGABYTE:,.0f}" for run in runs) + " MB"
            for kind in ("own_bytes", "peak_own_bytes")
        )
        step = spread(ratios(laps[1], laps[0]), "×")
        print(f"| {name} | {records:,} {unit} | {preparation} | {step} | {steady} | {peak} |", flush=True)


def ten_million_rows(work: Path) -> None:
    """The main job, which reads the tables for both of its stages before the first trains."""
    database = corpora.names(work / "database", 10_000_000)
    for cache in ("empty", "filled"):
        run = _cold(Job("names", ["data=stage2"], 10, 0), database, work / "cache")
        seconds, _, first_step_at = run.wait(watch=True)
        print(
            f"With the cache {cache}: the first step after {first_step_at - run.started_at:.0f} s; at most "
            f"{run.peak_bytes / _MEGABYTE:,.0f} MB resident; steps of {100 * median(seconds['koja']):.0f} ms."
        )


def _cold(job: Job, data: Path, cache: Path, *settings: str) -> Raced:
    budget = ["max_ticks=3000000"] * (job.recipe != "images")  # a small set's epochs would end the race early
    return Raced(job, f"data.path={data}", *budget, *settings, laps=_LAPS, env=os.environ | {"KOJA_CACHE": str(cache)})
