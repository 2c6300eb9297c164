"""The keys that every recipe shares: which values they take, and which may change when a run resumes."""

import re
from datetime import timedelta
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

from koja.config.overrides import SPLIT_KEYS
from koja.errors import InputError, check_number, suggest
from koja.runs.folder import SHARED_STAGE1, flatten

_ACCELERATORS = ("cpu", "gpu", "cuda", "mps", "auto")
_STRATEGIES = ("auto", "ddp", "fsdp", "ddp_find_unused_parameters_true", "ddp_find_unused_parameters_false")
ROOT_KEYS = (
    "recipe", "run_dir", "resume", "seed", "max_ticks", "max_epochs", "bitwise", "threads",
    "checkpoint", "validation", "logger", "callbacks", "trainer", "data", "model", "choices",
)  # fmt: skip

# Lightning arguments that count batches or epochs per device, or that koja's own machinery stands in for.
_REPLACED = {
    "max_steps": "max_ticks",
    "min_steps": "max_ticks",
    "limit_train_batches": "max_ticks",
    "fast_dev_run": "a small max_ticks",
    "overfit_batches": "a small data set",
    "max_epochs": "max_epochs, at the top level",
    "min_epochs": "only max_epochs, at the top level",
    "accumulate_grad_batches": "data.micro_batch_size, which cuts the global data.batch_size",
    "sync_batchnorm": "a larger data.micro_batch_size",
    "val_check_interval": "validation.every_ticks",
    "check_val_every_n_epoch": "validation.every_ticks",
    "log_every_n_steps": "logger.every_ticks",
    "logger": "the logger group",
    "enable_checkpointing": "the checkpoint.* keys",
    "default_root_dir": "run_dir",
    "callbacks": "the callbacks key",
    "use_distributed_sampler": "the data module's schedule",
    "reload_dataloaders_every_n_epochs": "the data module's schedule",
    "barebones": "trainer.enable_progress_bar=false",
}
_TEMPLATE_KEYS = {"ckpt_path": "resume=", "task_name": "recipe", "test": "`koja evaluate`", "train": "`koja evaluate`"}
"""lightning-hydra-template's."""

# These leave the weights as they are. The budget and the data are checked apart, once the data has been read.
_MAY_CHANGE = (
    "run_dir", "resume", "recipe", "choices.*", "max_ticks", "max_epochs", "checkpoint.*", "validation.*", "logger.*",
    "*data.path", *SPLIT_KEYS, "data.repository", "*data.num_workers", "*data.num_workers.*",
    "*data.encoding*", "*data.*.file", "*data.*.table", "*data.*.version", "*data.*_column",
    "data.validation_images",
    "trainer.accelerator", "trainer.devices", "trainer.num_nodes", "trainer.strategy", "trainer.max_time",
    "trainer.enable_*", "trainer.profiler", "trainer.detect_anomaly", "trainer.num_sanity_val_steps",
    "trainer.limit_val_batches", "trainer.inference_mode",
)  # fmt: skip


def refuse_replaced_key(key: str) -> None:
    if key.startswith("trainer.") and (instead := _REPLACED.get(key.removeprefix("trainer."))):
        raise InputError(f"{key} has no place in a run that counts ticks over all devices. Use {instead}.")


def refuse_template_key(key: str) -> None:
    if key in _TEMPLATE_KEYS:
        raise InputError(f"There is no key {key}. Use {_TEMPLATE_KEYS[key]} instead.")


def check_settings(config: dict[str, Any]) -> None:
    for key in ROOT_KEYS:
        if key not in config:
            raise InputError(f"The config has no {key}.")
    for key in ("checkpoint", "validation", "logger", "callbacks", "trainer"):
        if not isinstance(config[key], dict):
            raise InputError(f"{key} must be a mapping of keys; got {config[key]!r}.")
    if not re.fullmatch(r"\w[\w .-]*", str(config["recipe"])):
        raise InputError(f"recipe names a folder under outputs/, and cannot be {config['recipe']!r}.")
    if not isinstance(config["bitwise"], bool):
        raise InputError(f"bitwise must be true or false; got {config['bitwise']!r}.")
    _check_stage(config, "")
    if config.get("stage1") is not None:
        _check_stage(config["stage1"], "stage1.")
    values = flatten(config)
    for key in ("threads", "checkpoint.every_ticks", "validation.every_ticks", "logger.every_ticks"):
        if values.get(key) is not None:
            check_number(key, values[key], whole=True, at_least=1)
    if values.get("checkpoint.every_seconds") is not None:
        check_number("checkpoint.every_seconds", values["checkpoint.every_seconds"], above=0)
    check_number("checkpoint.keep", values.get("checkpoint.keep"), whole=True, at_least=1)
    _check_trainer(config["trainer"])
    if config["trainer"]["strategy"] == "fsdp":
        if config["bitwise"]:
            raise InputError(
                "Under fsdp the order of additions follows the device count. For bitwise, use trainer=ddp."
            )
        if str(config["trainer"].get("precision")) in ("16", "16-mixed"):
            raise InputError("fsdp has no loss scaling. Use trainer.precision=bf16-mixed.")


