"""The learning half of an RL step: score the rollouts under the weights that sampled them, then update on them."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from nanoagentrl import distributed
from nanoagentrl.audit import Audit
from nanoagentrl.config import LossConfig
from nanoagentrl.console import progress
from nanoagentrl.loss import token_losses, token_weights
from nanoagentrl.optimizer import Optimizer
from nanoagentrl.packing import Pack
from nanoagentrl.policy import Policy
from nanoagentrl.trajectory import Trajectory

_ALWAYS_LOGGED = ("loss", "clip_low", "clip_high", "trained_tokens", "packed_tokens")


@dataclass
class MicroBatch:
    pack: Pack
    reference: Tensor | None
    old: Tensor | None = None  # logprobs before the step's first update. That update's own pass gives them for free.


@dataclass
class MiniBatch:
    """One optimiser step: this rank's micro-batches, and the loss's denominators over all ranks."""

    micro_batches: list[MicroBatch]
    tokens: int
    trajectories: int


@torch.no_grad()
def score(
    policy: Policy,
    reference: Policy | None,
    splits: list[list[Trajectory]],
    config: LossConfig,
    untrained: Sequence[Trajectory] = (),
    seed: str = "",
) -> tuple[list[MiniBatch], Audit]:
    """A mini-batch for each split. The `untrained` trajectories only count towards entropy and logprob_gap."""
    mini_batches: list[MiniBatch] = []
    audit, left_out = Audit(), list(untrained)
    for trajectories in splits:
        # One that has no gradient needs no pass, but still counts in the denominators.
        left_out += [t for t in trajectories if not _has_gradient(t, config)]
        packs = policy.pack([t for t in trajectories if _has_gradient(t, config)])
        micro_batches = [MicroBatch(pack, reference.starting_logprobs(pack) if reference else None) for pack in packs]
        if mini_batches:
            for micro_batch in micro_batches:
                micro_batch.old, entropy = policy.logprobs(micro_batch.pack, entropy=True)
                audit.add(micro_batch.pack, micro_batch.old, entropy)
        lengths = [trajectory.trained_tokens for trajectory in trajectories]
        mini_batches.append(MiniBatch(micro_batches, sum(lengths), sum(length > 0 for length in lengths)))
    audit.add_sample(policy, left_out, seed)
    return mini_batches, audit


def update(
    policy: Policy, optimizer: Optimizer, mini_batches: list[MiniBatch], audit: Audit, config: LossConfig, lr: float
) -> dict[str, float]:
    """One optimiser step for each mini-batch. If sampler and trainer disagree, it raises before the first."""
    sums: dict[str, float] = defaultdict(float, dict.fromkeys(_ALWAYS_LOGGED, 0.0))
    norms, all_tokens = [], max(1, sum(mini_batch.tokens for mini_batch in mini_batches))
    with progress("update", sum(len(mini_batch.micro_batches) for mini_batch in mini_batches)) as bar:
        for mini_batch in mini_batches:
            for micro_batch in mini_batch.micro_batches:
                pack, old = micro_batch.pack, micro_batch.old
                logprobs, entropy = policy.logprobs(pack, entropy=old is None or config.entropy > 0)
                if old is None:
                    old = logprobs.detach()
                    audit.add(pack, old, entropy)
                entropy = entropy if config.entropy else entropy.detach()
                advantages = torch.tensor([t.advantage for t in pack.trajectories], device=policy.device)[:, None]
                losses, logged = token_losses(
                    logprobs, old, pack.sampler_logprobs, advantages, pack.mask, config, micro_batch.reference, entropy
                )
                weights = token_weights(pack.mask, config.average, mini_batch.tokens, mini_batch.trajectories)
                loss = (losses * weights).sum()
                policy.backward(loss)

                sums["loss"] += loss.item() / len(mini_batches)
                sums["trained_tokens"] += pack.mask.sum().item()
                sums["packed_tokens"] += len(pack.ids) if pack.trajectories else 0
                for key, values in logged.items():
                    sums[key] += (values * pack.mask).sum().item() / all_tokens
                bar.update()
            audit.check(config, policy.spec.dtype)
            norms.append(optimizer.step(lr))
    finite = [norm for norm in norms if math.isfinite(norm)]
    gradients = {"grad_norm": fmean(finite) if finite else math.nan, "skipped_updates": len(norms) - len(finite)}
    return audit.check(config, policy.spec.dtype) | distributed.add_up(sums) | gradients


def _has_gradient(trajectory: Trajectory, config: LossConfig) -> bool:
    return bool(trajectory.advantage or config.kl or config.entropy)
