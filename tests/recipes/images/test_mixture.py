"""The codes that a generator draws from, and its loss for reconstructing real pictures."""

import numpy as np
import pytest
import torch
from PIL import Image
from support import koja
from support.pictures import write

import koja as library
from koja.errors import InputError
from koja.recipes.images.generator import Generator
from koja.recipes.images.layers import clipped
from koja.recipes.images.mixture import Mixture, thumbnails
from koja.recipes.images.module import ProGan
from koja.recipes.images.reconstruction import Reconstruction
from koja.seeding import reseed

WEIGHTS = {"pixel_weight": 0, "feature_weight": 0, "roughness_weight": 0, "noise": 0, "new_share": 0}


@pytest.fixture(autouse=True)
def seeded():
    reseed(0)


def greys(*counts, noise=0.05):
    """Thumbnails of so many dark, middle and light pictures."""
    levels = torch.tensor([-0.8, 0, 0.8])[: len(counts)].repeat_interleave(torch.tensor(counts))
    return thumbnails(levels[:, None, None, None] + noise * torch.randn(len(levels), 3, 8, 8))


def fitted(*classes, components=32):
    mixture = Mixture(components, 8, len(classes))
    mixture.fit(lambda label, count: (torch.cat(classes) if label is None else classes[label])[:count])
    return mixture


def test_codes_fall_near_the_real_ones_as_often_as_those_occur_and_on_none_of_them():
    mixture = fitted(real := greys(100, 300))
    codes, own = mixture(torch.randn(4000, 8), None), mixture.encode(real)
    gaps, nearest = torch.cdist(codes, own).min(1)
    assert (nearest < 100).float().mean().item() == pytest.approx(0.25, abs=0.03)
    assert 1e-3 < gaps.min() < gaps.max() < 0.25 * torch.dist(own[0], own[-1])
    assert own.std().item() == pytest.approx(1, abs=0.05)


def test_each_class_has_its_own_codes():
    dark, light = greys(40, 0, 40).chunk(2)
    mixture, classes = fitted(dark, light), torch.arange(200) % 2
    centres = torch.stack([mixture.encode(own).mean(0) for own in (dark, light)])
    assert torch.equal(torch.cdist(mixture(torch.randn(200, 8), classes), centres).argmin(1), classes)


def test_a_picture_that_is_unlike_all_others_gets_no_component_that_would_copy_it():
    mixture = fitted(real := greys(63, 0, 1))
    assert torch.cdist(mixture(torch.randn(2000, 8), None), mixture.encode(real[-1:])).min() > 1e-3


@pytest.mark.parametrize("count", [1, 3, 50])
def test_pictures_that_are_all_the_same_give_finite_codes(count):
    assert fitted(greys(count, noise=0))(torch.randn(9, 8), None).isfinite().all()


def test_groups_without_variety_are_reported_by_class():
    varied, repeated = greys(64), torch.cat([greys(48), greys(0, 0, 16, noise=0)])
    shares = Mixture(32, 8, 3).fit(lambda label, count: (varied, repeated, varied[:2])[label or 0])
    assert shares == [0, 0.25, 1]


def test_few_components_are_still_fitted_to_all_the_pictures():
    mixture = fitted(real := greys(100, 0, 100), components=1)
    torch.testing.assert_close(mixture.means[0, 0], mixture.encode(real).mean(0), atol=1e-4, rtol=0)


def test_other_pictures_get_axes_of_their_own_that_keep_the_meaning_of_a_code():
    def pictures(count, colour):
        return thumbnails(torch.randn(count, 1, 2, 2) + colour * torch.randn(count, 3, 1, 1))

    mixture, grey, coloured = fitted(pictures(400, 0)), pictures(50, 0), pictures(400, 0.5)
    before = mixture.encode(grey)
    mixture.fit(lambda label, count: coloured)
    gaps = (torch.pdist(own.encode(coloured)) for own in (mixture, fitted(coloured)))
    torch.testing.assert_close(*gaps, atol=1e-3, rtol=0)
    assert torch.cosine_similarity(mixture.encode(grey), before).mean() > 0.9


