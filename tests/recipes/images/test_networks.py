import pytest
import torch
from torch.nn import functional

from koja.config.compose import Request
from koja.config.overrides import parse
from koja.errors import InputError
from koja.recipes.images import augment, layers
from koja.recipes.images.critic import Critic
from koja.recipes.images.distance import distances, laplacian_pyramid, patches_of
from koja.recipes.images.generator import Generator
from koja.recipes.images.losses import NonSaturatingLoss, WassersteinLoss
from koja.runs.targets import build
from koja.seeding import reseed

NO_CLASSES = torch.zeros(8, dtype=torch.int64)


@pytest.fixture(autouse=True)
def seeded():
    reseed(0)


def generator(resolution=16, fade=1.0, **options):
    spec = {"max_resolution": 32, "classes": ["cat", "dog"]}
    network = Generator(spec, latent_size=8, channel_base=256, max_channels=16, **options)
    network.resolution, network.fade = resolution, fade
    return network


def test_the_fused_convolutions_equal_resizing_and_convolving_apart():
    maps, up, down = torch.randn(2, 5, 8, 8), layers.UpConvolution(5, 7), layers.DownConvolution(5, 7)
    scale = (2 / (5 * 9)) ** 0.5
    torch.testing.assert_close(up(maps), functional.conv2d(layers.doubled(maps), up.weight * scale, padding=1))
    torch.testing.assert_close(down(maps), layers.halved(functional.conv2d(maps, down.weight * scale, padding=1)))


def test_weights_have_unit_variance_and_get_hes_scale_at_run_time():
    for layer, shape in ((layers.Dense(200, 90), (99, 200)), (layers.Convolution(200, 90, 1), (4, 200, 5, 5))):
        assert layer.weight.std().item() == pytest.approx(1, abs=0.03)
        assert layer(torch.randn(shape)).var().item() == pytest.approx(2, abs=0.15)
    torch.testing.assert_close(layers.pixel_norm(9 * torch.randn(2, 6, 4, 4)).square().mean(1), torch.ones(2, 4, 4))


@pytest.mark.parametrize("count", [1, 3, 4, 8, 11])
def test_the_deviation_is_that_of_each_group_of_four(count):
    maps = torch.randn(count, 5, 4, 4)
    expected = torch.cat([group.std(0, correction=0).mean().expand(len(group)) for group in maps.split(4)])
    torch.testing.assert_close(layers.with_group_deviation(maps)[:, 5, 2, 1], expected, atol=2e-4, rtol=0)


def test_growing_changes_nothing_until_the_fade_begins():
    network, latents = generator(8), torch.randn(8, 8)
    critic, coarse, real = Critic(network.channels, 0), network(latents), torch.randn(8, 3, 16, 16)
    ends = []
    for network.resolution, network.fade in ((16, 0.0), (16, 1.0), (16, 0.25)):
        ends.append(network(latents))
    torch.testing.assert_close(ends[0], layers.doubled(coarse))
    torch.testing.assert_close(ends[2], 0.75 * ends[0] + 0.25 * ends[1])
    torch.testing.assert_close(critic(real, NO_CLASSES, 0.0), critic(layers.halved(real), NO_CLASSES, 1.0))
    assert not torch.allclose(critic(real, NO_CLASSES, 0.5), critic(real, NO_CLASSES, 0.0))
    torch.testing.assert_close(layers.faded(real, 0.25), 0.75 * layers.doubled(layers.halved(real)) + 0.25 * real)


def test_the_losses_on_a_critic_whose_slope_is_known():
    real, fake = torch.ones(4, 3, 2, 2), torch.zeros(4, 3, 2, 2)

    def score(images):
        return 3 * images[:, 0, 0, 0]

    assert WassersteinLoss().critic(score, real, fake, 0).item() == pytest.approx(-3 + 10 * 2**2 + 0.001 * 3**2)
    lazy, plain = NonSaturatingLoss(r1_weight=2, r1_every=4), 0.6931 + 0.0486
    assert [lazy.critic(score, real, fake, step).item() for step in range(3, 6)] == pytest.approx(
        [plain, plain + 4 * 3**2, plain], abs=1e-3
    )
    for loss in (lazy, WassersteinLoss()):
        assert loss.generator(torch.ones(2)) < loss.generator(torch.zeros(2))


