"""Which of the tags in a model's text are markup. One inside a call's argument is text, and so is a call in a thought.

Text is read once, from left to right. No pattern gives back what it has taken (`*+`), so the time is linear.
"""

import re
from collections.abc import Iterable
from functools import cache

from nanoagentrl.protocol.thoughts import THINK, ThoughtTags


def any_number_of(*patterns: str) -> str:
    return f"(?:(?>{'|'.join(patterns)}))*+"  # without the atomic group, Python before 3.11.5 matches wrongly


def up_to(*tags: str) -> str:
    """Text that runs to the first of these tags, or to the end."""
    return any_number_of("[^<]+", f"(?!{'|'.join(tags)})<")


# A call is whole if its quotes pair up. Outside of its strings, JSON has neither < nor a backslash.
JSON_STRING = '"' + any_number_of(r'[^"\\]+', r"\\.") + '"'
JSON = any_number_of(r'[^"<\\]+', JSON_STRING)
WHOLE_CALL = f"<tool_call>{JSON}</tool_call>"
BROKEN_CALL = f"<tool_call>{up_to('</tool_call>')}(?:</tool_call>)?"
_NO_MENTION = r"(?!(?<=`)</?\w{1,9}>`)"  # prose names a tag by putting it between backticks


@cache
def call_markup(whole: str, broken: str, tags: ThoughtTags) -> tuple[re.Pattern, re.Pattern]:
    """What to look for outside of a thought, and inside one, which may mention a call's tag even without backticks."""
    opening, closing = re.escape(tags.opening), re.escape(tags.closing)
    start = r"(?=[<\[{]| to=)"  # how all markup begins. It spares trying each pattern at each letter.
    outside = f"{start}{_NO_MENTION}(?:{opening}|{closing}|{whole}|{broken})"
    inside = f"{start}(?:{_NO_MENTION}{closing}|{whole})"
    return re.compile(outside, re.DOTALL), re.compile(inside, re.DOTALL)


_OUTSIDE_THOUGHT, _INSIDE_THOUGHT = call_markup(WHOLE_CALL, BROKEN_CALL, THINK)


def outside_thoughts(
    text: str,
    thinking: bool = False,
    outside: re.Pattern = _OUTSIDE_THOUGHT,
    inside: re.Pattern = _INSIDE_THOUGHT,
    tags: ThoughtTags = THINK,
) -> tuple[list[re.Match], bool]:
    """The calls that are not in a thought, and whether the text ends in one. `thinking`: whether it begins in one."""
    found: list[re.Match] = []
    position = 0
    while match := (inside if thinking else outside).search(text, position):
        position = match.end()
        if match[0] == tags.opening:
            thinking = True
        elif match[0] == tags.closing:
            if not thinking:  # some models leave out the opening tag, and then all so far was a thought
                found.clear()
            thinking = False
        elif not thinking:
            found.append(match)
    return found, thinking


def without_calls(text: str) -> str:
    return re.sub(WHOLE_CALL, "", text, flags=re.DOTALL)


def inline_markup(calls: dict[str, str], others: Iterable[str], finished: bool = True) -> re.Pattern:
    """Matches a call in the tags that `calls` has for each tool, or else a single tag. Groups hold closing tags.

    A call that is not closed may be a mere mention of its tag, so its match ends at the next tag that could be markup.
    """
    names = "|".join([*calls.values(), *others, "think"])
    patterns = [WHOLE_CALL]
    for tool, name in calls.items():
        if tool == "code_interpreter":
            start = _python(f"</{name}>", f"</?(?:{names})>", finished)
        else:
            start = up_to(f"<(?:{names})>", "</think>", f"</{name}>")
        patterns.append(f"<{name}>{start}(?:{up_to(f'</?{name}>')}(</{name}>))?")
    return re.compile("|".join([*patterns, f"<(?:{names})>", f"(</(?:{names})>)"]), re.DOTALL)


def closing_tag(match: re.Match) -> str | None:
    """What closes a match of `inline_markup`, if anything does."""
    return match[match.lastindex] if match.lastindex else None


def _python(closing: str, any_tag: str, finished: bool) -> str:
    """A program, up to its first tag that is in neither a string nor a comment."""
    cut_off = "" if finished else r"|\Z"  # a string that is still being written has no closing quote yet
    strings = [q + any_number_of(r"\\.", f"(?!{q}).") + f"(?:{q}{cut_off})" for q in ('"""', "'''")]
    strings += [q + any_number_of(r"\\.", rf"[^{q}\n]") + f"(?:{q}{cut_off})" for q in "\"'"]
    comment = "#" + any_number_of(rf"(?!{closing})[^\n]")
    word = r"(?i:(?![rbfu]{1,2}'))\w+'?"  # the apostrophe of "it's" opens no string, and that of f'...' does
    return any_number_of(*strings, comment, word, r"\\[^<]", f"(?!{any_tag}).")
