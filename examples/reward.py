"""A reward is a function of the problem and of what the model wrote. It replaces the built-in graders.

python train_rl.py ... grader.function=examples/reward.py:near_miss
"""

from nanoagentrl.data import Problem
from nanoagentrl.graders import Grade, last_box


def near_miss(problem: Problem, text: str) -> Grade:
    """+1 for the right whole number, 0 for one within 5% of it, and otherwise -1."""
    answer, truth = last_box(text), int(problem.truth)
    try:
        error = abs(int(answer or "") - truth)
    except ValueError:
        return Grade(answer, correct=False, score=-1.0)
    score = 1.0 if error == 0 else 0.0 if 20 * error <= abs(truth) else -1.0
    return Grade(answer, correct=error == 0, score=score)
