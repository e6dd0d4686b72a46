"""Makes an untrained model of 0.15M parameters, with a tokenizer that suits a file of conversations.

python examples/tiny_model.py CONVERSATIONS.jsonl FOLDER [TOOL ...]

Each TOOL is as in tools.names, for conversations that list none. Numbers, signs and the parts of a name such as KalMor
are tokens of their own. All text between them is one token, which keeps the sequences short and the training quick.

With it, a task of your own trains in a minute or two. So small a model needs high learning rates. It also knows only
the wording of its conversations, so their questions must end in the instruction that RL adds, which check=data shows.
With the tool, the conversations and the reward of docs/extending.md:

python examples/tiny_model.py conversations.jsonl runs/untrained my_tools.py:count
python train_sft.py model=runs/untrained data=conversations.jsonl 'tools.names=[my_tools.py:count]' \\
    optimizer.lr=3e-3 steps=300 out=runs/sft
python train_rl.py model=runs/sft/model data=problems.jsonl 'tools.names=[my_tools.py:count]' \\
    grader.function=my_rewards.py:brief rollout.max_response_tokens=64 optimizer.lr=2e-4 steps=10 out=runs/rl
"""

import argparse
import re
import sys
from collections import Counter
from itertools import islice
from pathlib import Path

from nanoagentrl.config import SandboxConfig, ToolsConfig
from nanoagentrl.data import read_rows
from nanoagentrl.sandbox import Sandbox
from nanoagentrl.tools import Toolbox

sys.path.append(str(Path(__file__).with_name("lab")))
from untrained import END, STANDS_ALONE, make_tokenizer, write_model

NAME_PART = r"[A-Z][a-z]{2}(?=[A-Z])|(?<=[A-Z][a-z]{2})[A-Z][a-z]{2}"


def main(conversations: str, folder: Path, tools: list[str]) -> None:
    schemas = Toolbox(ToolsConfig(names=tools), Sandbox(SandboxConfig())).schemas
    template = make_tokenizer([])
    counts: Counter[str] = Counter()
    for row in islice(read_rows(conversations), 1000):
        for shown in (row.get("tools", schemas), schemas):  # RL measures its prompts with the second
            text = template.apply_chat_template(row["messages"], shown, tokenize=False)
            counts.update(filter(None, re.split(f"({STANDS_ALONE}|{NAME_PART})|{re.escape(END)}", text)))
    write_model(folder, make_tokenizer([piece for piece, _ in counts.most_common(500)]), layers=3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("conversations")
    parser.add_argument("folder", type=Path)
    parser.add_argument("tools", nargs="*")
    main(**vars(parser.parse_args()))
