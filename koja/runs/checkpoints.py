"""Checkpoint files: ordinary Lightning checkpoints, with koja's own state under the key "koja"."""

import logging
import re
import shutil
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import torch

from koja.errors import InputError
from koja.runs.folder import Run, check_format, check_resolved
from koja.system.files import atomic_file, writing

log = logging.getLogger(__name__)
_NAME = re.compile(r"tick-(\d+)\.ckpt")


class Checkpoint(NamedTuple):
    path: Path
    state: dict[str, Any]


class DamagedCheckpointError(InputError):
    pass


def checkpoint_name(tick: int) -> str:
    return f"tick-{tick:012d}.ckpt"  # no "=", which Hydra's grammar would trip over


def by_tick(run: Run) -> dict[int, Path]:
    """Oldest first."""
    matches = (_NAME.fullmatch(path.name) for path in run.checkpoints.glob("*.ckpt"))
    return dict(sorted((int(match[1]), run.checkpoints / match[0]) for match in matches if match))


def write(content: dict[str, Any], path: Path) -> None:
    with writing(path.parent):
        path.parent.mkdir(exist_ok=True)
    with atomic_file(path) as file:
        torch.save(content, file)
        file.flush()
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(file.name):
            raise InputError(
                f"The checkpoint holds {', '.join(sorted(unsafe))}, so it could not be loaded with weights_only=True. "
                "Keep only tensors and plain containers in state dicts and in on_save_checkpoint."
            )


def read(path: Path, *, mmap: bool = False) -> dict[str, Any]:
    return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)


def examine(path: Path) -> Checkpoint:
    """Check that a file is whole, and read koja's state from it."""
    try:
        # torch.load does not verify checksums, so a flipped bit would load as a wrong weight.
        with zipfile.ZipFile(path) as archive:
            if (entry := archive.testzip()) is not None:
                raise ValueError(f"{entry} fails its checksum")
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(path):
            raise ValueError(f"it names {', '.join(sorted(unsafe))}, which weights-only loading refuses")
        state: Any = read(path, mmap=True).get("koja")
    except PermissionError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except Exception as error:
        raise DamagedCheckpointError(
            f"The checkpoint {path} is damaged: {str(error).partition(chr(10))[0]}."
        ) from error
    check_format(state, path)
    check_resolved(state.get("config"), path)
    return Checkpoint(path, state)


def newest_whole(run: Run) -> Checkpoint | None:
    """None if the run has no checkpoint yet. If it has some and none loads, that is an error."""
    complaints = []
    for path in reversed(by_tick(run).values()):
        try:
            checkpoint = examine(path)
        except DamagedCheckpointError as error:
            complaints.append(str(error))
            continue
        for complaint in complaints:
            log.warning("%s Falling back to %s.", complaint, path.name)
        return checkpoint
    if complaints:
        raise InputError(
            "\n".join([*complaints, f"No checkpoint of {run.path} loads. Restore one, or use a new run_dir."])
        )
    return None


def set_aside_after(run: Run, tick: int) -> None:
    """Move checkpoints later than the one being resumed out of the way, and clear up after killed saves."""
    with writing(run.checkpoints):
        for partial in run.checkpoints.glob(".*.ckpt.partial"):
            partial.unlink()
        for later in (path for saved, path in by_tick(run).items() if saved > tick):
            aside = later.replace(later.with_name(f"{later.name}.set-aside"))
            log.info("Set aside %s.", aside)


def adopt(checkpoint: Checkpoint, run: Run) -> None:
    """Copy a checkpoint from elsewhere into the run, with the best one before it: a branch must stand alone."""
    wanted = {checkpoint.state["tick"]: checkpoint.path}
    if (best := checkpoint.state["best"]) is not None:
        wanted.setdefault(best["tick"], checkpoint.path.with_name(checkpoint_name(best["tick"])))
    for tick, path in wanted.items():
        if path.exists() and not (own := run.checkpoints / checkpoint_name(tick)).exists():
            with writing(run.checkpoints):
                run.checkpoints.mkdir(exist_ok=True)
            with path.open("rb") as source, atomic_file(own) as copy:
                shutil.copyfileobj(source, copy)


def prune(run: Run, keep: int, spare: Collection[int]) -> None:
    for tick, path in list(by_tick(run).items())[:-keep]:
        if tick not in spare:
            with writing(path):
                path.unlink()
