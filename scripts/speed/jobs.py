"""The trainings that are timed: each recipe at its default size, in a process of its own."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from scripts.running import koja

RECIPES = ("names", "ud", "speech", "images", "text")
_STAGE1_TICKS = 200_000
"""Enough for its names to end where real ones do, on which the cost of stage 2's steps depends."""


class Job(NamedTuple):
    recipe: str
    overrides: Sequence[str]
    steps_per_lap: int
    half_batch: int


JOBS = {
    "stage1": Job("names", ["data=stage1"], 10, 256),
    "stage2": Job("names", ["data=stage2"], 4, 256),
    "ud": Job("ud", ["data=ud"], 4, 8),
    "speech": Job("speech", ["data=speech"], 8, 16),
    "gan8": Job("images", ["experiment=gan_plain", "threads=null"], 24, 8),
    "gan32": Job("images", ["experiment=gan_plain", "threads=null", "data.images_per_stage={8:16,16:16}"], 8, 8),
    "sae": Job("text", ["data=text"], 6, 512),
}


class Laps(NamedTuple):
    seconds: dict[str, list[float]]
    """By runner, for each lap."""
    warming_seconds: dict[str, float]
    first_step_at: float
    waiting_shares: list[float]


@dataclass
class Jobs:
    names: Sequence[str]
    paths: Mapping[str, str | None]
    settings: Sequence[str] = ()
    laps: int = 40

    def each(self, work: Path) -> Iterator[tuple[str, Job]]:
        for name in self.names:
            job = JOBS[name]
            data = [] if (path := self.paths.get(job.recipe)) is None else [f"data.path={path}"]
            if name == "stage2":
                short = f"max_ticks={_STAGE1_TICKS}", "trainer.limit_val_batches=0", "trainer.enable_progress_bar=false"
                koja("train", "data=stage1", *data, *short, *self.settings, f"run_dir={work / 'stage1'}")
                data.append(f"stage1.run={work / 'stage1'}")
            yield name, job._replace(overrides=[*job.overrides, *data, *self.settings])


class Raced:
    """A job's process, started at once. One that `takes_turns` gets ready, and then waits for `take_turns`."""

    def __init__(
        self,
        job: Job,
        *overrides: object,
        laps: int,
        rivals: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
        takes_turns: bool = False,
    ) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="koja-bench-")
        self._file, self._log, self._baton = (Path(self._folder.name, own) for own in ("laps.json", "log", "baton"))
        race = f"file: '{self._file}', laps: {laps}, steps_per_lap: {job.steps_per_lap}, rivals: {list(rivals)}"
        race += f", baton: '{self._baton}'" * takes_turns
        arguments = [
            *job.overrides,
            *map(str, overrides),
            f"+callbacks.race={{_target_: scripts.speed.race.Race, {race}}}",
        ]
        arguments += ["validation.every_ticks=1000000000", f"run_dir={self._folder.name}/run"]
        self.started_at = time.time()
        self.peak_bytes = self.peak_own_bytes = self.own_bytes = 0
        """Resident. Its own leaves out mapped files, which the system may drop whenever it likes."""
        with self._log.open("w") as log:
            self._process = subprocess.Popen([sys.executable, "-m", "koja", "train", *arguments], stderr=log, env=env)
        if takes_turns:
            self.await_rest()

    def begin_turn(self) -> None:
        self._baton.unlink(missing_ok=True)

    def await_rest(self) -> bool:
        """False once it has ended."""
        while self._process.poll() is None and not self._baton.exists():
            time.sleep(0.02)
        return self._process.poll() is None

    def wait(self, *, watch: bool = False) -> Laps:
        while watch and self._process.poll() is None and not self._file.exists():
            memory = psutil.Process(self._process.pid).memory_info()
            self.own_bytes = memory.rss - memory.shared or self.own_bytes
            self.peak_bytes, self.peak_own_bytes = (
                max(self.peak_bytes, memory.rss),
                max(self.peak_own_bytes, self.own_bytes),
            )
            time.sleep(0.02)
        self._process.wait()
        with self._folder:
            if not self._file.exists():
                raise RuntimeError(f"The run ended before its laps did:\n{self._log.read_text()}")
            return Laps(*json.loads(self._file.read_text()))


def take_turns(*teams: Sequence[Raced]) -> None:
    """Let the teams run their laps by turns, since a machine's speed drifts too much to time one after another."""
    running = list(teams)
    while running:
        team = running.pop(0)
        for raced in team:
            raced.begin_turn()
        still_running = [raced.await_rest() for raced in team]
        if any(still_running):
            running.append(team)
