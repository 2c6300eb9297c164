"""What more data costs: the time to the first step from an empty cache, the step's time, and memory."""

import os
from pathlib import Path
from statistics import median
from typing import NamedTuple

from scripts.running import middle_half, ratios, spread
from scripts.speed import corpora
from scripts.speed.jobs import JOBS, Job, Jobs, Raced, take_turns

_LAPS = 20
_FEW_LAPS = 3
_ROUNDS = 3
_ONE_A_RECIPE = ("stage1", "ud", "speech", "gan32", "sae")
_MEGABYTE = 10**6


class _Measured(NamedTuple):
    run: Raced
    starting_seconds: float
    lap_seconds: float


def ten_times(jobs: Jobs, work: Path) -> None:
    """Preparation is the time to the first step, less what that takes on the smaller set once it is in the cache."""
    print("| Job | Records | Preparation | Step | Memory in training | Peak memory |\n" + "| --- " * 6 + "|")
    for name in filter(jobs.names.__contains__, _ONE_A_RECIPE):
        job, (make, records, unit) = JOBS[name], corpora.SMALL[JOBS[name].recipe]
        folders = [work / f"{name}-{count}" / "data" for count in (records, 10 * records)]
        for folder in folders:
            folder.mkdir(parents=True)
        little, much = make(folders[0], records), make(folders[1], 10 * records)
        caches = [work / f"{name}-cache-{number}" for number in range(_ROUNDS)]
        small, cached = ([_measure(job, little, cache, *jobs.settings) for cache in caches] for _ in range(2))
        large = _measure(job, much, work / f"{name}-cache", *jobs.settings)
        fixed = median(own.starting_seconds for own in cached)
        short, long = [own.starting_seconds - fixed for own in small], large.starting_seconds - fixed
        preparation = f"{median(short):.1f} s to {long:.1f} s, {spread([long / own for own in short], '×')}"
        both = [
            _start(job, data, cache, *jobs.settings, laps=_LAPS, takes_turns=True)
            for data, cache in ((much, work / f"{name}-cache"), (little, caches[0]))
        ]
        take_turns(both[:1], both[1:])
        step = middle_half(ratios(*(own.wait().seconds["koja"] for own in both)), "×")
        steady, peak = (
            " to ".join(f"{getattr(own.run, kind) / _MEGABYTE:,.0f}" for own in (small[-1], large)) + " MB"
            for kind in ("own_bytes", "peak_own_bytes")
        )
        print(f"| {name} | {records:,} {unit} | {preparation} | {step} | {steady} | {peak} |", flush=True)


def ten_million_rows(work: Path) -> None:
    """The main job, which reads the tables for both of its stages before the first trains."""
    database = corpora.names(work / "database", 10_000_000)
    for cache in ("empty", "filled"):
        run, starting_seconds, lap_seconds = _measure(Job("names", ["data=stage2"], 10, 0), database, work / "cache")
        print(
            f"With the cache {cache}: the first step after {starting_seconds:.0f} s; at most "
            f"{run.peak_bytes / _MEGABYTE:,.0f} MB resident; steps of {100 * lap_seconds:.0f} ms."
        )


def _measure(job: Job, data: Path, cache: Path, *settings: str) -> _Measured:
    run = _start(job, data, cache, *settings)
    seconds, _, first_step_at, _ = run.wait(watch=True)
    return _Measured(run, first_step_at - run.started_at, median(seconds["koja"]))


def _start(
    job: Job, data: Path, cache: Path, *settings: str, laps: int = _FEW_LAPS, takes_turns: bool = False
) -> Raced:
    budget = ["max_ticks=3000000"] * (job.recipe != "images")  # a small set's epochs would end the race early
    env = os.environ | {"KOJA_CACHE": str(cache)}
    return Raced(job, f"data.path={data}", *budget, *settings, laps=laps, env=env, takes_turns=takes_turns)
