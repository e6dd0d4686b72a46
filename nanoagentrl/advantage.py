"""From rewards to advantages."""

from torch import Tensor


def group_advantages(rewards: Tensor, estimator: str = "grpo") -> Tensor:
    """[problems, samples]: how much better each rollout did than its group."""
    samples = rewards.shape[1]
    scales: dict[str, Tensor | float] = {
        "grpo": rewards.std(dim=1, keepdim=True) + 1e-6,
        "lite_ppo": rewards.std() + 1e-6,
        "dr_grpo": 1.0,
        "rloo": (samples - 1) / samples,  # the same as leaving each rollout out of the mean
    }
    advantages = (rewards - rewards.mean(dim=1, keepdim=True)) / scales[estimator]
    # The mean of equal rewards can be off by rounding, and the division would blow that up.
    return advantages.masked_fill(tied_groups(rewards)[:, None], 0.0)


def tied_groups(rewards: Tensor) -> Tensor:
    """[problems]: groups with nothing to learn from."""
    return rewards.amax(dim=1) == rewards.amin(dim=1)


def entropy_aware(advantages: Tensor, entropy: Tensor, mean: float, deviation: float, weight: float) -> Tensor:
    """AEPO: a token counts for more where the model was less sure than it is on average."""
    return advantages * (1 + weight * (entropy - mean) / (deviation or 1.0))
