"""The engine and the trainer take turns with a GPU's memory."""

from collections.abc import Iterator
from contextlib import contextmanager

from nanoagentrl.engines import Engine
from nanoagentrl.metrics import Meter
from nanoagentrl.optimizer import Optimizer
from nanoagentrl.policy import Policy


@contextmanager
def engine_awake(engine: Engine, policy: Policy, optimizer: Optimizer, meter: Meter, phase: str) -> Iterator[None]:
    """Inside the block the engine samples from the policy's current weights. Outside it, the engine sleeps."""
    with meter.phase("sync"):
        if policy.config.offload:
            optimizer.to("cpu")
        engine.load_weights(policy.weights())
        if policy.config.offload:
            policy.scorer.to("cpu")
    with meter.phase(phase):
        engine.wake()  # last, since the KV cache takes the room that the steps above needed or freed
        yield
    with meter.phase("sleep"):
        engine.sleep()
        if policy.config.offload:
            policy.scorer.to(policy.device)
            optimizer.to(policy.device)
