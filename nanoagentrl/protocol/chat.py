"""How turns, calls and results are spelled as tokens. Rollouts and SFT meet tags and templates only here.

Each piece of a conversation is rendered by itself, behind a stand-in history, and then appended. Rendering the whole
conversation again would not do: templates rewrite earlier turns, and text does not encode back to the sampled ids.
"""

import re
import string
from collections.abc import Callable, Iterable
from copy import copy
from pathlib import Path
from typing import Any, Self

from jinja2 import TemplateError

from nanoagentrl.errors import UserError
from nanoagentrl.protocol._markup import outside_thoughts, read_call, without_calls
from nanoagentrl.support.console import notice
from nanoagentrl.support.text import without_surrogates
from nanoagentrl.trajectory import Call, Message, Trajectory

Schemas = list[dict[str, Any]]

_MARK = "@@stand-in@@"
_QUESTION = {"role": "user", "content": "?"}
_REPLY = {"role": "assistant", "content": _MARK}
_TAGS = ["<|im_start|>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
_NO_SPACES = str.maketrans("", "", string.whitespace)
_SPARE_TOKENS = 64  # where a text is cut, its last few tokens may differ from those of the whole
_NEVER_CUT = 8192  # letters. In a tokenizer that was made for one task, a single token may hold hundreds.
_REMEMBERED_PIECES, _REMEMBERED_LETTERS = 1024, 4096  # how many, and how long each may be


class ChatProtocol:
    """Qwen/Hermes tool calls, through the tokenizer's chat template. A template that lacks them is replaced."""

    def __init__(self, tokenizer: Any, tools: Schemas, eos_ids: Iterable[int] = (), tags: Iterable[str] = ()) -> None:
        self.tokenizer, self.tools = tokenizer, tools
        self._pieces: dict[str, list[int]] = {}
        if not self._template_is_usable():
            notice("The model's chat template cannot spell Hermes tool calls. Using a ChatML template that can.")
            end = "<|im_end|>" if "<|im_end|>" in tokenizer.get_added_vocab() else tokenizer.eos_token
            template = Path(__file__).with_name("chatml_tools.jinja").read_text()
            tokenizer.chat_template = template.replace("END_OF_TURN", end)
        self._end_id = self._control_ids_after_reply()[0]
        self._end = self.decode([self._end_id])
        # A base model's own end token differs from the template's, and it may write either.
        self.stop_ids: list[int] = sorted({self._end_id, tokenizer.eos_token_id, *eos_ids} - {None})
        controls = [text for text in tokenizer.get_added_vocab() if len(text.strip()) > 1]
        self._controls = re.compile("|".join(map(re.escape, [*controls, *_TAGS, *tags])))
        # All up to the model's first token. The templates of some thinking models write the <think> for it.
        self._header = self._render([_QUESTION], self.tools)
        self._opens_thought = self._header.rstrip().endswith("<think>")

    def prompt(self, messages: list[Message], tools: Schemas | None = None, limit: int | None = None) -> list[int]:
        """The opening messages, up to where the model starts to write. What passes `limit` tokens may be left off."""
        shown = self.tools if tools is None else tools
        return self._remembered(("prompt", messages, tools), lambda: self._render(messages, shown), limit)

    def prompt_fits(self, messages: list[Message], limit: int) -> bool:
        """Quicker than `prompt` for a whole data set: no text has more tokens than bytes, so most need no encoding."""
        text = self._render(messages, self.tools)
        return len(text.encode(errors="replace")) < limit or len(self._encode(text, limit)) <= limit

    def stops_after(self, ids: list[int]) -> bool:
        """Whether a turn ends here without a stop token. Only inline tags do that."""
        return False

    def parse(self, ids: list[int]) -> tuple[Message, list[Call]]:
        """One sampled turn as a message, and the calls in it. A call that cannot be read stays in the content."""
        text = self.decode(ids[:-1] if ids[-1] in self.stop_ids else ids)
        found, thinking = outside_thoughts(text, self._opens_thought)
        # Without its opening tag, a thought that never ended would be graded as an answer.
        content = "<think>\n" if thinking and self._opens_thought else ""
        if not self.tools:
            return {"role": "assistant", "content": content + text}, []
        calls, position = [read_call(match[0]) for match in found], 0
        for match, call in zip(found, calls, strict=True):
            if not call.error:
                content += text[position : match.start()]
                position = match.end()
        message: Message = {"role": "assistant", "content": (content + text[position:]).strip()}
        if made := [{"name": call.name, "arguments": call.arguments} for call in calls if not call.error]:
            message["tool_calls"] = [{"type": "function", "function": function} for function in made]
        return message, calls

    def observation(self, last_id: int, messages: list[Message], limit: int | None = None) -> list[int]:
        """All that lies between two assistant turns: the separator, `messages`, and the next turn's header."""
        ending = [] if last_id == self._end_id else [self._end_id]
        return ending + self._remembered(("observation", messages), lambda: self._between_turns(messages), limit)

    def encode(self, messages: list[Message], tools: Schemas | None = None, limit: int | None = None) -> Trajectory:
        """A finished conversation, with the ids and mask that it would have had as a rollout.

        A turn with weight 0 is context only. What passes `limit` tokens may be left off, and is not to be used.
        """
        trajectory = Trajectory(messages=messages)
        context: list[Message] = []
        for message in messages:
            if message["role"] != "assistant":
                context.append(message)
                continue
            if trajectory.ids:
                trajectory.append(self.observation(self._end_id, context, limit))
            else:
                trajectory.append(self.prompt(context, tools, limit))
                trajectory.prompt_tokens = len(trajectory.ids)
            turn = self._turn(message, context, limit)
            if message.get("weight") == 0:
                trajectory.append(turn)
            else:
                trajectory.append(turn, [0.0] * len(turn))
                trajectory.turns.append(len(turn))
            if limit is not None and len(trajectory.ids) > limit:
                break
            context = []
        return trajectory

    def as_text(self, output: str) -> str:
        """A zero-width space inside each tag keeps a tool's output from ending its turn or posing as a call."""
        return self._controls.sub(lambda match: match[0][0] + "\u200b" + match[0][1:], output)

    def with_tools(self, tools: Schemas) -> Self:
        """For a part of the tools that this protocol was made with."""
        other = copy(self)
        other.tools = tools
        other._pieces = {}
        other._header = other._render([_QUESTION], tools)
        return other

    def decode(self, ids: list[int]) -> str:
        # The output layer is often wider than the tokenizer. Its spare ids have no text, and are passed over.
        return self.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def _between_turns(self, messages: list[Message]) -> str:
        messages = [m | {"content": self.as_text(m["content"])} if m["role"] == "tool" else m for m in messages]
        after_reply = self._render([_QUESTION, _REPLY, *messages], self.tools).partition(_MARK)[2]
        return after_reply.partition(self._end)[2]

    def _remembered(self, piece: tuple, render: Callable[[], str], limit: int | None) -> list[int]:
        """The ids of what `render` gives. A group shares its prompt, and tools often give the same short answers."""
        key = repr((piece, limit))
        if len(key) > _REMEMBERED_LETTERS:
            return self._encode(render(), limit)
        if key not in self._pieces:
            if len(self._pieces) == _REMEMBERED_PIECES:
                self._pieces.clear()
            self._pieces[key] = self._encode(render(), limit)
        return list(self._pieces[key])

    def _turn(self, message: Message, context: list[Message], limit: int | None) -> list[int]:
        """What the model would have sampled after `context` to say `message`, with the end-of-turn token."""
        text = self._spell(_with_thought_closed(message))
        if any(call["function"]["name"] not in text for call in message.get("tool_calls", [])):
            raise UserError("the chat template leaves out tool calls. Name a tool in tools.names, to get one that can.")
        return [*self._encode_turn(text, message, limit), self._end_id]

    def _spell(self, message: Message) -> str:
        """The text of a turn: as the template writes it, unless that loses any of the thought or of the content."""
        content, thought = message["content"], message.get("reasoning_content")
        whole = self._render_reply(message, thought)
        shows_thought = not thought or _MARK in self._render_reply(message | {"content": content and "."}, _MARK)
        shows_content = content.strip().translate(_NO_SPACES) in whole.translate(_NO_SPACES)
        tags = without_calls(content).count("think>")
        quotes_tag = content.count("think>") > tags  # a template would take the one in an argument for markup
        if shows_thought and shows_content and not quotes_tag and whole.startswith(self._header):
            return whole.removeprefix(self._header)

        # The template then spells only what surrounds a stand-in, and we write the thought as Qwen3's does.
        before, found, after = self._render_reply(message | {"content": _MARK}, None).partition(_MARK)
        header = self._header.rpartition("<think>")[0] if self._opens_thought else self._header
        if not before.startswith(header):
            raise UserError("the chat template opens a finished turn differently from a new one. Use another template.")
        if not found:
            raise UserError("the chat template leaves out the text of a turn. Use another template.")
        text = content + after if content else after.lstrip("\n")
        if thought:
            text = f"<think>\n{thought.strip()}\n</think>\n\n{text}"
        if self._opens_thought:
            return _without_opening_tag(text) if thought or tags else f"\n</think>\n\n{text}"
        opening = before.removeprefix(header)  # it may hold an empty thought
        return (opening.partition("<think>")[0] if thought or tags else opening) + text

    def _render_reply(self, message: Message, thought: str | None) -> str:
        """A question and this reply, without the end of its turn. Templates have two names for the thought."""
        reply = {key: value for key, value in message.items() if key != "reasoning_content"}
        if thought:
            reply |= {"reasoning_content": thought, "thinking": thought}
        return self._render([_QUESTION, reply], self.tools, False).rpartition(self._end)[0]

    def _encode_turn(self, text: str, message: Message, limit: int | None) -> list[int]:
        """A stop token in a call's argument is spelled letter by letter, since it would end a rollout's turn."""
        ids = self._encode(text, limit)
        if not message.get("tool_calls") or set(ids).isdisjoint(self.stop_ids):
            return ids
        letters = {stop: [i for letter in self.decode([stop]) for i in self._encode(letter)] for stop in self.stop_ids}
        return [piece for token in ids for piece in letters.get(token, [token])]

    def _render(self, messages: list[Message], tools: Schemas, open_turn: bool = True) -> str:
        return self.tokenizer.apply_chat_template(
            messages, tools=tools or None, add_generation_prompt=open_turn, tokenize=False
        )

    def _encode(self, text: str, limit: int | None = None) -> list[int]:
        """A tokenizer takes hundreds of bytes for each letter, so it gets no more than is needed to pass `limit`."""
        enough = (len(text) if limit is None else limit) + _SPARE_TOKENS
        letters = max(4 * enough, _NEVER_CUT)
        while True:
            ids = self.tokenizer.encode(without_surrogates(text[:letters]), add_special_tokens=False, verbose=False)
            if letters >= len(text) or len(ids) > enough:
                return ids
            letters *= 2

    def _control_ids_after_reply(self) -> list[int]:
        after_reply = self._render([_QUESTION, _REPLY], [], False).partition(_MARK)[2]
        return [token for token in self._encode(after_reply) if token in self.tokenizer.added_tokens_decoder]

    def _template_is_usable(self) -> bool:
        """It ends a turn with a token of its own and, if there are tools, shows them, a call to one, and its result."""
        if not self.tokenizer.chat_template or not self._control_ids_after_reply():
            return False
        if not self.tools:
            return True
        call = Call("stand_in", {"x": 1})
        reply = _REPLY | {"tool_calls": [{"type": "function", "function": {"name": call.name, "arguments": {"x": 1}}}]}
        try:
            text = self._render([_QUESTION, reply, {"role": "tool", "content": "@@result@@"}], self.tools)
        except (TemplateError, TypeError):
            return False
        calls = [read_call(match[0]) for match in outside_thoughts(text.partition(_MARK)[2])[0]]
        return self.tools[0]["function"]["name"] in text and calls == [call] and "@@result@@" in text


def _with_thought_closed(message: Message) -> Message:
    """Data may make its calls in the midst of a thought, where a rollout's would not be made."""
    if message.get("tool_calls") and outside_thoughts(message["content"])[1]:
        return message | {"content": message["content"].rstrip() + "\n</think>\n"}
    return message


def _without_opening_tag(text: str) -> str:
    """For a turn whose <think> is in the prompt."""
    return re.sub(r"\A\s*<think>\n?", "", text)
