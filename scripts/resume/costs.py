"""What the guarantees cost: resuming late in a run, saving, and adding gradients in a fixed order."""

import itertools
import json
import resource
import shutil
import sys
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

from koja import cli
from koja.runs import checkpoint_format
from koja.runs.checkpoints import by_tick, checkpoint_name
from koja.runs.folder import Run
from koja.testing import Process
from scripts.resume.systems import KOJA, finish, start
from scripts.resume.task import BATCH, read_log
from scripts.running import ratios, spread

_LATE_STEP = 1_000_000
_ROUNDS = 15
_FEW_ROUNDS = 5
_LARGE_MODEL = (
    "model.width=1024",
    "model.layers=8",
    "data.batch_size=240",
    "max_ticks=3600",
    "checkpoint.every_ticks=null",
)


def time_to_first_batch(work: Path) -> None:
    """From a process's start, with imports done, to its first training step."""
    work.mkdir(parents=True)
    budget = f"max_ticks={2 * _LATE_STEP * BATCH}"
    finish(KOJA, work / "10", 1, work / "prepare.log", f"max_ticks={10 * BATCH}")
    _wind_forward(Run(shutil.copytree(work / "10", work / str(_LATE_STEP))))
    seconds: dict[int, list[float]] = {10: [], _LATE_STEP: []}
    for attempt in range(_ROUNDS):
        for step, times in seconds.items():
            folder, log = shutil.copytree(work / str(step), work / f"{step}-{attempt}"), work / f"{step}-{attempt}.log"
            began = time.time()
            with start(KOJA, folder, 1, log, budget) as process:
                process.wait_until(lambda log=log: read_log(log))  # type: ignore[misc]
            if (resumed_at := Run(folder).summary()["resumed_at"]) != [step * BATCH]:
                raise RuntimeError(f"Resumed at tick {resumed_at}, not {step * BATCH}.")
            times.append(read_log(log)[0]["time"] - began)
    early, late = map(median, seconds.values())
    print(f"Step 10: {early:.3f} s. Step {_LATE_STEP:,}: {late:.3f} s. Ratio {late / early:.2f}.", flush=True)


def _wind_forward(run: Run) -> None:
    """Rewrite a checkpoint's counters and fill in the metrics, as if the run had taken a million steps."""
    path, tick = max(by_tick(run).values()), _LATE_STEP * BATCH
    content, state = checkpoint_format.read(path), checkpoint_format.examine(path).state
    checkpoint_format.add_state(content, replace(state, step=_LATE_STEP, tick=tick, max_ticks=tick))
    checkpoint_format.write(content, run.checkpoints / checkpoint_name(tick))
    run.write_config(run.config() | {"max_ticks": tick})
    for row in range(1, 201):  # the default number of rows in a run
        run.append_metrics({"tick": row * _LATE_STEP * BATCH // 200, "loss": 1 / row})


def share_spent_saving(work: Path, finished: Path | None) -> None:
    """Of the main job with its defaults: `finished` if one is given, or else a new run on the embedded sample."""
    if finished is None:
        with Process(["train", "data=stage2", "model=diffuser", f"run_dir={work}"]) as process:
            if (result := process.wait(timeout=3600)).code:
                raise RuntimeError(result.stderr)
    summary = Run(finished or work).summary()
    share = summary["saving_seconds"] / summary["seconds"]
    print(f"{summary['saving_seconds']:.1f} s of {summary['seconds']:.0f} s: {share:.2%}.", flush=True)


def cost_of_bitwise(work: Path) -> None:
    """An MLP of 8.4 million weights (34 MB), on small batches: a hard case, since there is little else to do."""
    work.mkdir(parents=True)
    print("| Ranks | Micro-batches | Step, plain | Step, bitwise | Peak memory of a rank, plain | Bitwise |")
    print("| --- | --- | --- | --- | --- | --- |")
    for ranks, slots in ((1, 2), (1, 8), (2, 2), (2, 8)):
        steps, peaks = zip(*(_measure(work, ranks, slots, on) for on in (False, True) * _FEW_ROUNDS), strict=True)
        plain, bitwise = steps[::2], steps[1::2]
        print(
            f"| {ranks} | {slots} | {median(plain) * 1000:.0f} ms | {spread(ratios(bitwise, plain), '×')} "
            f"| {median(peaks[::2]):.0f} MB | {median(peaks[1::2]) - median(peaks[::2]):+.0f} MB |",
            flush=True,
        )


def _measure(work: Path, ranks: int, slots: int, bitwise: bool) -> tuple[float, float]:
    folder, log = work / "run", work / "run.log"
    overrides = *_LARGE_MODEL, f"data.micro_batch_size={240 // slots}", f"bitwise={bitwise}"
    with start(KOJA, folder, ranks, log, *overrides, main=_report_peak_memory) as process:
        if (result := process.wait()).code:
            raise RuntimeError(result.stderr)
    began = list({entry["step"]: entry["time"] for entry in reversed(read_log(log))}.values())
    shutil.rmtree(folder)
    log.unlink()
    return median(later - earlier for later, earlier in itertools.pairwise(began)), json.loads(result.stdout)


def _report_peak_memory(arguments: list[str]) -> int:
    code = cli.main(arguments)
    peak = max(resource.getrusage(whose).ru_maxrss for whose in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    print(peak / (1e6 if sys.platform == "darwin" else 1e3))
    return code
