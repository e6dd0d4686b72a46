"""A trajectory's reward: the grader's outcome, and GRPO-TCR's tool bonus and overlong shaping."""

import re

from nanoagentrl.config import RewardConfig
from nanoagentrl.graders import last_box
from nanoagentrl.trajectory import StopReason, Trajectory

_BONUS_PER_CALL = 0.1
_BEST_WRONG_REWARD = -0.6  # the reference code's bound; the paper's Eq. 8 leaves its bound out


def reward_parts(trajectory: Trajectory, config: RewardConfig, max_response_tokens: int) -> dict[str, float]:
    score = outcome(trajectory, config.outcome)
    calls = trajectory.tool_calls - trajectory.malformed_calls
    buffer = max_response_tokens // 5 if config.overlong_buffer is None else config.overlong_buffer
    return {
        "outcome": score,
        "tool_bonus": tool_bonus(score, trajectory.grade.correct, calls, config.tool_bonus),
        "overlong": overlong_penalty(trajectory.response_tokens, max_response_tokens, buffer),
    }


def outcome(trajectory: Trajectory, variant: str) -> float:
    if variant == "arpo":
        return _arpo_outcome(trajectory)
    return float(trajectory.grade.correct) if variant == "zero_one" else trajectory.grade.score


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


def _arpo_outcome(trajectory: Trajectory) -> float:
    """-1 for a bad format. Otherwise F1, plus 0.1 if that is above 0 and several tools were used."""
    text, grade = trajectory.own_text, trajectory.grade
    answers = re.findall(r"<answer>(.*?)</answer>", text, re.DOTALL)
    well_formed = (
        0 < text.count("<think>") == text.count("</think>")
        and text.count("<answer>") == text.count("</answer>") == len(answers) == 1
        and last_box(answers[0]) is not None
        # The calls that ran are not in the text, so any of these is an open call or a result that was made up.
        and not re.search(r"</?(python|search|result)>", text)
        and trajectory.stop_reason not in (StopReason.MAX_TURNS, StopReason.NO_ROOM_FOR_RESULT)
        and not trajectory.malformed_calls
    )
    if not well_formed:
        return -1.0
    f1 = 1.0 if grade.correct else grade.metrics.get("f1", 0.0)  # math has no F1, which would equate -3 with 3
    return f1 + 0.1 * (f1 > 0 and len(trajectory.runs_by_tool) > 1)
