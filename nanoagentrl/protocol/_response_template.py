"""Reads calls by the description that some tokenizers ship, for a format that formats.py does not know."""

import re
from dataclasses import dataclass
from typing import Any

from nanoagentrl.protocol.formats import Schemas, Unreadable, checked_call
from nanoagentrl.protocol.thoughts import ThoughtTags
from nanoagentrl.trajectory import Call


@dataclass
class ResponseTemplate:
    tokenizer: Any
    prompt: str  # transformers looks in it for the start of the turn, and for what the template has written of it
    example: str  # a turn with a call, as the chat template writes it
    name: str = "the tokenizer's response_template"

    def read_turn(self, text: str, tags: ThoughtTags, thinking: bool, tools: Schemas) -> tuple[str, list[Call]]:
        """As CallFormat's."""
        try:
            message = self.tokenizer.parse_response(text, prefix=self.prompt, tools=tools or None)
            functions = [call["function"] for call in message.get("tool_calls") or []] if tools else []
            calls = [checked_call(function["name"], function.get("arguments", {})) for function in functions]
        except (ValueError, KeyError, TypeError, RecursionError, Unreadable) as error:
            return text, [Call(error=str(error))] if tools else []
        # transformers reads a call that was cut off as a whole one with fewer arguments.
        ending = re.findall(r"<[^<>]+>|\S", self.example)[-1]
        if calls and not text.rstrip().endswith(ending):
            return text, [Call(error=f"a turn with calls must end in {ending}")]
        thought = message.get("reasoning_content") or message.get("thinking")
        return (f"<think>{thought}</think>" if thought else "") + (message.get("content") or ""), calls
