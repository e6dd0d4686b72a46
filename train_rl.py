"""RL on rollouts that interleave generation with tool calls. The defaults are DemyAgent's GRPO-TCR:
GRPO with a Token-level mean, a higher upper Clip, and a Reward that falls for overlong rollouts.

python train_rl.py [FILE.yaml ...] [key=value ...]
torchrun --nproc-per-node 8 train_rl.py configs/rl/grpo_tcr.yaml
"""

from nanoagentrl.config import RlConfig
from nanoagentrl.run.finished import exit_if_finished
from nanoagentrl.support.options import parse_command_line

if __name__ == "__main__":  # ahead of the slow imports, so that --help and a mistyped key answer at once
    arguments = parse_command_line(RlConfig, __doc__)
    exit_if_finished(arguments)

from collections.abc import Callable

import torch

from nanoagentrl.advantage import group_advantages, tied_groups
from nanoagentrl.reward import assign_rewards
from nanoagentrl.rollout import sample_groups
from nanoagentrl.run.launch import launch
from nanoagentrl.run.rl import Run, check_run, open_run
from nanoagentrl.run.stages import replaced_stages
from nanoagentrl.trajectory import Trajectory
from nanoagentrl.update import make_mini_batches, update


def assign_advantages(groups: list[list[Trajectory]], config: RlConfig) -> dict[str, float]:
    """GRPO's idea: a trajectory is good if its reward is above those of the other attempts at its problem."""
    rewards = torch.tensor([[trajectory.reward for trajectory in group] for group in groups])  # [problems, samples]
    advantages = group_advantages(rewards, config.advantage.estimator)
    for problem, group in enumerate(groups):
        for sample, trajectory in enumerate(group):
            trajectory.advantage = advantages[problem, sample].item()
    return {"tied_groups": tied_groups(rewards).float().mean().item()}


def rl_step(
    run: Run,
    sample_groups: Callable = sample_groups,
    assign_advantages: Callable = assign_advantages,
    make_mini_batches: Callable = make_mini_batches,
) -> None:
    """One step of RL. `run` holds the models and keeps the books, and has no part in the algorithm.

    Three of the stages are parameters, so that another method can replace them. The defaults are GRPO.
    """
    config = run.config

    # 1. Sample. The engine gets the policy's current weights and attempts each problem several times.
    # Each trajectory is graded as soon as it ends.
    draws = run.draw_problems(config.batch.problems)
    with run.engine_awake("generate"):
        groups = sample_groups(run.agent, draws, config.batch.samples)

    # 2. Turn each trajectory's grade into its reward.
    assign_rewards(groups, config)

    # 3. Turn the rewards into advantages.
    with run.timed("advantage"):
        metrics = assign_advantages(groups, config)

    # 4. Update the policy, once for each mini-batch, towards positive advantages and away from negative ones.
    # `run.reference` is the starting model, if the loss needs it. The audit checks the engine's logprobs.
    with run.timed("score"):  # this phase takes logprobs, without a gradient
        mini_batches, audit = make_mini_batches(run.policy, run.reference, groups, config, run.step)
    with run.timed("update"):
        metrics |= update(run.policy, run.optimizer, mini_batches, audit, config.loss, run.learning_rate)

    # 5. Log. If it is time, this also validates and saves a checkpoint.
    run.finish_step(groups, metrics)


def main(config: RlConfig) -> None:
    if config.check:
        return check_run(config)
    with open_run(config) as run:
        # A config may put other functions in place of rl_step's three defaults. For GRPO this is empty.
        # It is given assign_advantages because a method may build on GRPO's advantages.
        replacements = replaced_stages(run, assign_advantages)
        while run.begin_step():
            rl_step(run, **replacements)


if __name__ == "__main__":
    launch(main, arguments)
