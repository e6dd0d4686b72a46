"""The generated word problems. Each has a good solution and a teacher's typical mistake, for the cold start."""

import math
import random
from typing import NamedTuple

_NAMES = ["Ada", "Bao", "Chidi", "Dana", "Emil", "Farah", "Goran", "Hana"]
_THINGS = ["apples", "beads", "bolts", "cards", "coins", "seeds", "shells", "stamps"]


class Solution(NamedTuple):
    programs: list[str]  # one for each turn
    answer: int


class Task(NamedTuple):
    question: str
    calculation: str  # the same for questions that differ only in their words
    good: Solution
    sloppy: Solution


def easy_task(draw: random.Random) -> Task:
    """The mistake is to answer without the tool. The teacher gets away with it, and a small model does not."""
    name, things = draw.choice(_NAMES), draw.choice(_THINGS)
    boxes, each, some = draw.randint(12, 99), draw.randint(101, 999), draw.randint(1001, 9999)
    many = draw.randint(10001, 99999)
    question, expression = draw.choice(
        [
            (
                f"{name} has {many} {things} and finds {some} more. How many {things} does {name} have now?",
                f"{many} + {some}",
            ),
            (
                f"{name} has {many} {things} and gives away {some}. How many {things} are left?",
                f"{many} - {some}",
            ),
            (
                f"{name} fills {boxes} boxes with {each} {things} each. How many {things} is that in all?",
                f"{boxes} * {each}",
            ),
            (
                f"{name} shares {boxes * each} {things} equally among {boxes} friends. How many does each friend get?",
                f"{boxes * each} // {boxes}",
            ),
            (
                f"{name} has {boxes} bags of {each} {things} and {some} loose ones. What is the total?",
                f"{boxes} * {each} + {some}",
            ),
        ]
    )
    right = _computed(expression)
    return Task(question, expression, right, Solution([], right.answer))


def hard_task(draw: random.Random) -> Task:
    name, things = draw.choice(_NAMES), draw.choice(_THINGS)
    kind = draw.choice([_formula, _formula, _library, _two_calls, _given])
    return kind(draw, name, things)


def _formula(draw: random.Random, name: str, things: str) -> Task:
    """The mistake is a program that runs, and computes something else."""
    boxes, each, some, many = draw.randint(12, 99), draw.randint(101, 999), draw.randint(101, 999), _large(draw)
    packs = f"{name} packs {many} {things} into boxes of {boxes}."
    question, right, wrong = draw.choice(
        [
            (f"{packs} How many are left over?", f"{many} % {boxes}", f"{many} // {boxes}"),
            (f"{packs} How many boxes are full?", f"{many} // {boxes}", f"{many} % {boxes}"),
            (
                f"Each of {boxes} boxes has {each} red and {some} blue {things}. How many are there in all?",
                f"{boxes} * ({each} + {some})",
                f"{boxes} * {each} + {some}",
            ),
            (
                f"{name} gives away {some} of {many} {things}, and sells the rest for {boxes} cents each. "
                "How many cents is that?",
                f"({many} - {some}) * {boxes}",
                f"{many} - {some} * {boxes}",
            ),
        ]
    )
    return Task(question, right, _computed(right), _computed(wrong))


def _library(draw: random.Random, name: str, things: str) -> Task:
    """The mistake is a missing import, and its error has to be put right."""
    size = draw.randint(12, 99)
    a, b = size * draw.randint(11, 99), size * draw.randint(11, 99)
    question, function = draw.choice(
        [
            (f"{name} puts {a} red and {b} blue {things} into equal bags. What is the most bags?", math.gcd),
            (f"{name} buys {things} every {a} days and sells them every {b}. How often do both coincide?", math.lcm),
        ]
    )
    call, answer = f"{function.__name__}({a}, {b})", function(a, b)
    program = f"import math\nprint(math.{call})"
    return Task(question, call, Solution([program], answer), Solution([f"print({call})", program], answer))


def _two_calls(draw: random.Random, name: str, things: str) -> Task:
    """The second call depends on the first one's result. The mistake is to stop after the first."""
    boxes, each = draw.randint(12, 99), draw.randint(101, 999)
    even, odd, total = draw.randint(101, 999), draw.randint(101, 999), boxes * each
    question = (
        f"{name} fills {boxes} boxes with {each} {things} each, and then finds {even} more if the total is even, "
        f"or {odd} if it is odd. How many are there now?"
    )
    first = f"{boxes} * {each}"
    return Task(question, first, _computed(first, f"{total} + {odd if total % 2 else even}"), _computed(first))


def _given(draw: random.Random, name: str, things: str) -> Task:
    """The question holds its answer. The mistake is a needless call."""
    red, blue = _large(draw), _large(draw)
    colour, answer = draw.choice([("red", red), ("blue", blue)])
    question = f"{name} has {red} red and {blue} blue {things}. How many of them are {colour}?"
    return Task(question, f"{red}, {blue}", Solution([], answer), _computed(f"{red} + {blue}"))


def _large(draw: random.Random) -> int:
    return draw.randint(10001, 99999)


def _computed(*expressions: str) -> Solution:
    return Solution([f"print({expression})" for expression in expressions], eval(expressions[-1]))
