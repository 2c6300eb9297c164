"""Checks that a resumed run is the same run in what its config cannot show: its data, its budget and its versions."""

import logging
import platform
from importlib.metadata import version
from pathlib import Path

import koja
from koja.data.cache import digest
from koja.distributed.collectives import gather
from koja.distributed.ranks import Ranks
from koja.errors import InputError
from koja.runs.checkpoint_format import Identity
from koja.training.stage import Stage

log = logging.getLogger(__name__)


def identify(stages: list[Stage], ranks: Ranks) -> Identity:
    """Work out the run's identity, and refuse ranks that read different data. All ranks must call this."""
    with ranks.hide_process_group():  # A data module may read its data only now.
        fingerprints = {stage.name: stage.data.fingerprint() for stage in stages}
        pins = {stage.name: stage.data.pins() for stage in stages}
        last_tick = stages[-1].last_tick
    in_order = list(fingerprints.values())
    fingerprint = in_order[0] if len(set(in_order)) == 1 else digest(in_order)
    if len(set(gather([fingerprint]))) > 1:
        raise InputError("The ranks read different data: data.path must hold the same records on every node.")
    packages = {name: version(name) for name in ("torch", "pytorch-lightning", "numpy")}
    versions = {"koja": koja.__version__, "python": platform.python_version(), **packages}
    return Identity(
        max_ticks=last_tick, fingerprint=fingerprint, fingerprints=fingerprints, pins=pins, versions=versions
    )


def check_continuation(stored: Identity, present: Identity, source: Path) -> None:
    if stored.fingerprint != present.fingerprint:
        raise InputError(
            f"The data has changed since {source} was saved: its fingerprint was {stored.fingerprint} and is now "
            f"{present.fingerprint}. Point data.path at the original data, or start a new run."
        )
    if present.max_ticks < stored.max_ticks:
        raise InputError(
            f"A budget may grow but not shrink: the run was to end at tick {stored.max_ticks}, and with this "
            f"max_ticks or max_epochs would end at {present.max_ticks}. To undo a raised budget, give resume= a "
            "checkpoint file from before it was raised."
        )
    for name, now in present.versions.items():
        if (saved := stored.versions.get(name)) != now:
            log.warning("Saved under %s %s and resumed under %s: the bytes may differ.", name, saved, now)
