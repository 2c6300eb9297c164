"""What the recipes' benchmarks share: koja as a command, and figures with their spread."""

import json
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any


def koja(*arguments: object) -> str:
    """Its standard output. Its progress passes through."""
    command = [sys.executable, "-m", "koja", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, encoding="utf-8").stdout


def summary(run: Path) -> dict[str, Any]:
    return json.loads((run / "summary.json").read_text())


def spread(values: Sequence[float], unit: str = "") -> str:
    """The median, then the least and the greatest."""
    return f"{statistics.median(values):.3g}{unit} ({min(values):.3g} to {max(values):.3g})"
