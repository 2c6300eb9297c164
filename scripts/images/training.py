"""Training beside pro-gan-pth: the same layers, channels, batches and WGAN-GP, through the same stages and fades.

It pins an old torch, and runs on the present one with one patch: pip install --no-deps pro-gan-pth==3.4
"""

import contextlib
import io
import time
from itertools import islice
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from koja.recipes.images.critic import Critic
from koja.recipes.images.data import Images
from koja.recipes.images.generator import Generator
from koja.runs.targets import build
from scripts.images.loading import default_config, image_folder_loader
from scripts.running import spread
from scripts.stopwatch import training_seconds


def rate_beside_pro_gan_pth(folder: Path, images: int, rounds: int, work: Path) -> None:
    budget = f"data.images_per_stage={images}"
    config = default_config(folder, budget)
    data: Images = build(config["data"], "data")
    generator: Generator = build(config["model"]["network"], "model.network", spec=data.spec())
    theirs = _their_gan(generator)
    sizes = [sum(map(torch.numel, own.parameters())) for own in (generator, Critic(generator.channels, 0))]
    print(
        "Weights: koja",
        sizes,
        "pro-gan-pth",
        [sum(map(torch.numel, own.parameters())) for own in (theirs.gen, theirs.dis)],
    )
    total, rates, ratios = data.growth.ticks_before(data.growth.steps_in_all), [], []
    for attempt in range(rounds):
        ours = training_seconds(
            work / str(attempt), "experiment=gan_plain", f"data.path={folder}", "gan_loss=wgan_gp", "threads=2", budget
        )
        ratios.append(_their_seconds(theirs, data, folder) / ours)
        rates.append(total / ours)
    print(f"Images trained a second: {spread(rates)}; against pro-gan-pth: {spread(ratios, '×')}")


def _their_gan(like: Generator) -> Any:
    from pro_gan_pytorch import custom_layers, gan, networks

    custom_layers.EqualizedConvTranspose2d._output_padding = lambda *_: 0  # torch has changed its arguments
    depth = len(like.channels) + 1
    channels = mock.patch.object(networks, "nf", lambda stage: like.channels[max(4, 2 << stage)])
    with channels, contextlib.redirect_stdout(io.StringIO()):
        return gan.ProGAN(
            networks.Generator(depth, 3, like.latent_size), networks.Discriminator(depth, 3, like.channels[4])
        )


def _their_seconds(gan: Any, data: Images, folder: Path) -> float:
    """The steps of its `train`, without the logging and the sample grids."""
    from pro_gan_pytorch.custom_layers import update_average
    from pro_gan_pytorch.losses import WganGP

    torch.set_num_threads(2)
    critic, generator = (torch.optim.Adam(own.parameters(), 1e-3, (0.0, 0.99)) for own in (gan.dis, gan.gen))
    loaders = [image_folder_loader(folder, data.max_resolution, stage.batch_size) for stage in data.stages]
    started = time.perf_counter()
    for stage, first_step, loader in zip(data.stages, data.growth.first_steps, loaders, strict=True):
        for step, (real, _) in enumerate(islice(loader, stage.steps), first_step):
            shared = torch.randn(len(real), gan.latent_size), real, stage.resolution.bit_length() - 1
            gan.optimize_discriminator(WganGP(), critic, *shared, data.growth.place(step).fade)
            gan.optimize_generator(WganGP(), generator, *shared, data.growth.place(step).fade)
            update_average(gan.gen_shadow, gan.gen, gan.ema_beta)
    return time.perf_counter() - started
