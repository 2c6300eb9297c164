import pytest
import torch
from safetensors.torch import save_file
from torchvision.models import resnet18

from koja.errors import InputError
from koja.recipes.images.guide import Guide
from koja.recipes.images.layers import for_imagenet
from koja.recipes.images.module import ProGan

OPTIONS = {"weight": 1, "lr": 0.01, "resolution": 32, "width": 4}


def test_it_sees_what_the_pretrained_network_does(tmp_path):
    torch.manual_seed(0)
    (network := resnet18())(3 * torch.randn(4, 3, 32, 32) + 1)  # This gives each BatchNorm statistics to fold in.
    save_file(network.state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("{}")
    images = torch.rand(2, 3, 16, 16) * 2 - 1
    enlarged = for_imagenet(torch.nn.functional.interpolate(images, 32, mode="bilinear"))
    expected = torch.nn.Sequential(*[*network.children()][:-2]).eval()(enlarged)
    guide = Guide(backbone=str(tmp_path), **OPTIONS)
    torch.testing.assert_close(guide._features(images)[-1], expected, atol=1e-4, rtol=1e-4)


def test_its_heads_learn_to_tell_sets_apart_and_its_gradient_leads_towards_the_real_one():
    torch.manual_seed(0)
    guide, real, fake = Guide(backbone="random", **OPTIONS), torch.full((4, 3, 32, 32), 0.8), -torch.rand(4, 3, 32, 32)
    guide.calibrate(torch.cat([real, fake]))
    optimizer, seen = torch.optim.Adam(guide.heads.parameters(), 0.01), guide.see(real, fake)
    for _ in range(20):
        optimizer.zero_grad()
        guide.critic_loss(*seen).backward()
        optimizer.step()
    (gradient,) = torch.autograd.grad(guide.generator_loss(guide.see(real, fake.requires_grad_())[1]), fake)
    assert (gradient * (real - fake)).sum() < 0


def test_a_picture_and_its_reconstruction_are_shifted_and_covered_alike():
    guide, real = Guide(backbone="random", **OPTIONS), torch.rand(4, 3, 32, 32)
    gaps = torch.stack(guide.gaps(*guide.see(real, torch.cat([real[:3], -real[3:]]))))
    assert (gaps > 1e-5).tolist() == [[False, False, False, True]] * 4


def test_a_backbone_that_cannot_be_had_is_told_how_to_do_without():
    with pytest.raises(InputError, match=r"model\.guide=null"):
        Guide(backbone="./nowhere", **OPTIONS)


def test_a_guide_that_is_no_guide_or_would_unlearn_is_refused():
    with pytest.raises(InputError, match=r"model\.guide\.lr"):
        Guide(backbone="random", **OPTIONS | {"lr": -1})
    with pytest.raises(InputError, match=r"set model\.guide=null"):
        ProGan(None, loss=None, lr=1, guide=False)


def test_a_download_that_breaks_off_and_damaged_weights_are_named(tmp_path, monkeypatch):
    def download(repository, file, revision):
        if file != "config.json":
            raise ConnectionError
        return tmp_path / file

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    with pytest.raises(InputError, match=r"safetensors cannot be fetched.*ConnectionError.*model\.guide=null"):
        Guide(backbone="timm/resnet18", **OPTIONS)
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(InputError, match=r"no model\.safetensors of a ResNet-18"):
        Guide(backbone=str(tmp_path), **OPTIONS)
