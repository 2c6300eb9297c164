"""The same mathematics in less time on a CPU, where GPT-2 spends a third of a step outside its linear layers."""

from typing import Any

import torch
from torch import Tensor, nn

from koja.models.backbones import fuse_gelu

_NAME = "koja_causal"
_QUERIES_AT_ONCE = 96


def speed_up(model: Any) -> None:
    from transformers import AttentionInterface

    fuse_gelu(model)
    if model.config.model_type == "gpt2":
        AttentionInterface.register(_NAME, causal_attention)
        model.config._attn_implementation = _NAME


def causal_attention(
    _: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, dropout: float = 0.0, **options: Any
) -> tuple[Tensor, None]:
    """With dropout, torch has no fused kernel for a CPU and computes the whole square, half of which is masked.

    `mask` is not needed: padding comes last, so no real position sees it.
    """
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    if not dropout or query.device.type != "cpu":
        output = nn.functional.scaled_dot_product_attention(query, key, value, None, dropout, True, scale=scale)
        return output.transpose(1, 2), None
    key, value, blocks, end = key.contiguous(), (value / (1 - dropout)).contiguous(), [], 0
    for block in (query * scale).split(_QUERIES_AT_ONCE, 2):
        start, end = end, end + block.shape[2]
        future = block.new_full((end - start, end), -torch.inf).triu(start + 1)
        weights = (block @ key[:, :, :end].mT).add_(future).softmax(-1)
        blocks.append((weights * _kept(weights, dropout)) @ value[:, :, :end])
    return torch.cat(blocks, 2).transpose(1, 2), None


def _kept(like: Tensor, dropout: float) -> Tensor:
    """Four decisions from each 64-bit draw."""
    draws = torch.empty(-(-like.numel() // 4), dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
    return torch.ge(draws[: like.numel()].view(like.shape), round((dropout - 0.5) * 2**16), out=torch.empty_like(like))
