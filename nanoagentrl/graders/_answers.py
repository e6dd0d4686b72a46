"""Finds the answer in a text, and compares the kinds of answer that need no algebra."""

import re
import string
from collections import Counter

# Each pattern's group is the answer. A heading such as "#### 2" is told from GSM8K's mark by being the last line.
_MARKS = [
    re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL),
    re.compile(r"(?:^|(?<=[.>] )|(?<=>))[ *#]{0,8}(?:final )?answer\*{0,2}:\**\s*((?:\$\$|\\\[)\n.+|.+)", re.I | re.M),
    re.compile(r"(?:^|\s)#### ?([^\n]+)\Z"),
]
_SENTENCE = re.compile(r"(?:.*(?i:answer|option|choice) is\b:?|A:)(.+)|(-?[\d.,/]*\d|\(?[A-J]\)?)\.?")
_PROSE = re.compile(r"(?<![\\\w])[^\W\d]{2,} [^\W\d]{2,}")
_TEXT_COMMAND = re.compile(r"\\(?:text|math)(?:bf|rm|it|sf|tt)?\s*\{([^{}]*)\}")


def _boxes(text: str) -> list[tuple[int, str]]:
    """Where each closed box starts, and what it holds. One pass, as a broken model may open thousands."""
    spans = []
    opened: list[re.Match] = []
    for token in re.finditer(r"\\(?:boxed|fbox)\s*\{|\\[\\{}]|[{}]", text):
        if token[0] == "}" and opened:
            if (opening := opened.pop())[0] != "{":
                spans.append((opening.end(), token.start()))
        elif token[0].endswith("{") and token[0] != "\\{":
            opened.append(token)
    spans += [match.span(1) for match in re.finditer(r"\\boxed +([^\s${]+)", text)]
    return [(start, text[start:end].strip()) for start, end in sorted(spans)[-20:] if text[start:end].strip()]


def last_box(text: str) -> str | None:
    boxes = _boxes(text) if "box" in text else []
    return boxes[-1][1] if boxes else None


def strict_answer(text: str) -> str | None:
    """As in DemyAgent's code: nothing is stripped, and an unclosed last box is no answer."""
    _, found, rest = text[-100:].rpartition("\\boxed{")
    depth = 1
    for end, character in enumerate(rest if found else ""):
        depth += (character == "{") - (character == "}")
        if depth == 0:
            return rest[:end] or None
    return None


def final_answer(text: str) -> str | None:
    """The last answer marked in any of the ways that prompts ask for, or else stated in the last line."""
    text = text.strip()
    answers = _boxes(text)[-1:]
    marked = [(match.start(1), match[1].strip()) for mark in _MARKS for match in mark.finditer(text)]
    # A sentence that comments on a boxed answer does not replace it.
    answers += [(start, answer) for start, answer in marked if answer and not (answers and _PROSE.search(answer))]
    if answers:
        answer = max(answers, key=lambda found: found[0])[1]
    elif stated := _SENTENCE.fullmatch(text.rpartition("\n")[2].strip()[-500:]):
        answer = stated[1] or (stated[2] if "\n" not in text else "")
    else:
        return None
    answer = answer.partition("</answer>")[0]
    return answer.strip().removesuffix(".").removeprefix("**").removesuffix("**").strip() or None


def choice_letter(answer: str) -> str | None:
    """B from `B`, `(b)`, `\\text{B}` or `B. Paris`. None from `A or B`, `(A), (B)` or `A cat`."""
    plain = re.sub(r"\\[ ,;()\[\]]|[$*{}]", " ", _TEXT_COMMAND.sub(r"\1", answer)).strip()
    match = re.fullmatch(r"(?i:option |choice )?\(?([A-Za-z])(?:\s*[.):]+(.*))?", plain, re.DOTALL)
    if not match or re.match(r"\s*(?:,|or|and)\s*\(?[A-J]\b", match[2] or ""):
        return None
    return match[1].upper()


def normalised(answer: str) -> str:
    """SQuAD's rules, except that they would equate -3 with 3 and 1.5 with 15, and leave nothing of "A"."""
    answer = re.sub(r"\\[ ,;]|~", " ", _TEXT_COMMAND.sub(r"\1", answer)).lower().strip()
    if re.fullmatch(r"-?[\d,]*\.?\d+", answer):
        return answer.replace(",", "")
    bare = answer.translate(str.maketrans("", "", string.punctuation))
    return " ".join(re.sub(r"\b(a|an|the)\b", " ", bare).split() or bare.split() or [answer])


def word_f1(answer: str, reference: str) -> float:
    given, wanted = normalised(answer), normalised(reference)
    if {given, wanted} & {"yes", "no", "noanswer"}:
        return float(given == wanted)
    shared = (Counter(given.split()) & Counter(wanted.split())).total()
    return 2 * shared / (len(given.split()) + len(wanted.split())) if shared else 0.0
