"""A run is a list of segments. Each is a stage, with the settings that hold from some tick on.

A new run has one segment for each stage, and a larger budget adds one. The list is stored with the run, so that a run
which was changed on its way can still be trained again, from any of its checkpoints, to the same result.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from koja.errors import InputError


@dataclass
class Segment:
    stage: str
    from_tick: int
    """The tick of the whole run at which the segment begins."""
    max_ticks: int
    """The stage's budget while this segment holds. It is in ticks, however it was typed."""


def read_segments(stored: Any, fresh: Sequence[Segment], source: object) -> list[Segment]:
    """Convert a stored list, and check it against the `fresh` segments that a new run of this config would have."""
    try:
        segments: list[Any] = [OmegaConf.to_object(OmegaConf.merge(Segment, entry)) for entry in stored]
    except (OmegaConfBaseException, TypeError, ValueError) as error:
        raise InputError(f"{source} has a damaged list of segments: {str(error).splitlines()[0]}.") from error
    ticks, stages = [segment.from_tick for segment in segments], len(fresh)
    starts = [(segment.stage, segment.from_tick) for segment in segments[:stages]]
    if segments and (
        starts != [(segment.stage, segment.from_tick) for segment in fresh]
        or any(segment.stage != fresh[-1].stage for segment in segments[stages:])
        or ticks != sorted(set(ticks))
    ):
        raise InputError(f"{source} has a damaged list of segments: they do not fit the run's stages.")
    return segments


def continue_segments(history: Sequence[Segment], fresh: Sequence[Segment], tick: int) -> list[Segment]:
    """Return the segments of a run that has had `history`, and goes on from `tick` towards the budget of `fresh`."""
    wanted = fresh[-1]
    if history[-1].max_ticks == wanted.max_ticks:
        return list(history)
    if tick <= wanted.from_tick:
        return list(fresh)
    trained = [segment for segment in history if segment.from_tick < tick]
    return trained if trained[-1].max_ticks == wanted.max_ticks else [*trained, replace(wanted, from_tick=tick)]
