"""The two games that generator and critic can play. Each loss is a mean over a micro-batch."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from koja.errors import check_counts, check_number

Score = Callable[[Tensor], Tensor]


class Loss(nn.Module):
    def critic(self, score: Score, real: Tensor, fake: Tensor, step: int) -> Tensor:
        raise NotImplementedError

    def generator(self, fake_scores: Tensor) -> Tensor:
        raise NotImplementedError


class WassersteinLoss(Loss):
    """WGAN-GP (Gulrajani and others, 2017). `drift` keeps the scores near zero."""

    def __init__(self, *, penalty_weight: float = 10, drift: float = 0.001) -> None:
        super().__init__()
        check_number("model.loss.penalty_weight", penalty_weight, at_least=0)
        check_number("model.loss.drift", drift, at_least=0)
        self.penalty_weight, self.drift = penalty_weight, drift

    def critic(self, score: Score, real: Tensor, fake: Tensor, step: int) -> Tensor:
        between = real.lerp(fake.to(real.dtype), torch.rand(len(real), 1, 1, 1, device=real.device)).requires_grad_()
        slopes = _gradient(score(between), between).norm(dim=1)
        real_scores = score(real)
        penalties = self.penalty_weight * (slopes - 1).square() + self.drift * real_scores.square()
        return (score(fake) - real_scores + penalties).mean()

    def generator(self, fake_scores: Tensor) -> Tensor:
        return -fake_scores.mean()


class NonSaturatingLoss(Loss):
    """The logistic loss with R1 (Mescheder and others, 2018), applied every `r1_every` steps and as much stronger."""

    def __init__(self, *, r1_weight: float = 1, r1_every: int = 8) -> None:
        super().__init__()
        check_number("model.loss.r1_weight", r1_weight, at_least=0)
        check_counts("model.loss", r1_every=r1_every)
        self.r1_weight, self.r1_every = r1_weight, r1_every

    def critic(self, score: Score, real: Tensor, fake: Tensor, step: int) -> Tensor:
        is_penalised = self.r1_weight > 0 and step % self.r1_every == 0
        real_scores = score(real := real.detach().requires_grad_(is_penalised))
        losses = softplus(score(fake)) + softplus(-real_scores)
        if is_penalised:
            losses = losses + self.r1_weight / 2 * self.r1_every * _gradient(real_scores, real).square().sum(1)
        return losses.mean()

    def generator(self, fake_scores: Tensor) -> Tensor:
        return softplus(-fake_scores).mean()


def _gradient(scores: Tensor, images: Tensor) -> Tensor:
    """[pictures, values]"""
    return torch.autograd.grad(scores.sum(), images, create_graph=True)[0].flatten(1)
