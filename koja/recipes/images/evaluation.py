"""`koja evaluate`: how near the generator is to the data, beside what is easy, and whether it merely copies."""

import copy
import logging
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from koja.data.cache import Arrays, cached_arrays
from koja.data.schedule import cut
from koja.errors import InputError
from koja.recipes.images import features
from koja.recipes.images.data import Images
from koja.recipes.images.distance import Patches, distances, patches_of
from koja.recipes.images.generator import Generator, as_bytes
from koja.recipes.images.pictures import grid, save, viewing_size
from koja.seeding import numpy_generator, reseed, torch_generator
from koja.system.devices import device_key
from koja.system.display import short

log = logging.getLogger(__name__)
_FEATURES = "on DINOv2 features"
_PICTURES = 2048
_COMPARED, _SHOWN, _NEIGHBOURS = 256, 16, 3
_COMPARED_RESOLUTION = 32
_CANDIDATES_AT_ONCE = 4096
_BLUR = 4


def generated(generator: Generator, classes: Tensor, resolution: int, *key: Any) -> Tensor:
    """As a user would get them, in whole bytes, and enlarged if the generator has yet to reach `resolution`."""
    latents = torch.randn(len(classes), generator.latent_size, generator=torch_generator("latents", *key))
    device = generator.first.weight.device
    pixels = as_bytes(generator(latents.to(device), classes.to(device))).to(classes.device)
    return _resized(pixels / 127.5 - 1, resolution)


@torch.no_grad()
def evaluate(generator: Generator, data: Images, folder: Path) -> dict[str, Any]:
    if len(data.store) < 2:
        raise InputError("Evaluating needs two pictures or more.")
    if generator.classes:
        data.require_labels()
    if generator.classes and "" in data.store.classes:
        raise InputError("The model is conditional, so its data must lie in two or more class subfolders.")
    if generator.classes and (unknown := set(data.store.classes) - set(generator.classes)):
        raise InputError(f"The model was not trained on the class {min(unknown)!r}.")
    return (
        _by_features(generator, data) | _distances(generator, data) | _nearness(generator, data, folder / "nearest.png")
    )


def _by_features(generator: Generator, data: Images) -> dict[str, Any]:
    batches, size = data.pairs(data.feature_images), data.max_resolution
    if data.feature_model is None:
        return {}
    try:
        if (count := sum(map(len, batches))) < features.LEAST_PICTURES:
            raise InputError(f"That needs {2 * features.LEAST_PICTURES} pictures or more.")
        source = data.feature_model.found
    except InputError as error:  # The other measures need no network, and no download.
        log.warning("KID, Fréchet distance, precision and recall are not measured. %s", error)
        return {_FEATURES: "not measured"}
    read = features.FeatureReader(source, data.feature_resolution, generator.first.weight.device)

    def of_real() -> Arrays:
        pictures = (data.pictures(pairs.flatten(), size) for pairs in batches)
        return Arrays({"features": read(pictures, 2 * count, "Reading real pictures").numpy()}, {})

    key = [data.fingerprint(), size, count, source.revision, read.resolution, *device_key(read.device)]
    real, other = (
        torch.tensor(cached_arrays("picture-features", key, of_real).arrays["features"]).view(count, 2, -1).unbind(1)
    )
    classes = (_class_ids(generator, data)[data.labels[pairs[:, 0]]] for pairs in batches)
    samples = read(
        (generated(generator, own, size, slot) for slot, own in enumerate(classes)), count, "Reading samples"
    )
    return {
        _FEATURES: {
            "features": f"{source.name} at {read.resolution} px. These cannot be compared with Inception's FID or KID.",
            "pictures in a set": count,
            "model": features.compare(real, samples),
            "other real pictures (the floor)": features.compare(real, other),
        }
    }


def _class_ids(generator: Generator, data: Images) -> Tensor:
    """Return the generator's number for each of the data's classes."""
    return torch.tensor([generator.classes.index(name) if generator.classes else 0 for name in data.classes])


