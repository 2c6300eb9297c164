import json
import logging
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from rich.cells import cell_len, set_cell_size

from koja.cli.printing import printed
from koja.hints import expand, short
from koja.runs.folder import OUTPUTS
from koja.runs.listing import list_runs

log = logging.getLogger(__name__)
_MAX_KEYS_SHOWN = 6


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", type=Path, metavar="DIR", help=f"where to look (default: {OUTPUTS})")
    parser.add_argument("--json", action="store_true", help="a list with each run's summary")


def run(arguments: Namespace) -> int:
    folder = expand(arguments.folder or OUTPUTS)
    runs = list_runs(folder) if arguments.folder or folder.is_dir() else []
    if arguments.json:
        print(json.dumps(runs, indent=2, ensure_ascii=False, default=str))
    elif not runs:
        log.info("There are no runs under %s.", folder)
    else:
        keys = sorted(runs[0]["differs"], key=lambda key: not key.startswith("choices."))
        if len(keys) > _MAX_KEYS_SHOWN:
            log.info("The runs differ in %d keys; --json has them all.", len(keys))
        keys = keys[:_MAX_KEYS_SHOWN]
        header = ["run", "status", "ticks", *(key.removeprefix("choices.") for key in keys), "main metric"]
        _print_table([header, *(_row(run, keys) for run in runs)])
    return 0


def _row(run: dict[str, Any], keys: list[str]) -> list[str]:
    metric = (run.get("main_metric") or {}).get("name")
    value = (run.get("metrics") or {}).get(metric)
    cells = [short(Path(run["path"])), run.get("status"), run.get("ticks"), *(run["differs"][key] for key in keys)]
    return [printed(cell) for cell in [*cells, "" if value is None else f"{metric} {printed(value)}"]]


def _print_table(rows: list[list[str]]) -> None:
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(set_cell_size, row, widths)).rstrip())
