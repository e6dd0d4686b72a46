"""The reward of GRPO-TCR: the grader's outcome, a tool bonus and overlong shaping."""

from nanoagentrl.config import RewardConfig
from nanoagentrl.trajectory import Trajectory

_BONUS_PER_CALL = 0.1
_BEST_WRONG_REWARD = -0.6  # the reference code's bound; the paper's Eq. 8 leaves its bound out


def reward(trajectory: Trajectory, config: RewardConfig, max_response_tokens: int) -> float:
    grade = trajectory.grade
    calls = trajectory.tool_calls - trajectory.malformed_calls
    buffer = max_response_tokens // 5 if config.overlong_buffer is None else config.overlong_buffer
    return (
        grade.score
        + tool_bonus(grade.score, grade.correct, calls, config.tool_bonus)
        + overlong_penalty(trajectory.response_tokens, max_response_tokens, buffer)
    )


def tool_bonus(score: float, correct: bool, calls: int, variant: str) -> float:
    """Makes a wrong answer that tried the tool less bad than one that did not. Partial credit is left alone."""
    if variant == "off":
        return 0.0
    if correct:
        return _BONUS_PER_CALL * calls if variant == "paper" else 0.0
    return min(_BONUS_PER_CALL * calls, max(0.0, _BEST_WRONG_REWARD - score))


def overlong_penalty(length: int, budget: int, buffer: int) -> float:
    """0 until `buffer` tokens before the budget, then falling in a line to -1 at the budget."""
    return min(0.0, (budget - buffer - length) / buffer) if buffer else 0.0
