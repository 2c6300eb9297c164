"""Gather what a page shows, and write it."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2

from koja.errors import InputError, KojaError
from koja.reports import charts, trees
from koja.reports.charts import Chart, Series, curves
from koja.runs.folder import Run, read_versioned_json, to_yaml
from koja.runs.listing import Listed, best_command, current_summary, listed_runs, over_seeds, shown_keys
from koja.system.display import printed, printed_seconds
from koja.system.files import write_text

REPORT = "report.html"
_COLOURS, _MAX_CURVES, _MAX_CHARTS = 6, 60, 6


def write_run_report(run: Run, summary: dict[str, Any] | None = None) -> Path:
    summary, found = summary or current_summary(run), curves(run.metrics())
    listed = Listed(run, summary, {})

    def content() -> dict[str, Any]:
        resumes = [tick for tick in summary.get("resumed_at", []) if tick]
        return {
            "title": run.path.name,
            "run": listed,
            "resumes": resumes,
            "charts": [Chart(name, [Series(name, found[name])], marks=resumes) for name in _in_order(found, listed)],
            "view": read_versioned_json(run.view_file)["sections"] if run.view_file.is_file() else [],
            "config": to_yaml(run.config()),
        }

    return _write(run.path, "run.html", content)


def refresh_run_report(run: Run) -> None:
    """For the process that holds the run's lock. A report that cannot be written is no reason to stop."""
    with suppress(KojaError):
        write_run_report(run, run.summary())


def write_sweep_report(folder: Path) -> Path:
    if not (runs := listed_runs(folder)):
        raise InputError(f"There are no runs under {folder}.")

    def content() -> dict[str, Any]:
        names = {own.run.path: own.run.path.relative_to(folder.absolute()).as_posix() for own in runs}
        styles = {own.run.path: f"c{place}" if place < _COLOURS else "rest" for place, own in enumerate(runs)}
        found = {own.run.path: curves(own.run.metrics()) for own in reversed(runs[:_MAX_CURVES])}  # the best on top
        metrics = _in_order({name: None for own in found.values() for name in own}, runs[0])
        validated = [name for name in metrics if name.startswith("val/")][: _MAX_CHARTS - 2]
        scored = [
            own for own in reversed(runs) if own.is_finished and own.value is not None and own.metric == runs[0].metric
        ]
        keys = shown_keys(runs)
        return {
            "title": folder.absolute().name,
            "runs": [(own, names[own.run.path], styles[own.run.path]) for own in runs],
            "keys": keys,
            "groups": over_seeds(runs),
            "best_command": best_command(folder, runs[0]),
            "charts": [
                Chart(
                    name, [Series(names[path], own[name], styles[path]) for path, own in found.items() if name in own]
                )
                for name in validated + [name for name in metrics if not name.startswith("val/")][:2]
            ],
            "scatters": [
                Chart(
                    key.removeprefix("choices."),
                    [
                        Series(names[own.run.path], [(own.differs[key], own.value or 0)], styles[own.run.path])
                        for own in scored
                    ],
                    is_scatter=True,
                )
                for key in (keys if scored else ())
            ],
        }

    return _write(folder, "sweep.html", content)


def _in_order(metrics: dict[str, Any], run: Listed) -> list[str]:
    return sorted(metrics, key=lambda name: (name != run.metric, not name.startswith("val/"), "loss" not in name))


def _write(folder: Path, template: str, content: Callable[[], dict[str, Any]]) -> Path:
    try:
        page = _environment().get_template(template).render(content())
    except (jinja2.TemplateError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        raise InputError(f"{folder} holds a summary or a view that koja did not write: {error}.") from error
    write_text(folder / REPORT, page)
    return folder / REPORT


@cache
def _environment() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("templates"))
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {
        "printed": printed,
        "seconds": printed_seconds,
        "link": lambda name: quote(os.fsencode(name)),
    }
    environment.globals |= {"frame": charts, "lay_out": trees.lay_out}
    return environment