@pytest.mark.parametrize("name", ["colour", "translation", "cutout"])
def test_an_augmentation_differs_by_picture_and_passes_gradients(name):
    (change,) = augment.augmentations([name])
    images = torch.randn(1, 3, 16, 16).repeat(8, 1, 1, 1).requires_grad_()
    changed = change(images)
    assert len({own.detach().numpy().tobytes() for own in changed}) > 4
    assert torch.autograd.grad(changed.square().sum(), images)[0].count_nonzero() > images.numel() / 2
    with pytest.raises(InputError, match="Did you mean colour"):
        augment.augmentations("color")


def test_samples_follow_the_seed_and_not_the_count():
    network = generator()
    many = network.sample(300, seed=1)
    assert (many.shape, many.dtype) == ((300, 3, 16, 16), torch.uint8)
    assert torch.equal(network.sample(3, seed=1), many[:3])
    assert len(torch.cat([many, network.sample(3, seed=2)]).unique(dim=0)) == 303


def test_a_walk_passes_through_the_samples_in_small_steps():
    network = generator()
    ends, walk = network.sample(3).float(), network.sample(21, interpolate=10).float()
    torch.testing.assert_close(walk[::10], ends, atol=1, rtol=0)
    assert 0 < walk.diff(dim=0).abs().mean() < ends.diff(dim=0).abs().mean() / 3


def test_classes_reach_both_networks():
    network = generator(conditional=True)
    cats, dogs, mixed = (network.sample(2, class_name=name) for name in ("cat", "dog", None))
    assert not torch.equal(cats[0], dogs[0])
    assert torch.equal(mixed, torch.stack([cats[0], dogs[1]]))
    critic, real = Critic(network.channels, 2), torch.randn(8, 3, 8, 8)
    assert (critic(real, NO_CLASSES, 1.0) != critic(real, NO_CLASSES + 1, 1.0)).all()
    with pytest.raises(InputError, match="Did you mean cat"):
        network.sample(class_name="cats")
    with pytest.raises(InputError, match="conditional=true"):
        generator().sample(class_name="cat")


def test_the_distance_sees_structure_and_not_brightness():
    def distance(first, second):
        return distances([patches_of(first, 1)], [patches_of(second, 2)])

    first, second = torch.randn(2, 64, 3, 32, 32)
    floor, blocky = distance(first, second), distance(first, layers.doubled(second[..., :16, :16]))
    assert list(floor) == [32, 16]
    assert blocky[32] > 2 * floor[32]
    assert distance(first, 3 * second + 1) == pytest.approx(floor, rel=0.01)
    assert distances([patches_of(first, 1)], [patches_of(first, 1)]) == {32: 0, 16: 0}
    # Two samples of n normal values differ by about 1.82 / √n in their sorted order.
    small = torch.randn(2, 256, 3, 16, 16)
    assert 1820 / (256 * 128) ** 0.5 < distance(*small)[16] < 3 * 1820 / (256 * 128) ** 0.5


def test_a_flat_picture_has_no_detail_in_its_pyramid():
    *details, base = laplacian_pyramid(torch.full((1, 3, 64, 64), 0.5))
    assert [(level.shape[-1], level.abs().max() < 1e-6) for level in details] == [(64, True), (32, True)]
    torch.testing.assert_close(base, torch.full((1, 3, 16, 16), 0.5))


def test_the_reference_set_up_has_the_papers_settings_and_size():
    config = Request([parse("experiment=gan_reference")]).compose()
    data = build(config["data"], "data")
    assert [stage.batch_size for stage in data.stages] == [128, 128, 64, 32, 16, 8, 4, 4]
    assert ({stage.images for stage in data.stages}, data.fade_share) == ({1_200_000}, 0.5)
    with torch.device("meta"):
        network = build(config["model"]["network"], "network", spec={"max_resolution": 1024, "classes": [""]})
        module = build(config["model"], "model", network=network)
        network.resolution = 1024
        assert module.critic(network(torch.randn(4, 512)), None, 0.5).shape == (4,)
    assert (module.lr, module.betas, module.loss.penalty_weight, module.loss.drift) == (0.001, (0, 0.99), 10, 0.001)
    for player in (network, module.critic):
        assert round(sum(weight.numel() for weight in player.parameters()) / 1e6, 1) == 23.1
