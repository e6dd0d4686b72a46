"""From rewards to advantages."""

from torch import Tensor


def group_advantages(rewards: Tensor) -> Tensor:
    """[problems, samples]: how much better each rollout did than its group, in sample standard deviations."""
    advantages = (rewards - rewards.mean(dim=1, keepdim=True)) / (rewards.std(dim=1, keepdim=True) + 1e-6)
    # The mean of equal rewards can be off by rounding, and the division would blow that up.
    return advantages.masked_fill(tied_groups(rewards)[:, None], 0.0)


def tied_groups(rewards: Tensor) -> Tensor:
    """[problems]: groups with nothing to learn from."""
    return rewards.amax(dim=1) == rewards.amin(dim=1)
