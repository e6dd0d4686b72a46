"""Two things that nobody would do in earnest, to see what difference they make. configs/lab/ names them."""

import random
from dataclasses import replace

import torch
from world import grade

from nanoagentrl.advantage import group_advantages
from nanoagentrl.config import RlConfig
from nanoagentrl.trajectory import Grade, Problem, Trajectory


def random_reward(problem: Problem, text: str) -> Grade:
    """The score is a toss of a coin, seeded by the problem and the text. `correct` stays true to the answer."""
    coin = random.Random(f"{problem.index}/{text}")
    return replace(grade(problem, text), score=coin.choice([-1.0, 1.0]))


def train_on_tool_output(groups: list[list[Trajectory]], config: RlConfig) -> None:
    """GRPO's advantages, for all that follows the prompt, as if the model had written the tool's answers too."""
    rewards = torch.tensor([[trajectory.reward for trajectory in group] for group in groups])
    advantages = group_advantages(rewards, config.advantage.estimator).tolist()
    for group, of_group in zip(groups, advantages, strict=True):
        for trajectory, advantage in zip(group, of_group, strict=True):
            trajectory.advantage = advantage
            trajectory.mask[trajectory.prompt_tokens :] = [1] * trajectory.response_tokens
