"""The demo's task: word problems whose numbers are too large for a small model to work out in its head."""

import asyncio
import random
import zlib
from collections.abc import Iterator
from itertools import islice
from typing import Any

from nanoagentrl.data.config import ProblemsConfig
from nanoagentrl.data.problems import render_prompt
from nanoagentrl.errors import UserError
from nanoagentrl.sandbox import Sandbox, SandboxConfig, SandboxError

_ROWS = {"sft": 200, "train": 2000, "test": 500}
_NAMES = ["Ada", "Bao", "Chidi", "Dana", "Emil", "Farah", "Goran", "Hana"]
_THINGS = ["apples", "beads", "bolts", "cards", "coins", "seeds", "shells", "stamps"]
_TOOL_EVERY = 3  # the cold start shows the tool in one example of three, and leaves RL to find out which way pays


def rows(split: str, limit: int | None = None) -> list[dict[str, Any]]:
    if split == "sft_tagged":
        return [{"messages": list(map(_tagged, row["messages"]))} for row in rows("sft", limit)]
    if split not in _ROWS:
        raise UserError(f"There is no demo:{split}. Use one of: {', '.join(f'demo:{name}' for name in _ROWS)}.")
    problems = list(islice(_problems(split), min(limit or _ROWS[split], _ROWS[split])))
    if split != "sft":
        return [{"question": question, "answer": str(answer)} for question, _, answer in problems]
    with Sandbox(SandboxConfig()) as sandbox:
        return asyncio.run(_conversations(problems, sandbox))


def _tagged(message: dict[str, Any]) -> dict[str, Any]:
    """With the tags for thought and answer that the inline protocols expect, and ARPO's reward insists on."""
    if message["role"] != "assistant":
        return message
    answer = message["content"].removeprefix("The answer is ").removesuffix(".")
    return message | {"content": "<think>Next.</think>\n" + (f"<answer>{answer}</answer>" if answer else "")}


def _problems(split: str) -> Iterator[tuple[str, str, int]]:
    """The arithmetic itself decides a problem's split, so that no calculation is in two of them."""
    draw, seen = random.Random(split), set()
    while True:
        question, expression, answer = _problem(draw)
        if list(_ROWS)[zlib.crc32(expression.encode()) % len(_ROWS)] == split and expression not in seen:
            seen.add(expression)
            yield question, expression, answer


def _problem(draw: random.Random) -> tuple[str, str, int]:
    """A question, the Python expression that answers it, and the answer."""
    name, things = draw.choice(_NAMES), draw.choice(_THINGS)
    boxes, each, some = draw.randint(12, 99), draw.randint(101, 999), draw.randint(1001, 9999)
    many = draw.randint(10001, 99999)
    return draw.choice(
        [
            (
                f"{name} has {many} {things} and finds {some} more. How many {things} does {name} have now?",
                f"{many} + {some}",
                many + some,
            ),
            (
                f"{name} has {many} {things} and gives away {some}. How many {things} are left?",
                f"{many} - {some}",
                many - some,
            ),
            (
                f"{name} fills {boxes} boxes with {each} {things} each. How many {things} is that in all?",
                f"{boxes} * {each}",
                boxes * each,
            ),
            (
                f"{name} shares {boxes * each} {things} equally among {boxes} friends. How many does each friend get?",
                f"{boxes * each} // {boxes}",
                each,
            ),
            (
                f"{name} has {boxes} bags of {each} {things} and {some} loose ones. What is the total?",
                f"{boxes} * {each} + {some}",
                boxes * each + some,
            ),
        ]
    )


async def _conversations(problems: list[tuple[str, str, int]], sandbox: Sandbox) -> list[dict[str, Any]]:
    conversations = []
    for number, (question, expression, answer) in enumerate(problems):
        messages: list[dict[str, Any]] = [
            {"role": "user", "content": render_prompt(question, "math", ProblemsConfig())}
        ]
        if number % _TOOL_EVERY == 0:
            function = {"name": "code_interpreter", "arguments": {"code": f"print({expression})"}}
            result = await sandbox.run(f"print({expression})")
            if not result.ok:
                raise SandboxError(f"The sandbox could not run print({expression}): {result.text}")
            messages.append(
                {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}
            )
            messages.append({"role": "tool", "content": result.text})
        messages.append({"role": "assistant", "content": f"The answer is \\boxed{{{answer}}}."})
        conversations.append({"messages": messages})
    return conversations
