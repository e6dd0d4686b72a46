"""What evaluation and ask.py need for a model at endpoint.url. Neither its tokenizer nor its weights are read."""

import asyncio
import json
from collections.abc import Callable
from contextlib import aclosing
from itertools import groupby
from typing import cast

from nanoagentrl.environment import Environment
from nanoagentrl.errors import UserError
from nanoagentrl.evaluation import chat_api
from nanoagentrl.evaluation.served import ServedAgent, ServedProtocol
from nanoagentrl.evaluation.server import Server
from nanoagentrl.protocol import ChatProtocol
from nanoagentrl.rollout import Attempt
from nanoagentrl.run.setup import Setup
from nanoagentrl.support import distributed
from nanoagentrl.support.console import notice, say
from nanoagentrl.trajectory import Message, Problem

_MAX_SHOWN_CHARACTERS = 50_000


def served_agent(setup: Setup) -> ServedAgent:
    """This sends the server its first request."""
    config = setup.config
    if distributed.RANKS > 1:
        raise UserError("A served model needs no GPU here. Use no launcher; rollout.max_in_flight sets the load.")
    server = Server(config)
    notice(f"Engine: {config.model} at {config.endpoint.url}.")
    server.try_out(has_tools=bool(setup.tools.schemas or setup.environments.schemas))
    return ServedAgent(server, config.rollout, _environments(setup))


def show_requests(setup: Setup, problems: list[Problem]) -> None:
    """For `check=data`: the first request for each source and kind of problem. None is sent."""
    server, environment_for = Server(setup.config), _environments(setup)

    async def request(problem: Problem) -> dict:
        history: list[Message] = []
        async with aclosing(environment_for(Attempt(problem, 0, "0"))) as environment:
            chat_api.extend(history, await environment.reset())
        return server.body(history, environment.protocol.tools, setup.config.rollout.max_response_tokens, seed=0)

    for source, rows in groupby(problems, lambda problem: problem.source):
        group = list(rows)
        say(f"\n{source}: {len(group)} problems")
        for problem in {problem.kind: problem for problem in reversed(group)}.values():
            truth = "" if problem.layout == "environment" else f", graded against {str(problem.truth)[:200]}"
            say(f"\nIndex {problem.index} ({problem.kind}, layout {problem.layout}){truth}. The server is sent:")
            say(json.dumps(asyncio.run(request(problem)), indent=2, ensure_ascii=False)[:_MAX_SHOWN_CHARACTERS])


def _environments(setup: Setup) -> Callable[[Attempt], Environment]:
    protocol = cast(ChatProtocol, ServedProtocol(setup.tools.schemas + setup.environments.schemas))
    return lambda attempt: setup.environments.open(attempt.problem, attempt.seed, protocol, setup.tools, setup.grader)
