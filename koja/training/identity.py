"""What makes a resumed run the same run, beyond its config: its data, its budget and its versions."""

import logging
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

import koja
from koja.config.compose import Config
from koja.data.cache import digest
from koja.distributed.collectives import gather
from koja.errors import InputError
from koja.training.stages import Stage

log = logging.getLogger(__name__)


def identify(config: Config, stages: list[Stage]) -> dict[str, Any]:
    """Stored in every checkpoint and, but for the config, in the summary."""
    fingerprints = [stage.data.fingerprint() for stage in stages]
    fingerprint = fingerprints[0] if len(set(fingerprints)) == 1 else digest(fingerprints)
    packages = {name: version(name) for name in ("torch", "pytorch-lightning", "numpy")}
    return {
        "config": config,
        "max_ticks": stages[-1].last_tick,
        "fingerprint": fingerprint,
        "fingerprints": {stage.name: own for stage, own in zip(stages, fingerprints, strict=True)},
        "pins": {stage.name: stage.data.pins() for stage in stages},
        "versions": {"koja": koja.__version__, "python": platform.python_version(), **packages},
    }


def check_ranks_agree(identity: dict[str, Any]) -> None:
    if len(set(gather([identity["fingerprint"]]))) > 1:
        raise InputError("The ranks read different data: data.path must hold the same records on every node.")


def check_continuation(stored: dict[str, Any], present: dict[str, Any], source: Path) -> None:
    if stored["fingerprint"] != present["fingerprint"]:
        raise InputError(
            f"The data has changed since {source} was saved: its fingerprint was {stored['fingerprint']} and is now "
            f"{present['fingerprint']}. Point data.path at the original data, or start a new run."
        )
    if present["max_ticks"] < stored["max_ticks"]:
        raise InputError(
            f"A budget may grow but not shrink: the run was to end at tick {stored['max_ticks']}, and with this "
            f"max_ticks or max_epochs would end at {present['max_ticks']}. To undo a raised budget, give resume= a "
            "checkpoint file from before it was raised."
        )
    for name, now in present["versions"].items():
        if (saved := stored["versions"].get(name)) != now:
            log.warning("Saved under %s %s and resumed under %s: the bytes may differ.", name, saved, now)
