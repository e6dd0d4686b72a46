"""Drawing tokens for the PyTorch engine."""

import numpy as np
import torch
from torch import Tensor

from nanoagentrl.engines.base import Completion, Request


def sample(logits: Tensor, requests: list[Request], draws: list[float]) -> list[Completion]:
    """A token for each row of [requests, vocabulary].

    Each request brings its own uniform draw from [0, 1), so its tokens do not depend on who else is in the batch.
    """
    logits = logits.float() / _column([request.temperature or 1.0 for request in requests], logits.device)
    for row, request in enumerate(requests):
        top_k = request.top_k if request.temperature else 1
        if top_k is not None or request.top_p < 1:
            logits[row] = _truncate(logits[row], top_k, request.top_p)
    logprobs = logits.log_softmax(dim=-1)
    cumulative = logprobs.exp().cumsum_(dim=-1)
    # The first token whose cumulative probability reaches a point in (0, total], which is never one of probability 0.
    points = _column([1 - draw for draw in draws], logits.device) * cumulative[:, -1:]
    tokens = torch.searchsorted(cumulative, points).clamp_(max=logits.shape[1] - 1)
    pairs = zip(tokens.tolist(), logprobs.gather(1, tokens).tolist(), strict=True)
    completions = [Completion(token, logprob, []) for token, logprob in pairs]
    if most := max(request.top_logprobs for request in requests):
        for completion, request, top in zip(completions, requests, logprobs.topk(most).values.tolist(), strict=True):
            completion.top_logprobs = [top[: request.top_logprobs]] if request.top_logprobs else []
    return completions


def _column(values: list[float], device: torch.device) -> Tensor:
    return torch.from_numpy(np.array(values, dtype=np.float32)[:, None]).to(device)  # quicker than torch.tensor


def _truncate(logits: Tensor, top_k: int | None, top_p: float) -> Tensor:
    best, tokens = logits.topk(min(top_k or len(logits), len(logits)))
    probabilities = best.softmax(dim=0)
    kept = probabilities.cumsum(dim=0) - probabilities < top_p
    return torch.full_like(logits, -torch.inf).scatter(0, tokens[kept], best[kept])
