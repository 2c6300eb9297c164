import numpy as np
import pytest
import torch
from torch import nn

from koja.errors import InputError
from koja.hooks import Hooks
from koja.recipes.text.autoencoder import SparseAutoencoder
from koja.recipes.text.controller import SaeController
from koja.recipes.text.feature_index import FeatureIndex
from koja.recipes.text.measures import Tally, reconstruction_measures


def autoencoder(**options):
    torch.manual_seed(0)
    return SparseAutoencoder([1.0, -2.0, 3.0, 0.0], 2.0, **{"latents": 12, "k": 3} | options)


def identity(width):
    own = SparseAutoencoder([0.0] * width, latents=width, k=width)
    own.directions.data, own.encoder.weight.data = torch.eye(width), torch.eye(width)
    return own


@pytest.mark.parametrize("kind", ["top_k", "batch_top_k", "l1"])
def test_the_sparse_passes_equal_the_dense_ones(kind):
    own, activations = autoencoder(kind=kind), 3 * torch.randn(40, 4)
    sparse = own(own.standardise(activations)).reconstruction * own.scale + own.mean
    dense = own.decode(latents := own.encode(activations))
    torch.testing.assert_close(sparse, dense)
    torch.testing.assert_close(
        *(torch.autograd.grad(way.square().mean(), [*own.parameters()]) for way in (sparse, dense))
    )
    assert (latents.count_nonzero(1).max() == 3) == (kind == "top_k")


def test_the_measures_by_hand_over_two_batches():
    batches = torch.tensor([[4.0, -1.0]]), torch.tensor([[2.0, -1.0], [0.0, -4.0]])
    measures = reconstruction_measures([Tally.of(identity(2), batch) for batch in batches])
    assert measures == pytest.approx({"explained_variance": 1 - 18 / (8 + 6), "L0": 2 / 3, "dead_share": 0.5})


def controlled(own, activations, **options):
    with Hooks(model := nn.Identity(), SaeController(own, "", **options)):
        return model(activations)


def test_a_controller_adds_the_error_back_and_shifts_by_nothing_unless_told():
    own, activations = autoencoder(), torch.randn(2, 5, 4)
    latents = own.encode(activations)
    feature, error = int(latents.sum((0, 1)).argmax()), activations - own.decode(latents)
    assert torch.equal(controlled(own, activations), activations)
    assert torch.equal(controlled(own, activations, scales={feature: 1}, shifts={0: 0}), activations)
    latents[..., feature] = 3 * latents[..., feature] + 5
    change = {"scales": {feature: 3}, "shifts": {feature: 5}}
    torch.testing.assert_close(controlled(own, activations, **change), own.decode(latents) + error)
    torch.testing.assert_close(controlled(own, activations, **change, keep_error=False), own.decode(latents))
    with pytest.raises(InputError, match="feature"):
        SaeController(own, "", shifts={12: 1})


def test_examples_are_the_strongest_and_keep_to_their_window():
    windows = [np.array([*b"abc"]), np.array([*"x한y".encode()])]
    states = torch.tensor([[0, 2, 1, 0, 0, 5, 0, 0], [0.0] * 8]).T
    index = FeatureIndex.of(identity(2), [(windows[:1], states[:3]), (windows[1:], states[3:])])
    found = index.examples(0, 5, lambda ids: bytes(ids).decode(errors="replace"))
    assert [(own.activation, str(own)) for own in found] == [(5, "x«한»y"), (2, "a«b»c")]
    assert (index.frequencies.tolist(), index.examples(1, 5, str)) == ([3 / 8, 0], [])
