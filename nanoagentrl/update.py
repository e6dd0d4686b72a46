"""The learning half of an RL step: score the rollouts under the weights that sampled them, then update on them."""

import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from nanoagentrl import distributed
from nanoagentrl.config import LossConfig
from nanoagentrl.console import progress
from nanoagentrl.errors import UserError
from nanoagentrl.loss import token_losses, token_weights
from nanoagentrl.optimizer import Optimizer
from nanoagentrl.packing import Pack
from nanoagentrl.policy import Policy
from nanoagentrl.trajectory import Trajectory

_MAX_LOGPROB_GAP = {torch.float32: 1e-3, torch.bfloat16: 0.1}


@dataclass
class MicroBatch:
    pack: Pack
    old: Tensor  # logprobs before the step's first update
    reference: Tensor | None


@dataclass
class MiniBatch:
    """One optimiser step: this rank's micro-batches, and the loss's denominators over all ranks."""

    micro_batches: list[MicroBatch]
    tokens: int
    trajectories: int


@torch.no_grad()
def score(
    policy: Policy, reference: Policy | None, splits: list[list[Trajectory]]
) -> tuple[list[MiniBatch], dict[str, float]]:
    """A mini-batch for each split, and the batch's entropy and logprob_gap."""
    mini_batches, sums = [], {"entropy": 0.0, "logprob_gap": 0.0}
    for trajectories in splits:
        micro_batches = []
        for pack in policy.pack(trajectories):
            old, entropy = policy.logprobs(pack, entropy=True)
            micro_batches.append(MicroBatch(pack, old, reference.starting_logprobs(pack) if reference else None))
            sums["entropy"] += entropy.sum().item()
            sums["logprob_gap"] += (old - pack.sampler_logprobs).abs().sum().item()
        lengths = [trajectory.trained_tokens for trajectory in trajectories]
        mini_batches.append(MiniBatch(micro_batches, sum(lengths), sum(length > 0 for length in lengths)))
    tokens = sum(mini_batch.tokens for mini_batch in mini_batches)
    return mini_batches, {
        key: total / tokens if tokens else math.nan for key, total in distributed.add_up(sums).items()
    }


def check_logprob_gap(gap: float, config: LossConfig, dtype: torch.dtype) -> None:
    """Sampler and trainer hold the same weights, so they must agree on the logprobs, to rounding."""
    limit = config.max_logprob_gap or _MAX_LOGPROB_GAP[dtype]
    if not gap <= limit:
        raise UserError(
            f"logprob_gap is {gap:.3g}, above its limit of {limit:g}: the engine sampled from another model than the "
            "one being trained. Likely causes: weights that did not reach the engine (a tied output head, for one), a "
            "prefix cache that outlived its weights, a different temperature, or weights that are no longer finite. "
            "Try engine=torch and policy.share_prefixes=false to find the side at fault. If it is only rounding, "
            "raise loss.max_logprob_gap."
        )


def update(
    policy: Policy, optimizer: Optimizer, mini_batches: list[MiniBatch], config: LossConfig, lr: float
) -> dict[str, float]:
    """One optimiser step for each mini-batch."""
    sums: dict[str, float] = defaultdict(float)
    norms = []
    with progress("update", sum(len(mini_batch.micro_batches) for mini_batch in mini_batches)) as bar:
        for mini_batch in mini_batches:
            for micro_batch in mini_batch.micro_batches:
                pack = micro_batch.pack
                logprobs, entropy = policy.logprobs(pack, entropy=config.entropy > 0)
                advantages = torch.tensor([t.advantage for t in pack.trajectories], device=policy.device)[:, None]
                losses, logged = token_losses(
                    logprobs,
                    micro_batch.old,
                    pack.sampler_logprobs,
                    advantages,
                    pack.mask,
                    config,
                    micro_batch.reference,
                    entropy,
                )
                weights = token_weights(pack.mask, config.average, mini_batch.tokens, mini_batch.trajectories)
                loss = (losses * weights).sum()
                policy.backward(loss)

                sums["loss"] += loss.item() / len(mini_batches)
                for key, values in logged.items():
                    sums[key] += (values * pack.mask).sum().item() / max(1, sum(m.tokens for m in mini_batches))
                bar.update()
            norms.append(optimizer.step(lr))
    finite = [norm for norm in norms if math.isfinite(norm)]
    return distributed.add_up(sums) | {
        "grad_norm": fmean(finite) if finite else math.nan,
        "skipped_updates": len(norms) - len(finite),
    }
