"""The loader beside ImageFolder, each in one process with one thread, at the default batch size."""

import time
import warnings
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from koja.config.compose import Request
from koja.config.overrides import parse
from koja.config.stages import Config
from koja.data.loader import TrainingLoader, TrainingSteps
from koja.recipes.images.data import Images
from koja.runs.targets import build
from scripts.running import spread

_IMAGES = {"koja": 64_000, "ImageFolder": 1600}


def default_config(folder: Path, *overrides: str) -> Config:
    return Request([*map(parse, ("experiment=gan_plain", f"data.path={folder}", *overrides))]).compose()


def image_folder_loader(folder: Path, resolution: int, batch_size: int) -> DataLoader[Any]:
    warnings.filterwarnings("ignore", "Palette images with Transparency")
    steps = transforms.Resize(resolution), transforms.RandomHorizontalFlip(), transforms.ToTensor()
    pictures = ImageFolder(str(folder), transforms.Compose([*steps, transforms.Normalize(0.5, 0.5)]))
    return DataLoader(pictures, batch_size, shuffle=True, drop_last=True)


def rate_beside_image_folder(folder: Path, rounds: int) -> None:
    torch.set_num_threads(1)
    data: Images = build(default_config(folder, f"data.images_per_stage={_IMAGES['koja']}")["data"], "data")
    for stage, first_step in zip(data.stages, data.growth.first_steps, strict=True):
        loaders: dict[str, Iterable[Any]] = {
            "koja": TrainingLoader(TrainingSteps(data, data.growth, 0, data.budget_steps), first_step, workers=0),
            "ImageFolder": image_folder_loader(folder, stage.resolution, stage.batch_size),
        }
        rates = [
            [_rate(loader, _IMAGES[name] // stage.batch_size) * stage.batch_size for name, loader in loaders.items()]
            for _ in range(rounds)
        ]
        ours, theirs = zip(*rates, strict=True)
        print(
            f"{stage.resolution} px: {spread([own / other for own, other in rates], '×')}; "
            f"images a second, at best: koja {max(ours):,.0f}, ImageFolder {max(theirs):,.0f}"
        )


def _rate(loader: Iterable[Any], batches: int) -> float:
    started = time.perf_counter()
    return sum(1 for _ in islice(loader, batches)) / (time.perf_counter() - started)
