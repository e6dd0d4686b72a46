"""Attention for a padded batch. transformers' own would copy the whole cache several times for each token."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface, DynamicLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

PADDED_ATTENTION = "nanoagentrl_padded"
_SPARE_TOKENS = 64


class GrowingLayer(DynamicLayer):
    """A layer of the cache that keeps room for further tokens."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        super().__init__()
        self.lazy_initialization(keys, values)
        self.keys, self.values = self._room = keys, values

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        stop = start + keys.shape[2]
        if stop > self._room[0].shape[2]:
            behind = (0, 0, 0, keys.shape[2] + _SPARE_TOKENS)
            self._room = pad(self._room[0], behind), pad(self._room[1], behind)
        all_keys, all_values = (room[:, :, :stop] for room in self._room)
        all_keys[:, :, start:], all_values[:, :, start:] = keys, values
        self.keys, self.values = all_keys, all_values
        return all_keys, all_values


def _padded_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """As transformers calls it, with [rows, heads, tokens, head size]. `visible` is None if it is simply causal."""
    (rows, heads, tokens, _), sinks = query.shape, options.get("s_aux")
    if tokens > 1 and sinks is None:
        return sdpa_attention_forward(module, query, key, value, visible, **options)
    # The query heads that share a KV head go in as one sequence, so the cache is read in place.
    grouped = query.reshape(rows, key.shape[1], -1, query.shape[3])
    if sinks is None:
        output = scaled_dot_product_attention(grouped, key, value, visible, scale=options.get("scaling"))
    else:
        scores = (grouped @ key.mT).view(rows, heads, tokens, -1) * options["scaling"]
        output = _weights_beside_sinks(scores, visible, sinks).view(*grouped.shape[:3], -1) @ value
    return output.reshape(rows, heads, tokens, -1).transpose(1, 2).contiguous(), None


def _weights_beside_sinks(scores: Tensor, visible: Tensor | None, sinks: Tensor) -> Tensor:
    """In gpt-oss each head has a learnt score that takes its share of the softmax, and belongs to no token."""
    queries, keys = scores.shape[2:]
    if visible is None:
        visible = scores.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    sinks = sinks.view(1, -1, 1, 1).expand(*scores.shape[:3], 1)
    weights = torch.cat([scores.masked_fill_(~visible, -torch.inf), sinks], dim=-1).softmax(dim=-1)
    return weights[..., :-1].to(scores.dtype).contiguous()


AttentionInterface.register(PADDED_ATTENTION, _padded_attention)
AttentionMaskInterface.register(PADDED_ATTENTION, sdpa_mask)
