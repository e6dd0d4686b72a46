"""Rewards and tools that the tests name in configs, as a user would."""

import asyncio
import os
import signal
from pathlib import Path


def share_of_letters(problem, text):
    return sum(character.isascii() and character.isalpha() for character in text) / max(1, len(text))


def letters_until_told(problem, text):
    """Sends its own process the signal written in the file $SIGNAL_FILE, once that has been read often enough."""
    path = Path(os.environ["SIGNAL_FILE"])
    if path.exists():
        with open(path, "a") as file:
            file.write(".")
        name, _, calls = path.read_text().partition(":")
        if len(calls) == 40:
            os.kill(os.getpid(), getattr(signal, name))
    return share_of_letters(problem, text)


async def fail_on_rank_one(problem, text):
    if os.environ["RANK"] == "1":
        raise RuntimeError("the reward of rank one broke")
    await asyncio.sleep(3600)  # the other rank is in the middle of a long rollout


def add(a: int, b: int = 1) -> int:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
    """
    if a < 0:
        raise ValueError("no negative numbers")
    return a + b


def undocumented(a):
    return a
