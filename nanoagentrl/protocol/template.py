"""What a model's chat template does, found out by having it write stand-in conversations.

No model is known by name here. A template may have been edited, or be of a family that is newer than this file.
"""

import re
from datetime import datetime
from typing import Any

from jinja2 import TemplateError

from nanoagentrl.protocol._response_template import ResponseTemplate
from nanoagentrl.protocol.formats import FORMATS, HERMES, CallFormat, Schemas
from nanoagentrl.protocol.thoughts import THINK, ThoughtTags, thought_tags_of
from nanoagentrl.trajectory import Call, Message

MARK = "@@stand-in@@"
TEMPLATE_FAULTS = (TemplateError, TypeError)  # how a template refuses messages, on purpose or not

_QUESTION = {"role": "user", "content": "?"}
_REPLY = {"role": "assistant", "content": MARK}
_RESULT = {"role": "tool", "content": "@@result@@"}
_AWKWARD_CALL = Call("stand_in", {"count": 1, "text": "  if a < 'b':\n\tprint(\"\\n\")\n"})


class UnusableTemplate(Exception):
    """Says why, as the end of a sentence about the template."""


class Template:
    thought_tags: ThoughtTags
    format: CallFormat | ResponseTemplate | None  # how its calls are read; None if it has none
    answer_end: str  # the token that ends an answer, such as <|im_end|>
    call_end: str  # and the one that ends a turn with calls: often the same, but <|call|> in gpt-oss
    ends_last_turn: bool  # false for GLM, which ends a turn only by opening the next
    keeps_text_with_calls: bool  # whether a turn's text is written ahead of the results of its calls
    _ends_calls: bool  # whether a conversation that ends in calls has `call_end` after them
    _header: str  # the stand-in question, up to where a reply begins
    _prefill: str  # see `prefill`
    _prefill_after_results: str

    def __init__(self, tokenizer: Any, with_tools: bool) -> None:
        """Raises UnusableTemplate unless its turns end in a token and, `with_tools`, its calls can be read back."""
        if not tokenizer.chat_template:
            raise UnusableTemplate("is missing")
        self._tokenizer = tokenizer
        self._format_today = datetime.now().strftime  # some write the date, which must not change between pieces
        self._tools = [tool_for(_AWKWARD_CALL)] if with_tools else []
        controls = [text for text in tokenizer.get_added_vocab() if len(text.strip()) > 1]
        self._control = re.compile("|".join(map(re.escape, sorted(controls, key=len, reverse=True))) or "(?!)")
        self.thought_tags = thought_tags_of(str(tokenizer.chat_template))
        try:
            self._study_replies()
        except TEMPLATE_FAULTS as error:
            raise UnusableTemplate(f"fails on a plain conversation ({error})") from error

        # Until a call has been read back, these describe a template that has no calls.
        self.format = None
        self.call_end = self.answer_end
        self.keeps_text_with_calls = True
        self._prefill_after_results = self._prefill
        try:
            self._study_calls()
        except (*TEMPLATE_FAULTS, UnusableTemplate) as error:
            if with_tools:
                reason = str(error) if isinstance(error, UnusableTemplate) else f"fails on a tool call ({error})"
                raise UnusableTemplate(reason) from error

    def render(self, messages: list[Message], tools: Schemas, open_turn: bool = True) -> str:
        return self._tokenizer.apply_chat_template(
            _linked(messages),
            tools=tools or None,
            add_generation_prompt=open_turn,
            tokenize=False,
            strftime_now=self._format_today,
        )

    def prefill(self, after_results: bool) -> str:
        """What the template writes of a turn's thought before the model starts. Gemma's depends on what came before."""
        return self._prefill_after_results if after_results else self._prefill

    def turn_text(self, reply: Message) -> str:
        """A finished turn as the template writes it, between its header and its end token."""
        text = self.render([_QUESTION, reply], self._tools, open_turn=False)
        if not text.startswith(self._header):
            raise UnusableTemplate("opens a finished turn differently from a new one")
        text = text.removeprefix(self._header)
        if not self.ends_last_turn:
            return text
        return text.rpartition(self.call_end if reply.get("tool_calls") and self._ends_calls else self.answer_end)[0]

    def between_turns(self, messages: list[Message], tools: Schemas) -> str:
        """From the token that closes one of the model's turns, over `messages`, to where it writes again."""
        tools = tools if self._tools else []  # a few templates repeat them in a later system message
        results = [message for message in messages if message["role"] == "tool"]
        if results and self.format:  # a template may look for the call that a result answers
            reply = calling([Call(result["name"], {"text": MARK}) for result in results])
            after = self.render([_QUESTION, reply, *messages], tools).split(MARK, len(results))[-1]
            return after[after.index(self.call_end) :]
        after = self.render([_QUESTION, _REPLY, *messages], tools).partition(MARK)[2]
        end = self._control.search(after)
        return after[end.start() if end else 0 :]

    def read_turn(self, text: str, after_results: bool, tools: Schemas) -> tuple[str, list[Call]]:
        thinking = self.thought_tags.is_open(self.prefill(after_results))
        return (self.format or HERMES).read_turn(text, self.thought_tags, thinking, tools)

    @property
    def has_own_thought_tags(self) -> bool:
        return self.thought_tags is not THINK or isinstance(self.format, ResponseTemplate)

    def _study_replies(self) -> None:
        prompt = self.render([_QUESTION], self._tools)
        self._prefill = self.thought_tags.prefill(prompt)
        self._header = prompt.removesuffix(self._prefill)
        # GLM writes nothing after its last turn. It ends a turn by writing the token that opens the next.
        ends = self._controls_after_mark([_REPLY])
        self.ends_last_turn, self._ends_calls = bool(ends), False
        ends = ends or self._controls_after_mark([_REPLY, _QUESTION])
        if not ends:
            raise UnusableTemplate("has no token that ends a turn")
        self.answer_end = ends[0]

    def _study_calls(self) -> None:
        """With Qwen2.5's template, the three texts here end like this:

        prompt:    assistant
        last:      assistant <tool_call>...</tool_call><|im_end|>
        answered:  assistant <tool_call>...</tool_call><|im_end|> user <tool_response>... assistant
        """
        tools = [tool_for(_AWKWARD_CALL)]
        reply = calling([_AWKWARD_CALL])
        prompt = self.render([_QUESTION], tools)
        last = self.render([_QUESTION, reply], tools, open_turn=False)
        answered = self.render([_QUESTION, reply, _RESULT], tools)
        if _AWKWARD_CALL.name not in prompt or "print(" not in last or _RESULT["content"] not in answered:
            raise UnusableTemplate("has no format for tool calls")

        # The call itself is what a last turn holds ahead of its end token. The token after it is where sampling stops.
        call = last.removeprefix(prompt.removesuffix(self._prefill))
        ends = list(self._control.finditer(call))
        if self.ends_last_turn and ends:
            call = call[: ends[-1].start()]
        call = self.thought_tags.without_empty(call)
        end = self._control.match(answered.partition(call)[2])
        reader = self._reader_of(call, prompt, tools)
        if not reader or not end or end[0] in call or self.answer_end in call:
            raise UnusableTemplate("writes tool calls that cannot be read back exactly")

        with_text = self.render([_QUESTION, reply | {"content": MARK}, _RESULT], tools)
        self.format, self.call_end = reader, end[0]
        self._ends_calls = self.ends_last_turn and bool(ends) and ends[-1][0] == self.call_end
        self.keeps_text_with_calls = MARK in with_text.partition(_RESULT["content"])[0]
        self._prefill_after_results = self.thought_tags.prefill(answered)

    def _reader_of(self, call: str, prompt: str, tools: Schemas) -> CallFormat | ResponseTemplate | None:
        """The first that gets the awkward call back from this text, to the character."""
        readers: list[CallFormat | ResponseTemplate] = [*FORMATS]
        if getattr(self._tokenizer, "response_template", None):
            readers.append(ResponseTemplate(self._tokenizer, prompt, call))
        thinking = self.thought_tags.is_open(self._prefill)
        turn = self.thought_tags.closing + call if thinking else call  # a model would first close that thought
        for reader in readers:
            if reader.read_turn(turn, self.thought_tags, thinking, tools)[1] == [_AWKWARD_CALL]:
                return reader
        return None

    def _controls_after_mark(self, messages: list[Message]) -> list[str]:
        text = self.render([_QUESTION, *messages], self._tools, open_turn=False)
        return self._control.findall(text.partition(MARK)[2])


def calling(calls: list[Call]) -> Message:
    functions = [{"name": call.name, "arguments": call.arguments} for call in calls]
    return {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": f} for f in functions]}


def tool_for(call: Call) -> dict[str, Any]:
    """The schema of a tool that takes this call. Only which of its arguments are texts matters for reading it."""
    types = {key: "string" if isinstance(value, str) else "number" for key, value in call.arguments.items()}
    properties = {key: {"type": kind, "description": "."} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": call.name, "description": ".", "parameters": parameters}}


def _linked(messages: list[Message]) -> list[Message]:
    """Gives each call an id, and each result the id and name of its call. Results come in the order of the calls."""
    linked, unanswered, count = [], [], 0
    for message in messages:
        if calls := message.get("tool_calls"):
            # Mistral's template insists on nine letters and digits.
            unanswered = [{"id": f"call{number:05}"} | call for number, call in enumerate(calls, count)]
            count += len(calls)
            message = message | {"tool_calls": list(unanswered)}
        elif message["role"] == "tool" and unanswered:
            call = unanswered.pop(0)
            message = {"tool_call_id": call["id"], "name": call.get("function", call)["name"]} | message
        linked.append(message)
    return linked
