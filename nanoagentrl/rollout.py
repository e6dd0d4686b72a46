"""Generate, parse, run tools, append, repeat. Each trajectory is a coroutine, so none waits for another's turn."""

import asyncio
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nanoagentrl import distributed, interrupt
from nanoagentrl.config import RolloutConfig
from nanoagentrl.console import progress
from nanoagentrl.data import Problem
from nanoagentrl.engines import Engine, Request
from nanoagentrl.graders import Grader
from nanoagentrl.protocol import ChatProtocol
from nanoagentrl.tools import Toolbox
from nanoagentrl.trajectory import StopReason, Trajectory


@dataclass
class Agent:
    engine: Engine
    protocol: ChatProtocol
    tools: Toolbox
    grader: Grader
    config: RolloutConfig


@dataclass
class Attempt:
    problem: Problem
    sample: int
    seed: str  # with the sample and the turn it seeds a request, so that sampling does not depend on timing


async def rollout(agent: Agent, attempt: Attempt, priority: int = 0) -> Trajectory:
    problem, protocol, config = attempt.problem, agent.protocol, agent.config
    trajectory = Trajectory(
        messages=list(problem.messages), benchmark=problem.source, index=problem.index, sample=attempt.sample
    )
    trajectory.append(protocol.prompt(problem.messages))
    trajectory.prompt_tokens = len(trajectory.ids)
    if trajectory.prompt_tokens > config.max_prompt_tokens:
        return _stop(trajectory, StopReason.PROMPT_TOO_LONG)

    while True:
        request = Request(
            ids=list(trajectory.ids),
            max_tokens=config.max_response_tokens - trajectory.response_tokens,
            stop_ids=protocol.stop_ids,
            temperature=config.temperature,
            top_p=config.top_p,
            top_k=config.top_k,
            seed=_seed(f"{attempt.seed}/{attempt.sample}/{len(trajectory.turns)}"),
            priority=priority,
        )
        completion = await agent.engine.generate(request)
        trajectory.append(completion.ids, completion.logprobs)
        trajectory.turns.append(len(completion.ids))
        trajectory.requested_tokens += len(request.ids)
        trajectory.cached_tokens += completion.cached_tokens

        message, calls = protocol.parse(completion.ids)
        trajectory.messages.append(message)
        if not completion.stopped:
            return _stop(trajectory, StopReason.MAX_TOKENS)
        if not calls:
            return _stop(trajectory, StopReason.FINISHED)
        if len(trajectory.turns) == config.max_turns:
            return _stop(trajectory, StopReason.MAX_TURNS)

        results = await agent.tools.answer(calls, trajectory)
        observation = protocol.observation(completion.ids[-1], results)
        if trajectory.response_tokens + len(observation) >= config.max_response_tokens:
            return _stop(trajectory, StopReason.NO_ROOM_FOR_RESULT)
        trajectory.append(observation)
        trajectory.messages += results


def run_attempts(agent: Agent, attempts: list[Attempt], keep: Callable[[Trajectory], Any] = lambda t: t) -> list[Any]:
    """What `keep` makes of each graded trajectory, in the order of `attempts`. Nothing if the run is interrupted."""
    # Earlier attempts start first and keep their priority, so one that returns from a tool does not queue last.
    in_flight = asyncio.Semaphore(agent.config.max_in_flight)

    async def run(priority: int, attempt: Attempt) -> Any:
        async with in_flight:
            trajectory = await rollout(agent, attempt, priority)
        if trajectory.turns:
            # Only what the model wrote is graded: not the prompt's example, nor a tool's output.
            replies = trajectory.messages[len(attempt.problem.messages) :]
            text = "\n".join(message["content"] for message in replies if message["role"] == "assistant")
            trajectory.grade = await agent.grader.grade(attempt.problem, text)
        bar.update()
        return keep(trajectory)

    with progress("rollouts", len(attempts)) as bar:
        return interrupt.run_all([run(priority, attempt) for priority, attempt in enumerate(attempts)])


def rollout_groups(agent: Agent, problems: list[Problem], samples: int, seed: str) -> list[list[Trajectory]]:
    """A group for each problem. It is made on one rank, where its prompt is cached, and then all ranks get all."""
    mine = distributed.my_share(list(range(len(problems))))
    attempts = [Attempt(problems[i], sample, f"{seed}/{i}") for i in mine for sample in range(samples)]
    trajectories = run_attempts(agent, attempts)
    groups = dict(distributed.gather([(i, trajectories[n * samples : (n + 1) * samples]) for n, i in enumerate(mine)]))
    return [groups[i] for i in range(len(problems))]


def _stop(trajectory: Trajectory, reason: StopReason) -> Trajectory:
    trajectory.stop_reason = reason
    return trajectory


def _seed(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:7])
