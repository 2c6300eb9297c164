"""Between two operations torch's threads spin, which is fastest only while nothing else wants their cores.

Beside a busy process it makes a step several times slower; but sleeping instead can double a step on an idle machine.
GNU OpenMP cannot be told to switch. It does stop spinning while it has more threads than there are cores, so for as
long as the machine is crowded, a second team of threads is kept asleep. No result depends on any of this.
"""

import ctypes
import itertools
import operator
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from koja.system.processes import cores_here

_CPU_TIMES = Path("/proc/stat")
_LOOK_EVERY_SECONDS = 0.25
_TOLERATED_CORES = 0.4
_RESTING_CORES = 0.05


@contextmanager
def giving_way(threads: int) -> Iterator[None]:
    """torch must have been imported."""
    done = threading.Event()
    is_chosen = not os.environ.keys().isdisjoint(["OMP_WAIT_POLICY", "GOMP_SPINCOUNT"])
    if threads > 1 and not is_chosen and _CPU_TIMES.exists() and hasattr(ctypes.CDLL(None), "GOMP_parallel"):
        threading.Thread(target=_watch, args=(threads, done), daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _watch(threads: int, done: threading.Event) -> None:
    twice_running = map(all, itertools.pairwise(_looks_crowded(threads, done)))
    for is_crowded, spell in itertools.groupby(twice_running):
        if is_crowded:  # a team lasts as long as the thread that gathered it
            leader = threading.Thread(target=_keep_a_team_asleep, args=(spell,), daemon=True)
            leader.start()
            leader.join()


def _keep_a_team_asleep(spell: Iterator[bool]) -> None:
    loaded = ctypes.CDLL(None)
    loaded.GOMP_parallel(loaded.getpid, None, cores_here() + 1, 0)  # any harmless function would do
    for _ in spell:
        pass


def _looks_crowded(threads: int, done: threading.Event) -> Iterator[bool]:
    room = max(cores_here() - threads, 0) + _TOLERATED_CORES
    before = _clocks()
    while not done.wait(_LOOK_EVERY_SECONDS):
        elapsed, ours, everyones = map(operator.sub, now := _clocks(), before)
        yield ours > _RESTING_CORES * elapsed and everyones - ours > room * elapsed
        before = now


def _clocks() -> tuple[float, float, float]:
    """In seconds: the time, this process's work, and all work on the cores that it may use."""
    cores = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    rows = (line.split(maxsplit=4) for line in _CPU_TIMES.read_text().splitlines())
    ticks = sum(int(busy) for row in rows if row[0] in cores for busy in row[1:4])  # user, nice and system
    return time.monotonic(), time.process_time(), ticks / os.sysconf("SC_CLK_TCK")
