import numpy as np
import pytest
import torch
from scipy.linalg import sqrtm

from koja.recipes.images.features import compare


def test_the_distances_follow_their_definitions():
    real, other = np.random.default_rng(0).normal(size=(2, 60, 5)) * [[[1]], [[2]]] + [[[0]], [[1]]]
    measures = compare(torch.tensor(real), torch.tensor(other))
    first, second = np.cov(real.T), np.cov(other.T)
    frechet = np.square(real.mean(0) - other.mean(0)).sum() + np.trace(first + second - 2 * sqrtm(first @ second))
    within = [((own @ own.T / 5 + 1) ** 3)[~np.eye(60, dtype=bool)].mean() for own in (real, other)]
    assert measures["Fréchet distance"] == pytest.approx(frechet.real)
    assert measures["KID"] == pytest.approx(sum(within) - 2 * ((real @ other.T / 5 + 1) ** 3).mean())


def test_a_lost_mode_lowers_recall_and_an_invented_one_lowers_precision():
    torch.manual_seed(0)
    one, two = torch.randn(400, 2), torch.randn(400, 2) + 50 * (torch.arange(400) % 2)[:, None]
    lost, invented = compare(two, one), compare(one, two)
    assert [lost["precision"], lost["recall"]] == pytest.approx([1, 0.5], abs=0.05)
    assert [invented["precision"], invented["recall"]] == pytest.approx([0.5, 1], abs=0.05)
