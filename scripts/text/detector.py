"""distilgpt2's blocks, without the head that would dwarf any hook, with and without a detector on one."""

import statistics
import time

import torch

from koja.hooks import Hook, Hooks, LayerActivationDetector
from koja.models.backbones import find_backbone


@torch.no_grad()
def cost_of_a_detector(rounds: int) -> None:
    model = find_backbone("distilbert/distilgpt2").model().eval()

    def seconds(ids: torch.Tensor, *hooks: Hook) -> float:
        with Hooks(model, *hooks):
            started = time.perf_counter()
            model(input_ids=ids, use_cache=False)
            return time.perf_counter() - started

    for shape in ((1, 16), (4, 128)):
        seconds(ids := torch.randint(model.config.vocab_size, shape))
        ratios = []
        for round_ in range(rounds):
            ways = [(), (LayerActivationDetector("h.2"),)]
            order = -1 if round_ % 2 else 1
            plain, hooked = [seconds(ids, *hooks) for hooks in ways[::order]][::order]
            ratios.append(hooked / plain - 1)
        low, median, high = statistics.quantiles(ratios)
        print(f"{shape[0]} × {shape[1]} tokens: {median:+.1%} (quartiles {low:+.1%} and {high:+.1%})")
