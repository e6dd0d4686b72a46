"""Rollouts of a model behind an OpenAI-compatible API. They follow rollout.py, with messages in the place of tokens.

The server renders the conversation, reads the calls and counts the tokens. Tools, environments and graders are ours.
"""

import asyncio
import hashlib
import json
import warnings
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial

from nanoagentrl.config import RolloutConfig
from nanoagentrl.environment import Environment, Reply
from nanoagentrl.errors import UserError
from nanoagentrl.evaluation import chat_api
from nanoagentrl.evaluation.chat_api import Turn
from nanoagentrl.evaluation.server import Overflow, Server, Unanswered
from nanoagentrl.protocol import Schemas
from nanoagentrl.rollout import Attempt, Episode
from nanoagentrl.support import interrupt
from nanoagentrl.support.console import notice, progress
from nanoagentrl.trajectory import Message, StopReason, Trajectory

_UNKNOWN_ID = -1  # only the number of tokens is known, and with it a trajectory's lengths are right
_COUNTING_SLACK = 16  # tokens by which a server's count of a turn that reached its limit may fall short of it


@dataclass
class ServedAgent:
    server: Server
    config: RolloutConfig
    environment_for: Callable[[Attempt], Environment]


class ServedProtocol:
    """As much of a ChatProtocol as environments use."""

    def __init__(self, tools: Schemas) -> None:
        self.tools = tools

    def with_tools(self, tools: Schemas) -> "ServedProtocol":
        return ServedProtocol(tools)

    def as_text(self, output: str) -> str:
        return chat_api.as_text(output)

    def prompt_fits(self, messages: list[Message], limit: int) -> bool:
        return True  # until the server says otherwise


def sample(agent: ServedAgent, attempts: list[Attempt], keep: Callable[[Trajectory], None]) -> None:
    """Gives `keep` each graded trajectory. One that the server refuses holds up no other, and raises at the end."""
    in_flight = asyncio.Semaphore(agent.config.max_in_flight)
    refusals: list[str] = []

    async def run(attempt: Attempt) -> None:
        try:
            keep(await _rollout(agent, attempt, in_flight))
        except Unanswered as refusal:
            refusals.append(f"{attempt.problem.source}, row {attempt.problem.index}: {refusal}")
            if len(refusals) == 1:
                notice(f"Going on without a sample of {refusals[0]}")
        bar.update()

    with progress("rollouts", len(attempts)) as bar:
        interrupt.run_all([run(attempt) for attempt in attempts])
    if refusals:
        raise UserError(
            f"The server left {len(refusals)} of {len(attempts)} samples unanswered, so there are no scores. The "
            f"others are stored, for curate.py too, and the same command asks again. The first is of {refusals[0]}"
        )


async def _rollout(agent: ServedAgent, attempt: Attempt, in_flight: asyncio.Semaphore) -> Trajectory:
    episode = Episode()
    async with aclosing(agent.environment_for(attempt)) as environment:
        async with in_flight:
            await play(agent, attempt, episode, environment)
        if episode.trajectory.turns:
            episode.trajectory.grade = await environment.grade(episode.trajectory)
    return episode.trajectory


