"""An objective gives each token's loss. Masks, averaging, KL, entropy and the sampler correction stay as they are.

python train_rl.py ... loss.function=examples/loss.py:soft_clip
"""

import torch
from torch import Tensor

from nanoagentrl.config import LossConfig


def soft_clip(
    ratio: Tensor, logprobs: Tensor, advantages: Tensor, config: LossConfig
) -> tuple[Tensor, dict[str, Tensor]]:
    """Where PPO cuts a token's gradient off, this lets it fade as the ratio moves away from 1."""
    width = torch.where(ratio > 1, config.clip_high, config.clip_low)  # [trajectories, tokens], like the ratio
    bend = torch.tanh((ratio - 1) / width)
    losses = -advantages * (1 + width * bend)
    return losses, {"gradient_kept": 1 - bend.detach() ** 2}  # the mean over tokens goes to metrics.jsonl
