"""Which chat template a model gets: its own, the user's file, or ChatML. It is saved with the trained model."""

from itertools import pairwise
from pathlib import Path
from typing import Any

from jinja2 import Environment

from nanoagentrl.errors import UserError
from nanoagentrl.protocol.formats import HERMES
from nanoagentrl.protocol.template import Template, UnusableTemplate
from nanoagentrl.support.console import notice

_CHATML = Path(__file__).with_name("chatml_tools.jinja")
_GIVEN_BY_US = ("messages", "tools", "add_generation_prompt", "bos_token", "eos_token", "strftime_now")


def own_or_chatml(tokenizer: Any, with_tools: bool) -> Template:
    try:
        return Template(tokenizer, with_tools)
    except UnusableTemplate as reason:
        notice(f"The model's chat template {reason}. Using ChatML with Hermes calls; template.file gives another.")
    _use_chatml(tokenizer, "{{- bos_token }}" if _starts_with_bos(tokenizer) else "")
    return Template(tokenizer, with_tools)


def set_template(
    tokenizer: Any, with_tools: bool, file: str | None, arguments: dict[str, Any], as_version_1: bool
) -> None:
    """Applies the `template` keys to the tokenizer."""
    if file:
        _use_file(tokenizer, with_tools, file)
    elif as_version_1 and not _was_kept_by_version_1(tokenizer, with_tools):
        notice("With template.choice=v1, ChatML with Hermes calls takes the place of the model's chat template.")
        _use_chatml(tokenizer)
    if arguments:
        own_or_chatml(tokenizer, with_tools)
        _use_arguments(tokenizer, with_tools, arguments)


def is_chatml(tokenizer: Any) -> bool:
    """Whether the template is ours, which a model may also have from an earlier run."""
    return "These tools are yours to use" in str(tokenizer.chat_template)


def _use_chatml(tokenizer: Any, start: str = "") -> None:
    end = "<|im_end|>" if "<|im_end|>" in tokenizer.get_added_vocab() else tokenizer.eos_token
    if end is None:
        raise UserError("The model's tokenizer has no eos_token to end a turn with. Set one in tokenizer_config.json.")
    tokenizer.chat_template = start + _CHATML.read_text().replace("END_OF_TURN", end)
    tokenizer.response_template = None  # it described the template that is gone


def _starts_with_bos(tokenizer: Any) -> bool:
    """Whether the model is used to a BOS token, from its tokenizer or its template. Some do much worse without it."""
    if tokenizer.bos_token in (None, "<|im_start|>"):  # ChatML begins with that anyway
        return False
    return tokenizer.encode("a")[0] == tokenizer.bos_token_id or "bos_token" in str(tokenizer.chat_template)


def _was_kept_by_version_1(tokenizer: Any, with_tools: bool) -> bool:
    try:
        template = Template(tokenizer, with_tools)
    except UnusableTemplate:
        return False
    has_hermes_calls = template.format is HERMES and template.keeps_text_with_calls
    return template.ends_last_turn and (has_hermes_calls or not with_tools)


def _use_file(tokenizer: Any, with_tools: bool, file: str) -> None:
    try:
        tokenizer.chat_template = Path(file).expanduser().read_text(encoding="utf-8-sig")
        Template(tokenizer, with_tools)
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"template.file={file} cannot be read: {error}. Give a Jinja file in UTF-8.") from error
    except UnusableTemplate as reason:
        raise UserError(f"template.file={file} {reason}. docs/models.md says what a template must do.") from reason


def _use_arguments(tokenizer: Any, with_tools: bool, arguments: dict[str, Any]) -> None:
    """They become defaults within the template, so that the saved model is prompted as it was trained."""
    source = tokenizer.get_chat_template(tools=[{}] if with_tools else None)  # a tokenizer may have one for tools
    words = [(kind, text) for _, kind, text in Environment().lex(source)]
    variables = {text for (_, before), (kind, text) in pairwise(words) if kind == "name" and before != "."}
    for name, value in arguments.items():
        if name in _GIVEN_BY_US:
            raise UserError(f"template.arguments.{name} cannot be set, as the run fills it in. Remove it.")
        if name not in variables:
            raise UserError(f"template.arguments.{name} is no variable of the chat template. Correct or remove it.")
        source = f"{{%- set {name} = {name} if {name} is defined else {value!r} %}}\n{source}"
    tokenizer.chat_template = source
    try:
        Template(tokenizer, with_tools)
    except UnusableTemplate as reason:
        raise UserError(f"With template.arguments={arguments}, the chat template {reason}. Change them.") from reason
