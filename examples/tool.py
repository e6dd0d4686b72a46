"""A tool is a typed function with a docstring, from which the model's description of it is made.

python train_rl.py ... tools.names=[code_interpreter,examples/tool.py:days_between]
"""

from datetime import date


def days_between(start: str, end: str) -> int:
    """Counts the days from one date to another.

    Args:
        start: The first date, as YYYY-MM-DD.
        end: The second date, as YYYY-MM-DD.
    """
    # An exception, here for a date that does not exist, becomes the text that the model gets back.
    return (date.fromisoformat(end) - date.fromisoformat(start)).days