async def play(agent: ServedAgent, attempt: Attempt, episode: Episode, environment: Environment) -> None:
    """Takes turns until the episode ends."""
    config, trajectory = agent.config, episode.trajectory
    trajectory.start(attempt.problem, attempt.sample, [], await environment.reset())
    history: list[Message] = []  # the conversation as the server gets it
    chat_api.extend(history, trajectory.messages)
    counted = 0  # the tokens of that conversation, up to the end of the model's last turn
    reply = Reply()
    while True:
        seed = _request_seed(attempt, len(trajectory.turns))
        turn = await _next_turn(agent, history, environment.protocol.tools, seed, trajectory, counted)
        if turn is None and not trajectory.turns:
            warnings.warn("Prompts that are longer than rollout.max_prompt_tokens count as wrong.", stacklevel=1)
            return episode.end(StopReason.PROMPT_TOO_LONG)
        if turn is None:
            del trajectory.messages[-len(reply.messages) :]  # the model did not get to read them
            return episode.end(StopReason.NO_ROOM_FOR_RESULT)

        trajectory.append([_UNKNOWN_ID] * (turn.prompt_tokens - counted))
        if not trajectory.turns:
            trajectory.prompt_tokens = turn.prompt_tokens
        counted = turn.prompt_tokens + turn.tokens
        was_cut_short = _was_cut_short(turn, config.max_response_tokens - trajectory.response_tokens)
        if turn.has_call_in_text and not was_cut_short:
            warnings.warn(
                "The server left a call in the model's text, which counts as a malformed call. If many do, check "
                "that its tool parser is the one for this model.",
                stacklevel=1,
            )

        is_last_turn = len(trajectory.turns) + 1 >= config.max_turns
        reply = Reply() if was_cut_short else await environment.step(turn.message, turn.calls, trajectory, is_last_turn)
        trajectory.append([_UNKNOWN_ID] * turn.tokens, [0.0] * turn.tokens)
        trajectory.turns.append(turn.tokens)
        trajectory.turn_calls.append(turn.calls)
        trajectory.messages.append(turn.message)
        if was_cut_short:
            return episode.end(StopReason.MAX_TOKENS)
        if reply.done:
            return episode.end(StopReason.FINISHED)
        if is_last_turn:
            return episode.end(StopReason.MAX_TURNS)
        trajectory.messages += reply.messages
        chat_api.extend(history, [turn.echo, *reply.messages])


async def _next_turn(
    agent: ServedAgent, history: list[Message], tools: Schemas, seed: int, trajectory: Trajectory, counted: int
) -> Turn | None:
    """A turn within the budgets. None if the prompt, or the last results, leave no room for one.

    How long those are shows only in the reply. So we ask as if they took no room, and cut the turn if they did.
    """
    config = agent.config
    ask = partial(agent.server.turn, history, tools, seed=seed)
    room = config.max_response_tokens - trajectory.response_tokens
    if room <= 0:
        return None
    try:
        turn = measured = await ask(room)
    except Overflow:
        try:
            turn, measured = None, await ask(1)
        except Overflow:
            # No text has more tokens than bytes. If even those are within the budgets, the context is to blame.
            if len(json.dumps([history, tools])) < config.max_prompt_tokens + config.max_response_tokens:
                raise
            warnings.warn("Conversations that outgrow the server's context count as over budget.", stacklevel=1)
            return None

    if trajectory.turns:
        room -= max(0, measured.prompt_tokens - counted)  # the count can fall, as templates drop earlier thoughts
    elif measured.prompt_tokens > config.max_prompt_tokens:
        return None
    if room <= 0:
        return None
    if turn is None:
        turn = await ask(room)
    if turn.tokens > room:
        # Asking again would give long turns a second chance. The text goes, since only the server could cut it.
        nothing: Message = {"role": "assistant", "content": ""}
        return Turn(nothing, [], nothing, "length", turn.prompt_tokens, room)
    if turn.finish_reason == "length" and turn.tokens < room - _COUNTING_SLACK:
        raise Unanswered(
            f"The server cut a turn off after {turn.tokens} tokens, though the budget had {room} left. Raise its "
            "context or its limit on a reply, or lower rollout.max_response_tokens."
        )
    return turn


def _was_cut_short(turn: Turn, room: int) -> bool:
    """A server may read half a call as a whole one, and then give `tool_calls` as the reason."""
    if turn.finish_reason == "length":
        return True
    return turn.tokens == room and turn.finish_reason != "stop"


def _request_seed(attempt: Attempt, turn: int) -> int:
    """Below 2**31, which every server takes."""
    return int.from_bytes(hashlib.sha256(repr((attempt.seed, attempt.sample, turn)).encode()).digest()[:4]) // 2
