"""Makes the lab from world.py: problems, each teacher's conversations, a tokenizer and an untrained model.

python examples/lab/build.py [out=runs/lab]

Nothing is downloaded, and the same world always gives the same files.
"""

import random
import re
import zlib
from collections import Counter
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import torch
import world
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config
from transformers.utils import logging

from nanoagentrl.protocol.schemas import schema_of
from nanoagentrl.support.files import write_rows
from nanoagentrl.support.options import option, parse
from nanoagentrl.support.scripts import run_main

END = "<|im_end|>"
# Numbers and operators are tokens of their own, and so is the header after which the model starts to write.
# All text between them is one token, however long. That makes a whole conversation some 50 tokens.
STANDS_ALONE = r"\d+|(?<!<)[-+*/()=]|(?<=\d)>|\n<\|im_start\|>assistant\n"


@dataclass
class BuildConfig:
    out: str = option("runs/lab", "The folder. It gets data/ and untrained/.")
    conversations: int = option(12_000, "From each teacher.", at_least=1)
    problems: int = option(1200, "For RL, from each family.", at_least=1)
    held_out: int = option(128, "Test problems from each family.", at_least=1)


def is_held_out(problem: dict) -> bool:
    """The question alone decides, so that no test problem is met in the cold start or in RL."""
    return zlib.crc32(problem["question"].encode()) % 5 == 0


def draw_problems(family: str, count: int, held_out: bool, draw: random.Random) -> list[dict]:
    """Test problems are all different. Training may meet one of the few easy problems twice."""
    problems: list[dict] = []
    for _ in range(1000 * count):
        problem = world.make_problem(family, draw)
        if is_held_out(problem) == held_out and not (held_out and problem in problems):
            problems.append(problem)
        if len(problems) == count:
            return problems
    raise ValueError(f"The family {family} has too few different problems. Give it more, or lower held_out.")


def write_problems(folder: Path, name: str, count: int, held_out: bool) -> None:
    """NAME.jsonl has all families in a random order, and NAME_FAMILY.jsonl has one."""
    draw = random.Random(name)
    mixed = []
    for family in world.FAMILIES:
        problems = draw_problems(family, count, held_out, draw)
        rows = [{"question": p["question"], "answer": p["answer"], "family": family} for p in problems]
        write_rows(folder / f"{name}_{family}.jsonl", rows)
        mixed += rows
    draw.shuffle(mixed)
    write_rows(folder / f"{name}.jsonl", mixed)


def write_conversations(folder: Path, count: int) -> list[list[dict]]:
    """All teachers solve the same problems. This returns some of each one's conversations, for the tokenizer."""
    draw = random.Random("conversations")
    problems = [draw_problems(draw.choice(list(world.FAMILIES)), 1, False, draw)[0] for _ in range(count)]
    samples = []
    for name, teacher in world.TEACHERS.items():
        conversations = [[{"role": "user", "content": p["question"]}, *teacher(p, draw)] for p in problems]
        write_rows(folder / f"{name}.jsonl", ({"messages": messages} for messages in conversations))
        samples += conversations[:1000]
    return samples


def make_tokenizer(pieces: list[str]) -> PreTrainedTokenizerFast:
    """Each piece is a token. So is each byte, for text that the world never had."""
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokens = {*as_bytes.alphabet(), *(as_bytes.pre_tokenize_str(piece)[0][0] for piece in pieces)}
    # With equal scores, this model spells a text with the fewest tokens.
    tokenizer = Tokenizer(models.Unigram([(token, -1.0) for token in sorted(tokens)]))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(STANDS_ALONE), "isolated"), as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    template = files("nanoagentrl.protocol").joinpath("chatml_tools.jinja").read_text().replace("END_OF_TURN", END)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END, chat_template=template)


def common_pieces(conversations: list[list[dict]]) -> list[str]:
    texts = make_tokenizer([]).apply_chat_template(conversations, list(map(schema_of, world.TOOLS)), tokenize=False)
    counts = Counter(piece for text in texts for piece in re.split(f"({STANDS_ALONE})|{re.escape(END)}", text) if piece)
    return [piece for piece, _ in counts.most_common(500)]


def write_model(folder: Path, tokenizer: PreTrainedTokenizerFast) -> None:
    config = Qwen3Config(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=4,
        head_dim=16,
        initializer_range=0.1,  # from the usual 0.02, so small a model learns to ignore its context
        tie_word_embeddings=True,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    print(f"{folder} has {model.num_parameters():,} parameters and {len(tokenizer)} tokens.")


def main(config: BuildConfig) -> None:
    logging.disable_progress_bar()
    data = Path(config.out, "data")
    data.mkdir(parents=True, exist_ok=True)
    write_problems(data, "train", config.problems, held_out=False)
    write_problems(data, "test", config.held_out, held_out=True)
    conversations = write_conversations(data, config.conversations)
    write_model(Path(config.out, "untrained"), make_tokenizer(common_pieces(conversations)))


if __name__ == "__main__":
    run_main(lambda arguments: main(parse(BuildConfig, arguments, __doc__)))
