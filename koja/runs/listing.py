"""The table that `koja runs` prints."""

import logging
from pathlib import Path
from typing import Any

from koja.errors import InputError
from koja.runs.folder import Run, flatten, runs_under

log = logging.getLogger(__name__)


def list_runs(folder: Path) -> list[dict[str, Any]]:
    """Each run's summary, with its `path` and, under `differs`, its values of the keys on which the runs disagree."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder.")
    summaries, configs = [], []
    for run in runs_under(folder):
        try:
            summary, config = _current_summary(run), flatten(run.config())
        except InputError as error:
            log.warning("%s", error)
            continue
        summaries.append(summary)
        configs.append({key: value for key, value in config.items() if key != "run_dir"})
    shared = [key for key in configs[0] if all(key in config for config in configs)] if configs else []
    differing = [key for key in shared if any(config[key] != configs[0][key] for config in configs)]
    return [
        {**summary, "differs": {key: config[key] for key in differing}}
        for summary, config in zip(summaries, configs, strict=True)
    ]


def _current_summary(run: Run) -> dict[str, Any]:
    summary = run.summary()
    if summary.get("status") == "running" and not run.is_locked():
        summary = run.summary()  # it may have ended in between
        if summary["status"] == "running":
            summary |= {"status": "interrupted", "reason": "Killed without notice."}
    return {"path": str(run.path), **summary}