def _distances(generator: Generator, data: Images) -> dict[str, Any]:
    untrained, size = _untrained(generator), data.max_resolution
    ids = _class_ids(generator, data)
    patches: dict[str, list[Patches]] = defaultdict(list)
    batches = data.pairs(_PICTURES if size <= 128 else _PICTURES // 4)  # a set's patches take 75 KB a picture a level
    for slot, pairs in enumerate(batches):
        batch = data.load_validation(pairs)
        sets = {
            "real": batch["real"],
            "model": generated(generator, ids[batch["classes"]], size, slot),
            "other real pictures (the floor)": batch["other"],
            "those blurred": _resized(_resized(batch["other"], size // _BLUR), size),
            "untrained generator": generated(untrained, ids[batch["classes"]], size, slot),
        }
        for name, images in sets.items():
            patches[name].append(patches_of(images, name, slot))
    real, rows = patches.pop("real"), {}
    for name, own in patches.items():
        levels = distances(real, own)
        rows[name] = {"mean": float(np.mean([*levels.values()])), **{f"{key} px": own for key, own in levels.items()}}
    return {"pictures in a set": sum(map(len, batches)), "sliced Wasserstein distance": rows}


def _untrained(generator: Generator) -> Generator:
    """Its weights are drawn on the CPU, so that they are the same for any device."""
    untrained = copy.deepcopy(generator).cpu()
    reseed("untrained")
    for layer in untrained.modules():
        getattr(layer, "reset_parameters", lambda: None)()
    return untrained.to(generator.first.weight.device)


def _nearness(generator: Generator, data: Images, file: Path) -> dict[str, Any]:
    """Copies would lie far nearer to the data than its pictures do to each other, and a collapse to one another."""
    size, count = min(data.max_resolution, _COMPARED_RESOLUTION), min(_COMPARED, len(data.store))
    samples = generator.sample(count) / 127.5 - 1
    chosen = numpy_generator("compared").permutation(len(data.store))[:count]
    small, real = _resized(samples, size), data.pictures(chosen, size)
    gaps, nearest = _nearest(torch.cat([small, real]), data, size)
    rows = []
    for sample, found in zip(_resized(samples[:_SHOWN], data.max_resolution), nearest.numpy(), strict=False):
        pictures = data.pictures(found // 2, data.max_resolution)
        rows += [sample, *(own.flip(-1) if place % 2 else own for own, place in zip(pictures, found, strict=True))]
    save(grid(as_bytes(torch.stack(rows)), 2 * (1 + nearest.shape[1]), viewing_size(data.max_resolution)), file)
    return {
        "median pixel distance to the nearest real picture": {
            "from a sample": float(gaps[:count, 0].median()),
            "from another real picture": float(gaps[count:, 1].median()),  # its first is itself
        },
        f"median pixel distance to the nearest of {count}": {
            name: float(_gaps(own, own).fill_diagonal_(torch.inf).amin(1).median())
            for name, own in (("among samples", small), ("among real pictures", real))
        },
        "samples beside their nearest real pictures": short(file),
    }


def _nearest(queries: Tensor, data: Images, size: int) -> tuple[Tensor, Tensor]:
    """The least gaps, and for each twice its picture's index, plus one if it is nearer flipped."""
    gaps, places = torch.empty(len(queries), 0), torch.empty(len(queries), 0, dtype=torch.int64)
    for indices in cut(np.arange(len(data.store)), _CANDIDATES_AT_ONCE):
        pictures = data.pictures(indices, size)
        own, flipped = torch.stack([_gaps(queries, pictures), _gaps(queries, pictures.flip(-1))]).min(0)
        gaps, places = torch.cat([gaps, own], 1), torch.cat([places, 2 * torch.from_numpy(indices) + flipped], 1)
        gaps, kept = gaps.topk(min(_NEIGHBOURS, gaps.shape[1]), largest=False)
        places = places.gather(1, kept)
    return gaps, places


def _gaps(first: Tensor, second: Tensor) -> Tensor:
    """The root mean square difference of each pair, on the scale of 0 to 255."""
    return torch.cdist(first.flatten(1), second.flatten(1)) * 127.5 / first[0].numel() ** 0.5


def _resized(images: Tensor, size: int) -> Tensor:
    return images if images.shape[-1] == size else functional.interpolate(images, size, mode="bilinear", antialias=True)
