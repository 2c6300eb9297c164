"""SIGKILLs and SIGTERMs at random moments."""

import random
import signal
import time
from collections import Counter, defaultdict
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

import psutil
from safetensors.torch import load_file

from koja.runs.checkpoints import by_tick
from koja.runs.folder import Run
from koja.testing import Process
from scripts.resume.systems import KOJA, STATEFUL, STOCK, finish, start, weights_file
from scripts.resume.task import BATCH, RECORDS, STEPS, read_log

_HANG_SECONDS = 30


class Moment(NamedTuple):
    ranks: int
    ranks_after: int
    step: int
    delay: float
    """Seconds after that step began, so that the signal falls anywhere in a step or a save."""


class Damage(NamedTuple):
    identical: bool
    repeated: int
    skipped: int
    weight_difference: float


def draw_moments(count: int, ranks: list[int], *, elastic: bool = False) -> list[Moment]:
    generator = random.Random(0)
    moments = []
    for trial in range(count):
        before = ranks[trial % len(ranks)]
        after = generator.choice([other for other in ranks if other != before]) if elastic else before
        moments.append(Moment(before, after, generator.randrange(STEPS - 5), generator.uniform(0, 0.005)))
    return moments


def compare_kills(work: Path, moments: list[Moment], *overrides: str) -> None:
    print("| | Bit-identical | Records repeated | Records skipped | Weight difference, median (largest) | Crashed |")
    print("| --- | --- | --- | --- | --- | --- |")
    for place, system in enumerate((KOJA, STOCK, STATEFUL)):
        folder = work / str(place)
        folder.mkdir(parents=True)
        for ranks in {moment.ranks for moment in moments}:
            finish(system, folder / f"unbroken-{ranks}", ranks, folder / "unbroken.log", *overrides)
        trials = [_kill_and_resume(system, folder, number, moment, overrides) for number, moment in enumerate(moments)]
        done = [trial for trial in trials if trial is not None]
        gaps = [trial.weight_difference for trial in done]
        print(
            f"| {system} | {sum(trial.identical for trial in done)} of {len(trials)} "
            f"| {fmean(trial.repeated for trial in done):.3g} | {fmean(trial.skipped for trial in done):.3g} "
            f"| {median(gaps):.2g} ({max(gaps):.2g}) | {len(trials) - len(done)} |",
            flush=True,
        )


def _kill_and_resume(system: str, work: Path, number: int, moment: Moment, overrides: tuple[str, ...]) -> Damage | None:
    """None if the resumed run crashed."""
    for attempt in range(10):  # a kill that comes after the end is no trial
        folder, before, after = (work / f"{number}-{attempt}{suffix}" for suffix in ("", ".before", ".after"))
        with start(system, folder, moment.ranks, before, *overrides) as process:
            _wait_for(process, before, moment)
            process.send(signal.SIGKILL, group=True)
            if process.wait().code == -signal.SIGKILL and not weights_file(folder).exists():
                break
    else:
        raise RuntimeError(f"{system} ended before it could be killed at {moment}.")
    try:
        finish(system, folder, moment.ranks_after, after, *overrides)
    except RuntimeError:
        return None
    expected, found = weights_file(work / f"unbroken-{moment.ranks}"), weights_file(folder)
    first, second = load_file(expected), load_file(found)
    gap = max(float((first[name] - second[name]).abs().max()) for name in first)
    return Damage(expected.read_bytes() == found.read_bytes(), *_miscounts(read_log(before), read_log(after)), gap)


def _miscounts(before: list[dict[str, Any]], after: list[dict[str, Any]]) -> tuple[int, int]:
    """Records repeated and skipped in the epoch that the run resumed in. Steps that the kill undid do not count."""
    resumed_at = min((entry["step"] for entry in after), default=STEPS - 1)
    by_epoch: dict[int, Counter[int]] = defaultdict(Counter)
    for entry in [*(entry for entry in before if entry["step"] < resumed_at or not after), *after]:
        by_epoch[entry["step"] * BATCH // RECORDS].update(entry["records"])
    seen = by_epoch[resumed_at * BATCH // RECORDS]
    return seen.total() - len(seen), RECORDS - len(seen)


def count_clean_terminations(work: Path, moments: list[Moment]) -> None:
    """In turn to the first process, to one rank, and to the whole group."""
    work.mkdir(parents=True)
    for ranks in {moment.ranks for moment in moments}:
        finish(KOJA, work / f"unbroken-{ranks}", ranks, work / "unbroken.log")
    clean, seconds = 0, []
    for number, moment in enumerate(moments):
        run, log = Run(work / str(number)), work / f"{number}.log"
        with start(KOJA, run.path, moment.ranks, log) as process:
            _wait_for(process, log, moment)
            sent = time.monotonic()
            if number % 3 == 1:
                random.Random(number).choice(psutil.Process(process.pid).children()).terminate()
            else:
                process.send(signal.SIGTERM, group=number % 3 == 2)
            try:
                code = process.wait(_HANG_SECONDS).code
            except TimeoutError:
                continue
            seconds.append(time.monotonic() - sent)
        trained = (max(entry["step"] for entry in read_log(log)) + 1) * BATCH
        saved = run.summary()["status"] == "interrupted" and max(by_tick(run), default=0) == trained
        finish(KOJA, run.path, moment.ranks, log)
        same = weights_file(run.path).read_bytes() == weights_file(work / f"unbroken-{moment.ranks}").read_bytes()
        clean += code == 128 + signal.SIGTERM and saved and same
    print(f"{clean} of {len(moments)} saved their last step, exited with 143, and resumed to the same bytes.")
    print(f"From signal to exit: median {median(seconds):.2f} s, longest {max(seconds):.2f} s.", flush=True)


def _wait_for(process: Process, log: Path, moment: Moment) -> None:
    process.wait_until(lambda: log.exists() and f'"step": {moment.step},' in log.read_text())
    time.sleep(moment.delay)
