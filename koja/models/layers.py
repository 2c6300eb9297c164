"""Layers for padded sequences, [sequences, steps, width], whose results do not depend on the padding."""

import torch
from torch import Tensor, nn


class BidirectionalLSTM(nn.Module):
    """Runs one LSTM each way. It reverses each sequence itself, because packed sequences have no fast CPU kernel."""

    def __init__(self, inputs: int, width_per_direction: int) -> None:
        super().__init__()
        self.ahead = nn.LSTM(inputs, width_per_direction, batch_first=True)
        self.back = nn.LSTM(inputs, width_per_direction, batch_first=True)

    def forward(self, states: Tensor, lengths: Tensor) -> Tensor:
        if states.is_cuda and torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda") != torch.float16:
            with torch.autocast("cuda", enabled=False):  # cuDNN would use float16, and there is no loss scaling
                return self.forward(states.float(), lengths)
        if states.is_cpu and torch.is_autocast_enabled("cpu"):
            # torch picks its kernel before autocast has acted, and some processors lack that one in bfloat16.
            states = states.to(torch.get_autocast_dtype("cpu"))
        steps = torch.arange(states.shape[1], device=states.device)
        mirror = lengths[:, None] - 1 - steps + torch.where(steps < lengths[:, None], 0, steps[-1] + 1)
        return torch.cat([self.ahead(states)[0], take(self.back(take(states, mirror))[0], mirror)], -1)


class SequenceDropout(nn.Module):
    """Drops the same units at every step of a sequence (Gal and Ghahramani, 2016), which needs fewer random draws."""

    def __init__(self, share: float) -> None:
        super().__init__()
        self.share = share

    def forward(self, states: Tensor) -> Tensor:
        if not self.training or not self.share:
            return states
        return states * nn.functional.dropout(states.new_ones(len(states), 1, states.shape[2]), self.share)


def take(states: Tensor, steps: Tensor) -> Tensor:
    """Gather each sequence's states at the positions in `steps`, whose shape is [sequences, any number]."""
    starts = torch.arange(states.shape[0], device=states.device)[:, None] * states.shape[1]
    return states.flatten(0, 1).index_select(0, (steps + starts).flatten()).unflatten(0, steps.shape)
