"""TRL's GRPOTrainer on the job that train_rl.py would run from the same arguments. bench/against_trl.py starts it.

python bench/trl_side.py JSON [FILE.yaml ...] [key=value ...]

JSON holds settings of GRPOConfig that replace those below. OUT/metrics.jsonl gets train_rl.py's keys.
"""

import json
import re
import sys
from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from functools import partial
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from trl.chat_template_utils import qwen3_template
from trl.generation import vllm_generation
from trl.trainer import grpo_trainer
from turns import end_turn

from nanoagentrl.config import RlConfig, sources
from nanoagentrl.data import load_problems, shuffled
from nanoagentrl.environment import Environment
from nanoagentrl.policy.models import ModelSpec, read_model
from nanoagentrl.run import metrics
from nanoagentrl.run.log import log_step
from nanoagentrl.sandbox import Sandbox
from nanoagentrl.support.console import notice
from nanoagentrl.support.options import parse
from nanoagentrl.support.user_code import load_function
from nanoagentrl.tools import Toolbox, cut_middle

_ON_GPU = torch.cuda.is_available()
_FASTEST: dict[str, Any] = {
    "gradient_checkpointing": False,
    "vllm_importance_sampling_correction": False,  # it costs a forward pass
}
if _ON_GPU:  # not tuned
    _FASTEST |= {"per_device_train_batch_size": 32, "use_vllm": find_spec("vllm") is not None}
else:
    # A CPU pays for every padded token, and by default TRL pads to a multiple of 128. Workloads change the micro-batch.
    # vLLM generates at least twice as fast as transformers here, but TRL cannot train with it: see fit_vllm.
    _FASTEST |= {"per_device_train_batch_size": 1, "pad_to_multiple_of": None}


class Timed(GRPOTrainer):
    """Measures with train_rl.py's own Meter: `generate` runs until the advantages are known, `update` from there."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._update = ExitStack()
        self.remove_callback(PrinterCallback)
        self.add_callback(_AfterStep(self._end_step))

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        self._meter = metrics.Meter()
        with self._meter.phase("generate"):
            self._batch = super()._generate_and_score_completions(inputs)
        self._update.enter_context(self._meter.phase("update"))
        return self._batch

    def _end_step(self) -> None:
        self._update.close()
        batch, logged = self._batch, self._metrics["train"]
        responses = batch["completion_mask"]  # [rollouts, tokens]
        generated = (responses * batch.get("tool_mask", 1)).sum().item()
        values = {
            "generated_tokens": generated,
            "trained_tokens": generated,
            "packed_tokens": (batch["prompt_mask"].sum() + responses.sum()).item(),  # without padding
            "response_tokens": responses.sum().item() / len(responses),
            "tool_calls": logged.get("tools/call_frequency", [0.0])[-1],
            "tied_groups": logged["frac_reward_zero_std"][-1],
        }
        values |= self._meter.values()
        log_step(Path(self.args.output_dir), self.state.global_step, self.state.max_steps, values)
        end_turn()


class _AfterStep(TrainerCallback):
    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._function()


def tool_functions(config: RlConfig, sandbox: Sandbox) -> list[Callable[..., Any]]:
    """All are async, so TRL runs a turn's calls side by side."""

    async def code_interpreter(code: str):  # a return type would go into TRL's prompt
        """A tool for executing code.

        Args:
            code: The code to execute.
        """
        return cut_middle((await sandbox.run(code)).text, config.tools.max_output_chars)

    names = config.tools.names
    return [code_interpreter if name == "code_interpreter" else load_function(name, "tools.names") for name in names]