def _check_stage(stage: Any, prefix: str) -> None:
    for key in ("data", "model"):
        if not isinstance(stage, dict) or not isinstance(stage.get(key), dict) or "_target_" not in stage[key]:
            raise InputError(f"{prefix}{key} needs a _target_.")
    check_number(f"{prefix}seed", stage.get("seed"), whole=True)
    # 1e6 is a natural way to write a budget.
    if isinstance(stage.get("max_ticks"), float) and stage["max_ticks"].is_integer():
        stage["max_ticks"] = int(stage["max_ticks"])
    if stage.get("max_ticks") is not None:
        check_number(f"{prefix}max_ticks", stage["max_ticks"], whole=True, at_least=1, at_most=10**15)
    if stage.get("max_epochs") is not None:
        check_number(f"{prefix}max_epochs", stage["max_epochs"], above=0, at_most=10**9)
    if isinstance(stage["model"].get("lr"), int | float | str):
        check_number(f"{prefix}model.lr", stage["model"]["lr"], at_least=0)


def _check_trainer(trainer: dict[str, Any]) -> None:
    for key in trainer:
        refuse_replaced_key(f"trainer.{key}")
    for key, choices in (("accelerator", _ACCELERATORS), ("strategy", _STRATEGIES)):
        if trainer.get(key) not in choices:
            raise InputError(f"There is no trainer.{key}={trainer.get(key)}.{suggest(str(trainer.get(key)), choices)}")
    if not isinstance(trainer.get("tf32"), bool | None):
        raise InputError(f"trainer.tf32 must be true, false or null; got {trainer['tf32']!r}.")
    devices = trainer.get("devices")
    if isinstance(devices, list) and devices:
        for device in devices:
            check_number("Each of trainer.devices", device, whole=True, at_least=0)
    elif devices not in ("auto", -1):
        check_number("trainer.devices", devices, whole=True, at_least=1, at_most=1024)
    check_number("trainer.num_nodes", trainer.get("num_nodes"), whole=True, at_least=1)
    for key in ("limit_val_batches", "gradient_clip_val"):
        if trainer.get(key) is not None:
            check_number(f"trainer.{key}", trainer[key], at_least=0)
    time_limit_seconds(trainer.get("max_time"))


def time_limit_seconds(max_time: Any) -> float | None:
    """Lightning's DD:HH:MM:SS and {hours: 2}; also HH:MM:SS, or a number of seconds."""
    if max_time is None:
        return None
    try:
        if isinstance(max_time, dict):
            seconds = timedelta(**max_time).total_seconds()
        else:
            parts = [float(part) for part in reversed(str(max_time).split(":"))]
            units = {1: (1,), 3: (1, 60, 3600), 4: (1, 60, 3600, 86400)}[len(parts)]
            seconds = sum(part * unit for part, unit in zip(parts, units, strict=True))
    except (TypeError, ValueError, KeyError, OverflowError):
        raise InputError(f"trainer.max_time must be DD:HH:MM:SS, HH:MM:SS or seconds; got {max_time!r}.") from None
    check_number("trainer.max_time", seconds, at_least=0)
    return seconds


@cache
def may_change(key: str) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in _MAY_CHANGE)


def comparable(config: dict[str, Any]) -> dict[str, Any]:
    """By dotted key. A sweep's shared stage 1 is named by its config, and is the same wherever the sweep is moved."""
    values = flatten(config)
    if (stage1 := Path(str(values.get("stage1.run")))).parent.name == SHARED_STAGE1:
        values["stage1.run"] = f"{SHARED_STAGE1}/{stage1.name}"
    return values


def refuse_changes(stored: dict[str, Any], wanted: dict[str, Any], where: object) -> None:
    """Refuse, naming them all, the differences that would change a run's result."""
    before, after = comparable(stored), comparable(wanted)
    differences = [
        f"  {key}: {before.get(key)!r} in the run, {after.get(key)!r} now"
        for key in {**before, **after}
        if before.get(key) != after.get(key) and not may_change(key)
    ]
    if differences:
        raise InputError(
            "\n".join([f"{where} holds a run with another config:", *differences])
            + "\nOnly devices, workers, logging, saving, the data's place and a larger budget may change. "
            "For a new run, choose another run_dir."
        )
