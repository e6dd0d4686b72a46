"""Tiny models, test doubles, and the plain slow computations that the product is checked against."""

import json
import random
import shutil
import socket
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from nanoagentrl.config import PolicyConfig, RlBatchConfig, RlConfig, ToolsConfig
from nanoagentrl.engines import Completion, Engine
from nanoagentrl.policy import Policy
from nanoagentrl.policy.models import read_model
from nanoagentrl.rollout import Draw, run_rollouts
from nanoagentrl.tools import Toolbox
from nanoagentrl.trajectory import Trajectory
from nanoagentrl.update import make_mini_batches

ROOT = Path(__file__).parent.parent
SCHEMAS = Toolbox(ToolsConfig(), sandbox=None).schemas
VOCABULARY = 512  # wider than the tokenizer, as Qwen's output layer is
_CORPUS = """system user assistant hello he llo The answer is \\boxed{42}.\n\nprint(6 * 7)\n
{"name": "code_interpreter", "arguments": {"code": "x"}}\n<tools>\n</tools>\n\n function description type string\n\n"""


def real_template(name):
    return (Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text()


@cache
def _trained_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    # Like Qwen's, it joins newlines to each other and to punctuation, so careless seams change the ids.
    words = Regex(r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+\n*|\s*\n+|\s+")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(words, "isolated"), pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=400, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    tokenizer.train_from_iterator([_CORPUS], trainer)
    return tokenizer.to_str()


def tiny_tokenizer(template=None, eos="<|im_end|>", specials=("<|endoftext|>", "<|im_start|>", "<|im_end|>")):
    tokenizer = Tokenizer.from_str(_trained_tokenizer())
    tokenizer.add_special_tokens(list(specials))
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=eos, pad_token=eos, chat_template=template)


def save_tiny_model(folder, family, eos="<|im_end|>", **changes):
    tokenizer = tiny_tokenizer(eos=eos)
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 32768,
        "initializer_range": 0.1,  # large enough for context to matter
        "tie_word_embeddings": True,
        "eos_token_id": tokenizer.eos_token_id,
        "bos_token_id": None,
        "pad_token_id": None,
    }
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes | changes)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_nested_model(folder, text_model):
    """A Gemma 3 with a vision tower, whose config keeps that of `text_model` one level down."""
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        "gemma3",
        text_config=AutoConfig.from_pretrained(text_model),
        vision_config=vision | {"image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
        initializer_range=0.1,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def load_policy(folder, precision="float32", temperature=1.0, **settings):
    return Policy(read_model(folder, SCHEMAS, precision), PolicyConfig(**settings), temperature)


def plain_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def in_bfloat16(folder, copy):
    """A copy of the model, stored as published ones are. Only such weights are spread out for training."""
    path = shutil.copytree(folder, copy) / "model.safetensors"
    save_file({name: tensor.bfloat16() for name, tensor in load_file(path).items()}, path, {"format": "pt"})
    return str(copy)


def plain_logprobs(model, ids, temperature=1.0):
    """[len(ids) - 1] logprobs of each next token, and entropies, straight from transformers."""
    ids = torch.tensor(ids, device=model.device)
    distribution = torch.distributions.Categorical(logits=model(ids[None]).logits[0, :-1].float() / temperature)
    return distribution.log_prob(ids[1:]), distribution.entropy()


def trained(values, trajectory):
    return values[torch.tensor(trajectory.mask[1:], dtype=torch.bool)]


def random_groups(seed, groups=3, samples=4, longest=12):
    """Rollouts that share a system prompt, a question and often more, with masked spans, twins and prefixes."""
    draw = random.Random(seed)

    def tokens(most, alphabet=300):
        return [draw.randrange(alphabet) for _ in range(draw.randint(1, most))]

    system, trajectories = tokens(longest), []
    for _ in range(groups):
        prompt = system + tokens(longest)
        for _ in range(samples):
            trajectory = Trajectory(advantage=draw.gauss(0, 1), prompt_tokens=len(prompt))
            trajectory.append(prompt)
            for turn in range(draw.randint(1, 3)):
                sampled = tokens(longest, 300) if turn else tokens(3, 2)
                trajectory.append(sampled, [draw.uniform(-7, -5) for _ in sampled])
                if draw.random() < 0.7:
                    trajectory.append(tokens(4))
            trajectories.append(trajectory)
    return trajectories


def long_group(tokens):
    """Two responses to one prompt, which make a pack of about this many tokens."""
    draw = random.Random(0)
    prompt, group = draw.choices(range(300), k=tokens // 10), [Trajectory(), Trajectory()]
    for trajectory in group:
        response = draw.choices(range(300), k=tokens * 9 // 20)
        trajectory.append(prompt)
        trajectory.append(response, [0.0] * len(response))
    return group


def gradients(model):
    return {name: p.grad.detach().float().cpu().clone() for name, p in model.named_parameters() if p.grad is not None}


def relative_error(actual, expected):
    assert actual.keys() == expected.keys()
    difference = sum((actual[name] - expected[name]).square().sum() for name in expected)
    return float((difference / sum(tensor.square().sum() for tensor in expected.values())).sqrt())


def mini_batches_of(policy, reference, dealt, loss):
    """As a run with this loss would make them, from the trajectories of each mini-batch."""
    config = RlConfig(batch=RlBatchConfig(updates=len(dealt)), loss=loss)
    return make_mini_batches(policy, reference, dealt, config, step=1)


class GradientRecorder:
    """In place of the optimiser: keeps each step's gradient, and leaves the weights alone."""

    def __init__(self, policy):
        self.policy, self.steps = policy, []

    def step(self, lr):
        self.steps.append(gradients(self.policy.model))
        self.policy.model.zero_grad()
        return 1.0


class ScriptedEngine(Engine):
    """Answers each request with the ids that `script(request)` gives, `chunk` of them in a step."""

    def __init__(self, script, chunk=10**9):
        super().__init__()
        self.script, self.chunk, self.requests, self._pending = script, chunk, [], {}
        self.by_key = {}

    def add(self, key, request):
        self.requests.append(request)
        self.by_key[key] = self._pending[key] = request

    def top_logprobs(self, request):
        return []

    def remove(self, key):
        del self._pending[key]

    def step(self):
        new = {}
        for key, rest in self._pending.items():
            rest = rest if isinstance(rest, list) else self.script(rest)[: rest.max_tokens]
            ids, self._pending[key] = rest[: self.chunk], rest[self.chunk :]
            new[key] = Completion(ids, [-0.5] * len(ids), [self.top_logprobs(self.by_key[key])] * len(ids))
        return new

    def load_weights(self, weights): ...

    def sleep(self): ...

    def wake(self): ...


def roll_out(agent, problem, seed=""):
    """One graded trajectory."""
    return run_rollouts(agent, [(Draw(problem, seed), 0)])[0]


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def tiny_rl_keys(model, folder):
    """An RL job that a random model can learn from within seconds."""
    problems = [{"question": f"What is {a} + {a % 3}?", "answer": str(a + a % 3)} for a in range(7)]
    return [
        f"model={model}",
        f"data={write_jsonl(Path(folder) / 'problems.jsonl', problems)}",
        f"grader.function={ROOT / 'tests/plugins.py'}:share_of_letters",
        "engine=torch",
        "tools.names=[]",
        "batch.problems=4",
        "batch.samples=4",
        "batch.updates=2",
        "rollout.max_prompt_tokens=128",
        "rollout.max_response_tokens=8",
        "reward.overlong_buffer=0",
        "optimizer.lr=0.003",
        "log.report_seconds=null",
    ]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(*flags, port=None):
    address = ["--master-addr=127.0.0.1", f"--master-port={port or free_port()}"]
    return [sys.executable, "-m", "torch.distributed.run", *address, *flags]


def run(*command, cwd=ROOT, **options):
    """Runs a command, by default in the checkout, and fails with its output if it fails."""
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, timeout=900, **options)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-6000:]
    return result
