"""Find the device that a user names, and help a step avoid waiting for it.

Reading a GPU's tensor makes the host wait for every queued kernel.
"""

import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from koja.errors import InputError

_READ_FREELY = ("cpu",)


def ask_the_driver() -> None:
    """Lightning has torch count GPUs by NVML, which also counts those that CUDA cannot start on, and is slow."""
    os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)


def cuda_trouble() -> str | None:
    """Say why CUDA cannot be used, if it cannot. A process that has asked can no longer fork one that uses CUDA."""
    ask_the_driver()
    with warnings.catch_warnings(action="ignore"):
        if torch.cuda.is_available():
            return None
        if torch.cuda.device_count():
            return (
                f"this machine has a GPU, but CUDA {torch.version.cuda}, which this torch is built for, does not start "
                "on it. The usual cause is an NVIDIA driver that is too old: update it, or install a torch that is "
                "built for the CUDA version that nvidia-smi shows"
            )
    return "torch finds no CUDA device here" if torch.backends.cuda.is_built() else "this torch is built without CUDA"


def find_device(name: str | torch.device) -> torch.device:
    """Return the device that `--device` or `device=` names, or say why it cannot be used."""
    if name == "auto":
        name = "cuda" if cuda_trouble() is None else "mps" if torch.backends.mps.is_available() else "cpu"
    if not (match := re.fullmatch("(cpu|mps)(?::0)?|cuda(?::([0-9]{1,9}))?", str(name))):
        raise InputError(f"{name!r} is no device. Choose cpu, cuda, cuda:N for the GPU with the number N, mps or auto.")
    if match[1] == "mps" and not torch.backends.mps.is_available():
        raise InputError("Cannot use the device mps: torch finds no GPU of Apple's here. Choose cpu or auto.")
    if match[1]:
        return torch.device(match[1])
    if (cause := cuda_trouble()) is not None:
        raise InputError(f"Cannot use the device {name}: {cause}. Choose cpu or auto.")
    if match[2] and int(match[2]) >= (count := torch.cuda.device_count()):
        present = "cuda:0" if count == 1 else f"cuda:0 to cuda:{count - 1}"
        raise InputError(f"Cannot use the device {name}: this machine has only {present}.")
    return torch.device("cuda", int(match[2])) if match[2] else torch.device("cuda")


def is_free_to_read(place: Tensor | torch.device) -> bool:
    """Tell whether the host can read values there without waiting. If so, code may branch on them, to skip padding."""
    return (place.device if isinstance(place, Tensor) else place).type in _READ_FREELY


def is_out_of_memory(error: BaseException) -> bool:
    """On the CPU and on MPS, torch raises a plain RuntimeError."""
    has_the_words = any(words in str(error) for words in ("out of memory", "can't allocate memory"))
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and has_the_words
    )


def send(values: Tensor | Sequence[Any], device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Copy values from the host to `device` without waiting for it, as `torch.tensor(values, device=device)` would."""
    tensor = torch.as_tensor(values, dtype=dtype)
    if device.type == "cuda" and tensor.is_cpu:
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=device.type not in ("cpu", "mps"))


def cache_device(name: object) -> torch.device:
    """Read `data.cache_device`. It is part of a run's identity, so it cannot be `auto`. Each rank uses its own GPU."""
    if name not in (None, "cpu", "cuda", "mps"):
        raise InputError(f"data.cache_device must be cpu, cuda or mps; got {name!r}.")
    if name == "cuda" and (cause := cuda_trouble()) is not None:
        raise InputError(f"data.cache_device=cuda, but {cause}. Set it to cpu, with amend=true if you resume a run.")
    return find_device(str(name or "cpu"))


def device_key(device: torch.device) -> list[str]:
    """Return what a cache's key needs, since each kind of device rounds in its own way."""
    return (
        [] if device.type == "cpu" else [torch.cuda.get_device_name(device) if device.type == "cuda" else device.type]
    )


@contextmanager
def without_tf32() -> Iterator[None]:
    """A cache must be the same whether or not the trainer has turned TF32 on yet."""
    before = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = before
