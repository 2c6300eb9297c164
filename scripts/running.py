"""What the recipes' benchmarks share: koja as a command, and figures with their spread."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

Parts = dict[str, tuple[str, Callable[[Path], None]]]
"""By name: a title, and a measurement that is given a folder to work in."""


def run_parts(
    program: str,
    add_arguments: Callable[[argparse.ArgumentParser], None],
    parts: Callable[[argparse.Namespace], Parts],
    on_request: Collection[str] = (),
) -> None:
    parser = argparse.ArgumentParser(program)
    add_arguments(parser)
    names = list(parts(parser.parse_args([])))
    parser.add_argument("--only", nargs="+", choices=names, default=[own for own in names if own not in on_request])
    arguments = parser.parse_args()
    for name in arguments.only:
        title, measure = parts(arguments)[name]
        print(f"\n## {title}\n", flush=True)
        with tempfile.TemporaryDirectory(prefix="koja-bench-") as work:
            measure(Path(work) / name)
        sys.stdout.flush()


def seconds_of(*arguments: object, code: int = 0) -> float:
    """Of a new Python process with these arguments."""
    started = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, encoding="utf-8")
    if done.returncode != code:
        raise RuntimeError(f"{arguments} exited with {done.returncode}:\n{done.stderr}")
    return time.perf_counter() - started


def ratios(first: Sequence[float], second: Sequence[float]) -> list[float]:
    return [one / other for one, other in zip(first, second, strict=True)]


def koja(*arguments: object) -> str:
    """Its standard output. Its progress passes through."""
    command = [sys.executable, "-m", "koja", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, encoding="utf-8").stdout


def summary(run: Path) -> dict[str, Any]:
    return json.loads((run / "summary.json").read_text())


def spread(values: Sequence[float], unit: str = "") -> str:
    """The median, then the least and the greatest."""
    figures = statistics.median(values), min(values), max(values)
    median, least, greatest = (f"{own:,.0f}" if own >= 1000 else f"{own:.3g}" for own in figures)
    return f"{median}{unit} ({least} to {greatest})"


def middle_half(values: Sequence[float], unit: str = "") -> str:
    """The median, then the quartiles: of many values, the extremes say only that the machine was disturbed."""
    return spread(statistics.quantiles(values), unit)
