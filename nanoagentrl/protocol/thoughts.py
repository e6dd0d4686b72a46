"""How a model marks its thoughts. In a message they are always between <think> tags, which graders know."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class ThoughtTags:
    opening: str
    closing: str
    wrapper: str  # how a whole thought is written around {}, if the template does not write it
    other_markup: str | None = None  # a pattern for what else frames the parts of a turn, and says nothing

    def as_think(self, text: str) -> str:
        if self.other_markup:
            text = re.sub(self.other_markup, "", text)
        return text.replace(self.opening, "<think>").replace(self.closing, "</think>")

    def prefill(self, prompt: str) -> str:
        """What a prompt has already written of the thought: nothing, its opening tag, or all of an empty one."""
        found = re.search(rf"(?:{re.escape(self.opening)}\s*)?(?:{re.escape(self.closing)}\s*)?\Z", prompt)
        return found[0] if found else ""

    def is_open(self, prefill: str) -> bool:
        return prefill.rstrip() == self.opening

    def without_empty(self, text: str) -> str:
        """Without an empty thought at its start. Some templates write only the closing tag for one."""
        return re.sub(rf"\A\s*(?:{re.escape(self.opening)}\s*)?{re.escape(self.closing)}\s*", "", text)


THINK = ThoughtTags("<think>", "</think>", "<think>\n{}\n</think>\n\n")
_OTHERS = [
    ThoughtTags("<|channel>thought", "<channel|>", "<|channel>thought\n{}\n<channel|>"),  # Gemma 4
    ThoughtTags("[THINK]", "[/THINK]", "[THINK]{}[/THINK]"),  # Mistral
    ThoughtTags(  # gpt-oss, whose turn is a row of messages, each in a channel
        "<|channel|>analysis<|message|>",
        "<|end|>",
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        r"<\|start\|>assistant|<\|channel\|>(?:final|commentary)<\|message\|>",
    ),
]


def thought_tags_of(template: str) -> ThoughtTags:
    """Those that the template's source holds. Some of Gemma's name the channel's tags, but not the channel."""
    for tags in _OTHERS:
        if tags.closing in template and tags.opening.removesuffix("thought") in template:
            return tags
    return THINK
