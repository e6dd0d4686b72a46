"""Says which of the keys that the user set will change nothing, because of another key.

They are not refused, since one file is often laid over several recipes.
"""

from collections.abc import Iterator

from nanoagentrl.config import EvalConfig, JobConfig, RlConfig, RolloutJobConfig, SftConfig
from nanoagentrl.support.console import notice
from nanoagentrl.support.options import changes
from nanoagentrl.support.scripts import shipped

_Rules = Iterator[tuple[str, str]]  # keys or whole sections, separated by spaces, and why they are idle
_OF_A_BRANCH = "branching.probability branching.entropy_weight branching.streak_penalty"


def report_idle_keys(config: JobConfig) -> None:
    changed = changes(config)
    for names, reason in _rules(config):
        if idle := [key for key in changed if {key, key.partition(".")[0]} & set(names.split())]:
            notice(f"No effect: {', '.join(idle)}, because {reason}.")


def _rules(config: JobConfig) -> _Rules:
    if config.template.file:
        yield "template.choice", "template.file is set"
    if config.endpoint.url:
        yield "engine precision vllm", "the server at endpoint.url runs the model"
        yield "template", "the server applies its own. Give it endpoint.options.chat_template_kwargs.NAME=VALUE"
    else:
        yield "endpoint", "endpoint.url is not set"
    if isinstance(config, RolloutJobConfig):
        if "search" not in config.tools.names:
            yield "search", "search is not in tools.names"
        if not config.environment.is_on():
            yield "environment", "environment.factory is not set"
        if config.rollout.temperature == 0:
            yield "rollout.top_p rollout.top_k", "rollout.temperature=0 always takes the likeliest token"
    if isinstance(config, SftConfig | RlConfig):
        if config.steps is not None:
            yield "epochs", "steps is set"
        if not config.policy.lora_rank:
            yield "policy.lora_alpha", "policy.lora_rank is 0"
    if isinstance(config, SftConfig) and config.validation.data is not None:
        yield "validation.share", "validation.data is set"
    if isinstance(config, EvalConfig) and config.responses:
        yield "n rollout tools template sandbox.persistent endpoint.url", "the responses are read from a file"
    if isinstance(config, RlConfig):
        yield from _rl_rules(config)


def _rl_rules(config: RlConfig) -> _Rules:
    if config.advantage.estimator != "gae":
        yield "critic", "only advantage.estimator=gae has a critic. For a KL term without one, use loss.kl"
    if config.advantage.function and not _mentions(config.advantage.function, "estimator"):
        yield "advantage.estimator", "advantage.function takes its place, and its file does not read that key"
    if not config.branching.is_on():
        yield _OF_A_BRANCH, "nothing branches unless branching.root_share is below 1 or branching.pre_monitor is on"
    elif not config.tools.names:
        yield f"branching.root_share branching.pre_monitor {_OF_A_BRANCH}", "a branch follows a tool's result"
    elif config.branching.pre_monitor:
        yield "branching.root_share", "branching.pre_monitor decides that share"
    if not config.collect.spare_groups:
        yield "collect.max_staleness", "collect.spare_groups is 0"
    if not config.validates():
        yield "validation", "validation.data is null"
    if config.loss.function:
        yield "loss.objective", "loss.function takes its place"
    elif config.batch.updates == 1:
        keys = "loss.clip_low loss.clip_high loss.dual_clip loss.ratio loss.objective"
        yield keys, "with batch.updates=1 the ratio is always 1, and no clip acts"
    elif config.loss.objective == "cispo":
        yield "loss.dual_clip", "loss.objective=cispo has no such clip"


def _mentions(function: str, word: str) -> bool:
    """True also if that cannot be told."""
    path = shipped(function.rpartition(":")[0])
    return not path.is_file() or word.encode() in path.read_bytes()
