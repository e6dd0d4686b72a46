"""Which examples a step trains on, as a function of the seed and the step alone."""

import math
import random
from collections.abc import Callable, Iterator
from itertools import count, islice
from typing import TypeVar

from nanoagentrl.config import RlConfig, SftConfig

_Item = TypeVar("_Item")


def total_steps(config: SftConfig | RlConfig, epoch_size: int, batch_size: int) -> int:
    return config.steps or math.ceil(config.epochs * epoch_size / batch_size)


def batches(epoch: Callable[[int], list[_Item]], size: int, seed: int, skip: int) -> Iterator[list[_Item]]:
    """Endless batches after the first `skip`. `epoch` gives one pass's items for a seed; a batch may span two."""

    def shuffled() -> Iterator[_Item]:
        for number in count():
            shuffler = random.Random(f"{seed}/{number}")
            items = epoch(shuffler.getrandbits(32))
            yield from shuffler.sample(items, len(items))

    stream = islice(shuffled(), skip * size, None)
    while True:
        yield list(islice(stream, size))
