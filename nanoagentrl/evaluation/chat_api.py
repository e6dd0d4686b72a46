"""Our messages in the form that OpenAI's chat completions take, and their replies in the form that we store."""

import json
import re
from dataclasses import dataclass
from typing import Any

from nanoagentrl.protocol.formats import Unreadable, checked_call, read_json
from nanoagentrl.trajectory import Call, Message

_BROKEN_OFF = ("abort", "error", "insufficient_system_resource")  # as finish reasons of vLLM, OpenRouter and DeepSeek
# How the families open a call. Prose names such a tag between backticks.
_CALL_OPENING = re.compile(
    r"(?<!`)(?:<\|?tool_call|<function=|<function_calls>|<\|python_tag\|>|\[TOOL_CALLS\]|to=functions\.)"
    r'|\A\s*\{\s*"name":\s*"\w+",\s*"(?:parameters|arguments)":'
)
_CONTROL_TOKEN = re.compile(
    r"<[|\uff5c]|<\w+\|>|</?(?:s|think|tool_call|tool_response|start_of_turn|end_of_turn)>|\[/?(?:INST|TOOL_\w+)\]"
)


@dataclass
class Turn:
    message: Message  # as a trajectory stores it
    calls: list[Call]
    echo: Message  # as the server gets it back, with the ids and signatures that it may need to see again
    finish_reason: str | None
    prompt_tokens: int
    tokens: int

    @property
    def has_call_in_text(self) -> bool:
        return bool(self.calls) and "tool_calls" not in self.echo


def read_turn(reply: dict[str, Any], has_tools: bool) -> Turn:
    """A fault of the server raises ValueError or the like. A fault of the model becomes a call's `error`."""
    if reply.get("error") or not reply.get("choices"):  # some gateways report a failure under the status 200
        raise ValueError(f"it has no choices: {json.dumps(reply.get('error') or reply)}")
    choice = reply["choices"][0]
    if choice.get("finish_reason") in _BROKEN_OFF:
        raise ValueError(f"the server broke off, with the finish_reason {choice['finish_reason']}")
    sent = choice["message"]
    text = _text(sent, "content", "refusal")
    echo: Message = {name: value for name, value in sent.items() if value} | {"role": "assistant", "content": text}
    message: Message = {"role": "assistant", "content": text}
    if thought := _text(sent, "reasoning_content", "reasoning").strip():
        message["reasoning_content"] = thought

    calls = []
    for entry in echo.get("tool_calls", []):
        function = entry["function"]
        call = _read_call(function)
        calls.append(call)
        if call.error:
            message["content"] += f"\n<tool_call>\n{json.dumps(function, ensure_ascii=False)}\n</tool_call>"
        else:
            stored = {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            message.setdefault("tool_calls", []).append(stored)
        # Servers parse the arguments of earlier turns, and would refuse a history that has broken ones.
        entry["function"] = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    if not calls and choice.get("finish_reason") in ("tool_calls", "function_call"):
        raise ValueError("its finish_reason says that the model made a call, but it has no tool_calls")
    said = text.rpartition("</think>")[2].partition("<think>")[0]
    if has_tools and not calls and _CALL_OPENING.search(said):  # a server's parser leaves a broken call in the text
        calls.append(Call(error="it is not written in the form that was shown"))
    message["content"] = message["content"].strip()
    return Turn(message, calls, echo, choice.get("finish_reason"), *_token_counts(reply))


def extend(history: list[Message], messages: list[Message]) -> None:
    """Adds messages to a conversation for the server. There a call has an id, by which its result names it."""
    unanswered: list[str] = []
    for message in messages:
        message = {name: value for name, value in message.items() if name != "weight"}
        if message["role"] == "assistant" and message.get("tool_calls"):
            entries = enumerate(message["tool_calls"])
            message["tool_calls"] = [_call_for_server(entry, len(history), place) for place, entry in entries]
            unanswered = [entry["id"] for entry in message["tool_calls"]]
        elif message["role"] == "tool":
            # A call that the server could not read has no id, so there its error comes from the user.
            sender = {"role": "tool", "tool_call_id": unanswered.pop(0)} if unanswered else {"role": "user"}
            message = sender | {"content": as_text(message["content"])}
        history.append(message)


def as_text(output: str) -> str:
    """A zero-width space keeps a tool's output from ending its turn. The server's tags are unknown, so: the usual."""
    return _CONTROL_TOKEN.sub(lambda match: match[0][0] + "\u200b" + match[0][1:], output)


def _call_for_server(entry: dict[str, Any], turn: int, place: int) -> dict[str, Any]:
    function = entry["function"]
    if not isinstance(function["arguments"], str):
        function = function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
    own_id = f"c{turn:05}{place:03}"  # Mistral takes nine letters or digits, and nothing else
    return entry | {"id": entry.get("id") or own_id, "type": "function", "function": function}


def _text(message: Message, *names: str) -> str:
    """Servers differ in what they call a field."""
    text = next((message[name] for name in names if message.get(name)), "")
    if isinstance(text, list) and all(isinstance(part, dict) and "text" in part for part in text):
        text = "".join(part["text"] for part in text)
    if not isinstance(text, str):
        raise ValueError(f"the message's {names[0]} is not text")
    return text


def _read_call(function: dict[str, Any]) -> Call:
    name, arguments = str(function.get("name") or ""), function.get("arguments") or {}
    try:
        return checked_call(name, read_json(arguments) if isinstance(arguments, str) else arguments)
    except Unreadable as error:
        return Call(name, error=str(error))


def _token_counts(reply: dict[str, Any]) -> tuple[int, int]:
    """Of the prompt and of the turn. Some servers count a thought in the total only."""
    usage = reply.get("usage") or {}
    prompt, turn = usage.get("prompt_tokens"), usage.get("completion_tokens")
    if not (isinstance(prompt, int) and isinstance(turn, int) and prompt > 0 and turn >= 0):
        raise ValueError("it has no usage.prompt_tokens and usage.completion_tokens, by which the budgets are kept")
    return prompt, max(turn, int(usage.get("total_tokens") or 0) - prompt)
