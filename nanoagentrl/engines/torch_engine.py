"""Continuous batching in plain PyTorch.

Each running request owns a row of one KV cache, and the rows in use are always the first ones. A new request copies
the longest prefix that any running or recently ended request has in the cache, and computes only the rest. So a group
computes its prompt once, and a later turn only its tool output. Requests whose ids are the same so far
need only one row: the others keep waiting, and sample from its logits until they draw a different token.
If the rows outgrow the memory, the last ones wait until there is room again.

That is for the families that can share prefixes. Others take `PaddedBatch`, or else go one sequence at a time.
"""

import math
import os
import random
from bisect import bisect_left, insort
from collections.abc import Iterable
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanoagentrl.engines.cached_attention import lay_out
from nanoagentrl.engines.engine import Completion, Engine, Request
from nanoagentrl.engines.padded_batch import PaddedBatch
from nanoagentrl.policy.attention import cache_shape
from nanoagentrl.policy.cpu_kernels import SmallModel, is_large, is_small, load_for_decoding, use_cpu_layers
from nanoagentrl.policy.models import ModelSpec, load_model
from nanoagentrl.policy.packing import common_prefix
from nanoagentrl.policy.padding import can_pad
from nanoagentrl.support import distributed

_PREFILL_TOKENS = 2048  # no more requests join a step once it has this many new tokens
_WORTH_WAITING = 16  # a request waits a step if another is about to compute this many of its tokens
_CACHE_SHARE = 0.3  # of the free memory. As much again may hold the ended rows, and the old cache while it grows.
_TOKENS = 3  # the dimension of a cache row that holds its tokens


@dataclass(eq=False)
class _Sequence:
    key: int
    request: Request
    ids: list[int]  # the request's, then those sampled
    random: random.Random
    row: int | None = None  # in the cache. None while it waits.
    reused: int = 0
    computed: int = 0  # leading tokens whose keys and values are in the cache
    past: Any = None  # transformers' own cache, on the plain path