def test_only_reconstructions_are_compared_with_their_pictures():
    loss, real = Reconstruction(**WEIGHTS | {"pixel_weight": 10, "feature_weight": 2, "new_share": 0.25}), torch.ones(4)
    real, is_redrawn = real[:, None, None, None].expand(4, 3, 8, 8), torch.tensor([True, True, True, False])
    assert loss.loss(real, real / 2, is_redrawn, [torch.ones(4)] * 3, 1).item() == pytest.approx(0.75 * (5 + 6))
    codes, is_redrawn = loss.codes(torch.ones(2000, 2), torch.zeros(2000, 2))
    assert torch.equal(codes[:, 0].bool(), is_redrawn)
    assert is_redrawn.float().mean().item() == pytest.approx(0.75, abs=0.03)


def test_roughness_objects_to_faint_noise_and_to_blur_but_not_to_where_the_edges_are():
    loss, real = Reconstruction(**WEIGHTS | {"roughness_weight": 1}), torch.ones(2, 3, 8, 8)
    real[..., :3] = -1
    fakes = real.flip(-1), real + 0.04 * torch.randn_like(real), (real + real.roll(1, -1)) / 2
    moved, noisy, blurred = (loss.loss(real, fake, torch.ones(2), [], 1).item() for fake in fakes)
    assert moved == 0 < 0.3 < min(noisy, blurred)


def test_what_is_clipped_is_exactly_white_and_can_still_be_pulled_back():
    (images := clipped(values := torch.tensor([0.3, 1.7, -9.0], requires_grad=True))).sum().backward()
    assert (images.tolist(), values.grad.tolist()) == ([values[0].item(), 1, -1], pytest.approx([1, 0.1, 0.1]))


@pytest.mark.parametrize(("components", "reconstruction"), [(4, None), (None, Reconstruction(**WEIGHTS))])
def test_a_mixture_and_reconstruction_are_refused_apart(components, reconstruction):
    spec = {"max_resolution": 8, "classes": [""]}
    network = Generator(spec, latent_size=4, channel_base=8, max_channels=8, components=components)
    with pytest.raises(InputError, match=r"model\.reconstruction=null model\.network\.components=null"):
        ProGan(network, loss=None, lr=1, reconstruction=reconstruction)


def test_the_mixture_follows_the_data_of_an_amended_run_and_of_one_that_starts_from_another(run, tmp_path):
    shades = {"dark": range(12), "light": range(240, 252)}
    for name, levels in shades.items():
        write(tmp_path / name, {f"{level}.png": Image.new("L", (8, 8), level) for level in levels})

    def brightness(run):
        mixture = library.load(run).mixture
        codes = mixture(torch.randn(50, mixture.axes.shape[1]), None)
        return ((codes @ mixture.axes.pinverse() + mixture.mean_thumbnail).mean().item() + 1) * 127.5

    tiny = "train", "experiment=gan_tiny", "max_ticks=12"
    dark, light = (f"data.path={tmp_path / name}" for name in shades)
    koja(*tiny, dark, f"run_dir={run}")
    before = brightness(run)
    koja(*tiny, light, f"init_from={run}", f"run_dir={tmp_path / 'tuned'}")
    koja(*tiny, dark, f"init_from={run}", "model.network.latent_size=5", f"run_dir={tmp_path / 'narrow'}")
    koja("train", f"resume={run}", "amend=true", light, "max_ticks=24")
    found = [before, *map(brightness, (tmp_path / "narrow", tmp_path / "tuned", run))]
    assert found == pytest.approx([np.mean(shades[name]) for name in ("dark", "dark", "light", "light")], abs=3)


def test_a_folder_of_one_repeated_picture_gets_a_warning(run, tmp_path):
    path = write(tmp_path / "data", {f"{number}.png": Image.new("L", (8, 8)) for number in range(12)})
    trained = koja("train", "experiment=gan_tiny", "max_ticks=12", f"data.path={path}", f"run_dir={run}")
    assert "Many pictures of the data are repeated" in trained.stderr
