"""What an engine is: token ids in, token ids out."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count

from torch import Tensor

_LOOP_TURNS = 8  # enough for a tool's result to become a request between two steps of the engine


@dataclass
class Request:
    ids: list[int]
    max_tokens: int
    stop_ids: list[int]
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None
    seed: int = 0
    priority: int = 0  # lower goes first


@dataclass
class Completion:
    ids: list[int]  # with the stop token, if it came
    logprobs: list[float]  # of the distribution that was sampled from, so after temperature
    stopped: bool  # False when max_tokens cut it short
    cached_tokens: int = 0


class Engine(ABC):
    """A subclass batches requests and advances them step by step. This class lets each caller await its own."""

    def __init__(self) -> None:
        self.preemptions = 0  # requests that lost their KV cache to others, so far
        self._keys = count()
        self._futures: dict[int, asyncio.Future[Completion]] = {}
        self._driver: asyncio.Task[None] | None = None

    @abstractmethod
    def add(self, key: int, request: Request) -> None: ...

    @abstractmethod
    def step(self) -> dict[int, Completion]:
        """Advances the running requests, and returns those that ended."""

    @abstractmethod
    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Takes new weights, asleep or awake, and forgets all that was cached under the old ones."""

    @abstractmethod
    def sleep(self) -> None:
        """Drops any requests and gives memory back. `load_weights` and then `wake` make it ready again."""

    @abstractmethod
    def wake(self) -> None: ...

    async def generate(self, request: Request) -> Completion:
        key = next(self._keys)
        self.add(key, request)
        self._futures[key] = asyncio.get_running_loop().create_future()
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        try:
            return await self._futures[key]
        finally:
            del self._futures[key]

    async def _drive(self) -> None:
        # Steps run on the event loop's own thread, which is the one that chose the GPU.
        try:
            while True:
                for _ in range(_LOOP_TURNS):
                    await asyncio.sleep(0)
                if not self._futures:
                    return
                for key, completion in self.step().items():
                    if key in self._futures and not self._futures[key].done():
                        self._futures[key].set_result(completion)
        except Exception as error:
            for future in self._futures.values():
                if not future.done():
                    future.set_exception(error)