class TorchEngine(Engine):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self._batched = spec.can_share_prefixes
        self._is_padded = not self._batched and can_pad(spec.config)
        self._model = load_model(spec.name, spec.dtype, spec.attention, as_stored=False).to(distributed.device())
        self._cache_shape = cache_shape(self._model) if self._batched else (0, 0, 0)  # layers, KV heads, head size
        self._is_small = self._batched and is_small(self._model)
        # Float32 weights can be the policy's own tensors. For a large model that saves more than a faster copy gains.
        # Families that are not batched may read a weight without calling its layer.
        self._copies_for_decoding = self._batched and not (spec.dtype == torch.float32 and is_large(spec.config))
        use_cpu_layers(self._model)
        self.load_weights(self._model.state_dict().items())
        self.wake()

    def add(self, key: int, request: Request) -> None:
        self._sequences[key] = _Sequence(key, request, list(request.ids), random.Random(request.seed))

    def remove(self, key: int) -> None:
        sequence = self._sequences.pop(key, None)
        if sequence is not None and sequence.row is not None:
            self._free(sequence.row)

    @torch.inference_mode()
    def step(self) -> dict[int, Completion]:
        if self._batched:
            logits = self._forward_batched()
        else:
            for sequence in self._waiting():
                self._start(sequence)
            logits = self._forward_padded() if self._is_padded else self._forward_one_by_one()
        served, rows = list(self._running), list(range(len(self._running)))
        if waiting := self._waiting():
            row_with = {tuple(sequence.ids): sequence.row for sequence in self._running}
            for sequence in waiting:
                if (row := row_with.get(tuple(sequence.ids))) is not None:
                    served.append(sequence)
                    rows.append(row)
            logits = logits[rows]
        sampled = sample(logits, [s.request for s in served], [s.random.random() for s in served])
        for sequence, new in zip(served, sampled, strict=True):
            sequence.computed, new.cached_tokens = len(sequence.ids), sequence.reused
            sequence.ids += new.ids
        return {sequence.key: new for sequence, new in zip(served, sampled, strict=True)}

    @torch.no_grad()
    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        own = self._model.state_dict(keep_vars=True)
        for name, tensor in weights:
            layer, _, kind = name.rpartition(".")
            can_pack = self._copies_for_decoding and kind == "weight"
            if not (can_pack and load_for_decoding(self._model.get_submodule(layer), tensor)):
                own[name].data = tensor.to(own[name])
        self._forget()
        self._small_model = SmallModel(self._model) if self._is_small else None

    def sleep(self) -> None:
        for parameter in self._model.parameters():
            parameter.data = parameter.new_empty(0)
        for layer in self._model.modules():
            vars(layer).pop("packed", None)  # what `load_for_decoding` made
        self._forget()

    def wake(self) -> None:
        """The cache grows as it is needed, up to its share of the memory that is free now."""
        token_bytes = 2 * math.prod(self._cache_shape) * self._model.dtype.itemsize
        self._most_tokens = int(_CACHE_SHARE * _free_memory(self._model.device)) // max(1, token_bytes)

    def _forget(self) -> None:
        self._sequences: dict[int, _Sequence] = {}  # all of them, by key
        self._running: list[_Sequence] = []  # by row
        self._ended: dict[tuple[int, ...], tuple[list[int], Tensor]] = {}  # ids with keys and values, oldest first
        self._cache = torch.empty(0, 2, 0, 0, 0, 0)  # [layers, 2, rows, KV heads, tokens, head size]
        self._rows: list[Tensor] = []  # views of those of its rows that have been in use
        self._padded = PaddedBatch(self._model)

    def _waiting(self) -> list[_Sequence]:
        return [sequence for sequence in self._sequences.values() if sequence.row is None]

    def _start(self, sequence: _Sequence) -> None:
        sequence.row = len(self._running)
        self._running.append(sequence)

    def _forward_batched(self) -> Tensor:
        self._reserve(len(self._sequences), max(len(s.ids) for s in self._sequences.values()))
        self._begin_waiting()
        ids, step = lay_out(self._cache, [s.ids for s in self._running], [s.computed for s in self._running])
        newest = torch.arange(len(self._running), device=ids.device)
        if self._small_model:
            return self._model.lm_head(self._small_model.hidden_states(ids, step.positions, step, newest))
        inputs = {"input_ids": ids[None], "position_ids": step.positions[None], "layout": step}
        return self._model(**inputs, use_cache=False, logits_to_keep=newest).logits[0]

    def _forward_padded(self) -> Tensor:
        logits, reused = self._padded.next_logits([tuple(sequence.ids) for sequence in self._running])
        for sequence, tokens in zip(self._running, reused, strict=True):
            sequence.reused = tokens
        return logits

    def _forward_one_by_one(self) -> Tensor:
        """For a family that we know nothing of: right, but with no batching and no reuse."""
        logits = []
        for sequence in self._running:
            start = 0 if sequence.past is None else sequence.computed
            ids = torch.tensor([sequence.ids[start:]], device=self._model.device)
            output = self._model(input_ids=ids, past_key_values=sequence.past, use_cache=True, logits_to_keep=1)
            sequence.past = output.get("past_key_values")  # RWKV gives none, and so reads all its tokens each time
            logits.append(output.logits[0, -1])
        return torch.stack(logits)

    def _begin_waiting(self) -> None:
        waiting = sorted(self._waiting(), key=lambda s: s.request.priority)
        if not waiting:
            return
        running = {tuple(s.ids) for s in self._running}
        sources = [(s.ids[: s.computed], self._rows[row]) for row, s in enumerate(self._running)]
        sources = sorted([*self._ended.values(), *sources], key=itemgetter(0))
        cached = [ids for ids, _ in sources]
        joined: list[list[int]] = []  # sorted too
        new_tokens = 0
        for sequence in waiting:
            context = sequence.ids[:-1]  # the last token is always computed, for its logits
            if tuple(sequence.ids) in running:
                sequence.reused = len(context)
                continue
            if new_tokens >= _PREFILL_TOKENS or len(self._running) == self._cache.shape[2]:
                continue
            reused, place = _longest_match(context, cached)
            could_wait = len(context) >= reused + _WORTH_WAITING
            if could_wait and _longest_match(context, joined)[0] >= reused + _WORTH_WAITING:
                continue
            self._fill(len(self._running), sources[place][1] if reused else None, reused)
            self._ended.pop(tuple(context[:reused]), None)  # if this is its next turn, the new row holds all of it
            self._start(sequence)
            sequence.reused = sequence.computed = reused
            running.add(tuple(sequence.ids))
            insort(joined, sequence.ids)
            new_tokens += len(sequence.ids) - reused

    @torch.inference_mode()
    def _free(self, row: int) -> None:
        """The last row moves into the gap."""
        sequence, last = self._running[row], self._running.pop()
        if self._batched:
            ids = sequence.ids[:-1]
            self._ended[tuple(ids)] = ids, self._rows[row].narrow(_TOKENS, 0, sequence.computed).clone()
            while len(self._ended) > self._cache.shape[2]:
                del self._ended[next(iter(self._ended))]
        if last is not sequence:
            self._running[row], last.row = last, row
            if self._batched:
                self._fill(row, self._rows[len(self._running)], last.computed)

    def _reserve(self, rows: int, tokens: int) -> None:
        """Makes room for rows of this many tokens, or for as many of them as fit into the cache's share of memory."""
        old, width = self._cache, tokens + max(128, tokens // 4)
        fitting = max(1, self._most_tokens // width)
        if min(rows, fitting) <= old.shape[2] and tokens <= old.shape[4]:
            return
        for sequence in sorted(self._running, key=lambda s: s.request.priority)[fitting:]:
            self._free(self._running.index(sequence))  # it waits, and later goes on with the draws that it has left
            sequence.row = None
            self.preemptions += 1
        layers, heads, head_size = self._cache_shape
        shape = (layers, 2, min(fitting, max(rows, old.shape[2])), heads, width, head_size)
        # On a CPU, a row takes no memory until it is filled.
        self._cache = torch.empty(shape, dtype=self._model.dtype, device=self._model.device)
        self._rows = []
        for row, sequence in enumerate(self._running):
            self._fill(row, old[:, :, row], sequence.computed)

    def _fill(self, row: int, source: Tensor | None, tokens: int) -> None:
        if row == len(self._rows):
            # Attention masks what lies behind a row's tokens, but a masked NaN would still spoil the sum.
            # Later on, what earlier requests left there is finite, and can stay.
            self._rows.append(self._cache.select(2, row).zero_())
        if source is not None:
            self._rows[row].narrow(_TOKENS, 0, tokens).copy_(source.narrow(_TOKENS, 0, tokens))


def _free_memory(device: torch.device) -> int:
    if device.type == "cuda":  # what PyTorch has reserved and does not use is free for us too
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2  # a guess that is the same in every run


def _longest_match(ids: list[int], ordered: list[list[int]]) -> tuple[int, int]:
    """The most leading tokens that any of `ordered` shares with `ids`, and which one does.

    In a sorted list that is one of the two between which `ids` would stand, as with words in a dictionary.
    """
    place = bisect_left(ordered, ids)
    neighbours = range(max(0, place - 1), min(len(ordered), place + 1))
    return max(((common_prefix(ids, ordered[i]), i) for i in neighbours), default=(0, 0))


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
    if top_k is None:  # Sorting is slow. The tokens below this bound add up to less than 1 - top_p, so none is kept.
        everything = logits.softmax(dim=0)
        best, tokens = logits.topk(max(1, int((everything >= (1 - top_p) / len(logits)).sum())))
        probabilities = everything[tokens]
    else:
        best, tokens = logits.topk(min(top_k, len(logits)))
        probabilities = best.softmax(dim=0)
    kept = probabilities.cumsum(dim=0) - probabilities < top_p
    return torch.full_like(logits, -torch.inf).scatter(0, tokens[kept], best[kept])
