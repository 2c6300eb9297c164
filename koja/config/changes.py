"""Which keys may change when a run resumes: koja's own, listed here, and those that a data module declares."""

from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from koja.config.stages import Config, StageConfig, sections, with_portable_base_run
from koja.contract import DataOffer
from koja.errors import InputError
from koja.runs.folder import flatten
from koja.runs.targets import locate
from koja.runs.trust import check_trust

# These leave the weights as they are. The budget and the data are checked later, once the data has been read.
_MAY_CHANGE = (
    "run_dir", "resume", "recipe", "choices.*", "max_ticks", "max_epochs", "checkpoint.*", "validation.*", "logger.*",
    "*data.num_workers", "*data.num_workers.*",
    *(f"*data.{key}" for key in (*DataOffer.path_keys, *DataOffer.keys_that_may_change)),
    "trainer.accelerator", "trainer.devices", "trainer.num_nodes", "trainer.strategy", "trainer.max_time",
    "trainer.enable_*", "trainer.profiler", "trainer.detect_anomaly", "trainer.num_sanity_val_steps",
    "trainer.limit_val_batches", "trainer.inference_mode",
)  # fmt: skip
_FIXED_DATA_KEYS = ("_target_", "batch_size", "micro_batch_size")


@cache
def may_always_change(key: str) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in _MAY_CHANGE)


def may_change(key: str, config: Config, *, is_stored: bool) -> bool:
    """Say whether `key` may change. The data module is imported, which takes seconds, only if it has a say."""
    if may_always_change(key):
        return True
    for stage in sections(config):
        name = key.removeprefix(stage.key("data."))
        if name != key and name.partition(".")[0] not in _FIXED_DATA_KEYS:
            offer = data_offer(stage, config, is_stored=is_stored)
            return any(fnmatchcase(name, pattern) for pattern in (*offer.path_keys, *offer.keys_that_may_change))
    return False


def data_offer(stage: StageConfig, config: Config, *, is_stored: bool) -> type[DataOffer]:
    """Import the stage's data module for its declarations. A stored config may be a stranger's, so it is checked."""
    if is_stored:
        check_trust(config, "The stored config")
    target = locate(stage.values["data"]["_target_"], stage.key("data"))
    return target if isinstance(target, type) and issubclass(target, DataOffer) else DataOffer


def comparable(config: Config) -> dict[str, Any]:
    return with_portable_base_run(flatten(config))


def differences(stored: Config, wanted: Config) -> dict[str, tuple[Any, Any]]:
    """Map each dotted key on which two configs differ to its two values."""
    before, after = comparable(stored), comparable(wanted)
    return {key: (before.get(key), after.get(key)) for key in before | after if before.get(key) != after.get(key)}


def refuse_changes(stored: Config, wanted: Config, where: object, *, is_stored: bool) -> None:
    """Refuse the differences that would change a run's result, and name them all."""
    refused = [
        f"  {key}: {before!r} in the run, {after!r} now"
        for key, (before, after) in differences(stored, wanted).items()
        if not may_change(key, wanted, is_stored=is_stored)
    ]
    if refused:
        raise InputError(
            "\n".join([f"{where} holds a run with another config:", *refused])
            + "\nOnly devices, workers, logging, saving, the data's place and a larger budget may change. "
            "For a new run, choose another run_dir."
        )