def grpo_config(config: RlConfig, spec: ModelSpec, changes: dict[str, Any]) -> GRPOConfig:
    settings = _FASTEST | changes
    rollouts, rollout = config.batch.problems * config.batch.samples, config.rollout
    micro_batch = min(rollouts, settings.pop("per_device_train_batch_size"))
    if rollouts % micro_batch:
        sys.exit(f"per_device_train_batch_size is {micro_batch}, but must divide the {rollouts} rollouts of a step.")
    same_job = {
        "output_dir": config.out,
        "max_steps": config.steps,
        "seed": config.seed,
        "shuffle_dataset": False,
        "use_cpu": not _ON_GPU,
        "model_init_kwargs": {"dtype": "float32"},
        "bf16": spec.dtype == torch.bfloat16,
        "num_generations": config.batch.samples,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": rollouts // micro_batch,
        "temperature": rollout.temperature,
        "max_completion_length": rollout.max_response_tokens,
        "max_tool_calling_iterations": (rollout.max_turns or Environment.max_turns) - 1,
        "vllm_max_model_length": rollout.max_prompt_tokens + rollout.max_response_tokens,
        "vllm_gpu_memory_utilization": config.vllm.memory_share,
        "learning_rate": config.optimizer.lr,
        "optim": "adamw_torch_fused",
        "weight_decay": config.optimizer.weight_decay,
        "epsilon": config.loss.clip_low,
        "epsilon_high": config.loss.clip_high,
    }
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1}
    return GRPOConfig(**same_job | quiet | settings)


def call_parser(tokenizer: Any) -> dict[str, Any]:
    """TRL's parser for Qwen's format of calls, with the marks that begin and end this model's turns.

    If it does not find Qwen's own, it reads the prompt as part of the reply, and takes all of it for plain text.
    """
    render = partial(tokenizer.apply_chat_template, [{"role": "user", "content": "Hello"}], tokenize=False)
    parser = deepcopy(qwen3_template)
    parser["start_anchor"] = render(add_generation_prompt=True).removeprefix(render())
    parser["fields"]["content"]["close_pattern"] = rf"(?:<\|im_end\|>|{re.escape(tokenizer.eos_token)})\s*"
    return parser


def fit_vllm(spec: ModelSpec) -> None:
    """What colocated vLLM needs and GRPOConfig has no setting for."""
    # TRL leaves the type to vLLM, which would never choose float32.
    vllm_generation.LLM = partial(vllm_generation.LLM, dtype=spec.dtype, enforce_eager=not _ON_GPU)
    if not _ON_GPU:
        # TRL's sync raises on vLLM's CPU build, which repacks its weights. That rules out training, but not timing.
        notice("TRL cannot send weights to vLLM on a CPU. Skipping that: these times are of a run that cannot learn.")
        vllm_generation.VLLMGeneration.sync_weights = lambda self: self.llm.reset_prefix_cache()


def warm_up_vllm(trainer: GRPOTrainer) -> None:
    """Its first tokens take seconds of compiling, and a CPU leaves no step out. The first sync empties its cache."""
    params = vllm_generation.SamplingParams(n=trainer.num_generations, max_tokens=2, logprobs=0)
    trainer.vllm_generation.llm.generate("Hello", params, use_tqdm=False)


def main(changes: dict[str, Any], config: RlConfig) -> None:
    problems = load_problems(sources(config.data), config.problems, config.limit)
    stream = shuffled(lambda seed: problems, config.seed, skip=0)  # train_rl.py's order
    prompts = [problem.messages for problem in islice(stream, config.steps * config.batch.problems)]
    grade = load_function(config.grader.function, "grader.function")

    def reward(completions: list[list[dict[str, Any]]], **_: Any) -> list[float]:
        return [grade(None, messages[-1]["content"]) for messages in completions]

    with Sandbox(config.sandbox) as sandbox:
        spec = read_model(config.model, Toolbox(config.tools, sandbox).schemas, config.precision)
        tokenizer = spec.protocol.tokenizer
        if config.tools.names:
            tokenizer.response_template = call_parser(tokenizer)
            # The lab's tokenizer joins the newline after a turn to the next header. That fails TRL's test at the start,
            # although its loop allows for it, and tests each result again.
            grpo_trainer.is_chat_template_prefix_preserving = lambda tokenizer: True
        arguments = grpo_config(config, spec, changes)
        if arguments.use_vllm:
            fit_vllm(spec)
        trainer = Timed(
            config.model,
            reward_funcs=reward,
            args=arguments,
            train_dataset=Dataset.from_dict({"prompt": prompts}),
            processing_class=tokenizer,
            tools=tool_functions(config, sandbox),
        )
        if trainer._tokenize_prompts(prompts)[0] != [spec.protocol.prompt(prompt) for prompt in prompts]:
            sys.exit("The two trainers would see different prompts. Compare their chat templates and tool schemas.")
        if arguments.use_vllm:
            warm_up_vllm(trainer)
        trainer.train()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), parse(RlConfig, sys.argv[2:]))
