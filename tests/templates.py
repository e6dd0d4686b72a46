"""TRL's copies of real chat templates, each with a small tokenizer that has the tokens which the real one would."""

import re
from importlib.util import find_spec
from pathlib import Path

from helpers import real_template, tiny_tokenizer

_FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
ALL_TEMPLATES = sorted(path.stem for path in _FOLDER.glob("*.jinja"))
_TOKEN = re.compile(
    r"<\|[\w\"]+\|?>|<\w+\|>|<\uff5c[^<>]+\uff5c>"
    r"|</?(?:assistant|arg_key|arg_value|function_calls|start_of_turn|end_of_turn)>"
    r"|\[/?(?:INST|THINK|ARGS|TOOL_CALLS|TOOL_RESULTS|AVAILABLE_TOOLS)\]"
)


def tokenizer_for(name):
    template = real_template(name)
    tokenizer = tiny_tokenizer(
        template, eos="<eos>", specials=["<bos>", "<eos>", *sorted(set(_TOKEN.findall(template)))]
    )
    tokenizer.bos_token = "<bos>"
    return tokenizer
