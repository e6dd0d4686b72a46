"""The layouts of problem files: which columns give a row away, and how to read its question and truth."""

import math
import random
import re
from collections.abc import Callable
from decimal import Decimal
from string import ascii_uppercase
from typing import Any, NamedTuple

from nanoagentrl.data._files import Row, column_name, decoded
from nanoagentrl.data._tests import read_tests, unpacked
from nanoagentrl.data.config import ProblemsConfig
from nanoagentrl.errors import UserError
from nanoagentrl.graders._answers import final_answer, last_box

# The usual columns for each role, best first, spelled as `column_name` leaves them.
COLUMNS = {
    "question": "question problem question_content query prompt messages text description content input",
    "answer": "final_answer answer answers golden_answers ground_truth expected_answer correct_answer answer_key "
    "answer_index gt target label solution",
    "choices": "choices options",
    "tests": "input_output test_list tests test_cases test",
}


class Task(NamedTuple):
    prompt: str | list
    truth: Any
    kind: str


def read_task(row: Row, config: ProblemsConfig) -> tuple[str, Task]:
    """The name of the row's layout, and what the row asks."""
    if "nanoagentrl_version" in row:
        return "curated", _curated(row)
    row = {**row, **{role: _column(row, role, config) for role in COLUMNS}}
    if config.kind == "custom":
        return "custom", Task(row["question"], _verl_truth(row) if "reward_model" in row else row["answer"], "custom")
    # A column named by the user outranks the layouts that would not read it.
    named = set(config.columns) - {"question"}
    for name, columns, read in _LAYOUTS:
        if all(row.get(column) is not None for column in columns) and (not named or named & set(columns)):
            try:
                task = read(row, config.kind)
            except (AttributeError, TypeError, ValueError) as error:
                raise UserError(
                    f"it has the columns of the {name} layout, but not their types ({error}). "
                    "Correct the row, or name the columns to read with problems.columns."
                ) from error
            if config.kind not in ("auto", task.kind):
                raise UserError(f"problems.kind is {config.kind}, but this is a {task.kind} task. Set it to auto.")
            return name, task
    raise UserError(
        f"found no answer and no tests; the row has {', '.join(k for k, v in row.items() if v is not None)}. "
        "Fill in the answer, or name its column with problems.columns.answer=NAME."
    )


def _column(row: Row, role: str, config: ProblemsConfig) -> Any:
    names = [column_name(config.columns[role])] if role in config.columns else COLUMNS[role].split()
    values = [row[name] for name in names if name in row]
    if role == "question":  # a ready prompt is better than the bare question beside it
        chats = [v for v in map(decoded, values) if isinstance(v, list) and v and isinstance(v[0], dict)]
        values = chats or [value.strip("\n") for value in values if isinstance(value, str) and value.strip()]
    if not values and (role == "question" or role in config.columns):
        raise UserError(
            f"found no {config.columns.get(role, role)}; the row has {', '.join(row)}. "
            f"Fill it in, or name its column with problems.columns.{role}=NAME."
        )
    return values[0] if values else None


def _curated(row: Row) -> Task:
    if row["nanoagentrl_version"] != 1 or not {"prompt", "kind"} <= set(row):
        raise UserError("this is not a version 1 row of `curate.py select`. Select again, or upgrade nanoagentrl.")
    return Task(row["prompt"], row.get("truth"), row["kind"])


def _verl_truth(row: Row) -> Any:
    reward = decoded(row["reward_model"])
    return reward.get("ground_truth") if isinstance(reward, dict) else None


def _verl(row: Row, kind: str) -> Task:
    truth = _verl_truth(row)
    fields = decoded(truth)
    if isinstance(fields, dict) and "target" in fields:
        return _answer({**row, "answer": fields["target"]}, "short" if kind == "auto" else kind)
    labels = f"{row.get('ability')} {row.get('data_source')}".lower()
    if kind == "code" or (isinstance(fields, dict) and fields) or ("code" in labels and "math" not in labels):
        return _code({**row, "tests": truth}, kind)
    return _answer({**row, "answer": truth}, kind)


def _code(row: Row, kind: str, setup: str = "") -> Task:
    metadata = decoded(row.get("metadata"))
    fn_name = metadata.get("func_name") if isinstance(metadata, dict) else None
    tests = read_tests(row["tests"], fn_name, row.get("entry_point"), setup)
    prompt, starter = row["question"], row.get("starter_code", "").strip("\n")
    if isinstance(prompt, str):  # the model cannot guess how it will be called
        if "inputs" in tests and not tests["fn_name"]:
            if not re.search("stdin|standard input", prompt, re.IGNORECASE):
                prompt += "\n\nRead from standard input and write to standard output."
        elif starter.strip() and starter.strip() not in prompt:
            prompt += f"\n\nStart from this code:\n```python\n{starter}\n```"
        elif name := (tests.get("fn_name") or tests.get("entry_point")):
            if name.rpartition(".")[2] not in prompt:
                prompt += f"\n\nThe tests call `{name}`."
        elif example := re.search(r"^assert.*", tests["asserts"], re.MULTILINE):
            prompt += f"\n\nIt should pass tests such as:\n{example[0].strip()}"
    return Task(prompt, tests, "code")


def _livecodebench(row: Row, kind: str) -> Task:
    public, private = unpacked(row["public_test_cases"]), unpacked(row["private_test_cases"])
    if not (isinstance(public, list) and isinstance(private, list)):
        raise UserError("public_test_cases and private_test_cases must each hold a list of tests.")
    return _code({**row, "tests": public + private}, kind)


def _humaneval(row: Row, kind: str) -> Task:
    """`prompt` is code that the solution relies on: a stub in HumanEval, imports in LeetCodeDataset."""
    question = row.get("problem_description") or row["question"]
    if question == row["prompt"].strip("\n"):
        question = f"Complete this function:\n```python\n{question}\n```"
    return _code({**row, "question": question}, kind, setup=row["prompt"])


def _mbpp(row: Row, kind: str) -> Task:
    """Its setup code builds objects of the solution's classes, so it runs with the asserts."""
    tests = decoded(row["tests"])
    if isinstance(tests, list):
        tests = [*decoded(row.get("test_imports", [])), *filter(None, [row.get("test_setup_code")]), *tests]
    return _code({**row, "tests": tests}, kind)


def _gpqa(row: Row, kind: str) -> Task:
    right = _text(row["correct_answer"])
    choices = [right, *(_text(row.get(f"incorrect_answer_{number}")) for number in (1, 2, 3))]
    random.Random(row["question"]).shuffle(choices)  # the same order in every run
    return _choice({**row, "choices": choices, "answer": choices.index(right)}, kind)


def _lettered(row: Row, kind: str) -> Task:
    if not _LETTER.fullmatch(_text(row["answer"]).upper()):  # a, b and c may be a problem's coefficients
        return _answer(row, kind)
    return _choice({**row, "choices": {letter: row[letter] for letter in "abcdefghij" if letter in row}}, kind)


def _choice(row: Row, kind: str) -> Task:
    choices, answer, labels = decoded(row["choices"]), row["answer"], []
    if isinstance(choices, dict):  # ARC's two lists, or a text for each label
        pairs = (
            (choices["label"], choices["text"]) if {"label", "text"} <= set(choices) else (choices, choices.values())
        )
        labels, choices = [str(label).upper() for label in pairs[0]], list(pairs[1])
    if not choices:
        return _answer(row, kind)
    if not (isinstance(choices, list) and 2 <= len(choices) <= 26 and isinstance(row["question"], str)):
        raise UserError(f"expected a question as text and a list of 2 to 26 choices, but found {choices!r:.60}.")
    letters, texts, given = ascii_uppercase[: len(choices)], [_text(choice) for choice in choices], _text(answer)
    if all(re.match(rf"\(?{letter}[.):]", text) for letter, text in zip(letters, texts, strict=True)):
        texts = [re.sub(r"^\(?.[.):]\s*", "", text) for text in texts]
    labels = labels or list(letters)
    if (label := given.upper().strip("().")) in labels:
        meanings = {labels.index(label)}
    else:  # a number is an index; a string of digits, as in a CSV file, could also be a choice's text
        meanings = {int(given)} if given.isdecimal() and int(given) < len(texts) else set()
        meanings |= {texts.index(given)} if isinstance(answer, str) and given in texts else set()
    if len(meanings) != 1:
        raise UserError(f"the answer {answer!r} must pick exactly one of {texts}. Give a letter, or an index from 0.")
    listed = "\n".join(f"{letter}. {text}" for letter, text in zip(letters, texts, strict=True))
    return Task(f"{row['question']}\n\n{listed}", letters[meanings.pop()], "choice")


def _answer(row: Row, kind: str) -> Task:
    prompt, answer = row["question"], row["answer"]
    if isinstance(prompt, str) and isinstance(row.get("body"), str):  # SVAMP and ASDiv keep the story apart
        prompt = f"{row['body']} {prompt}"
    listed = decoded(answer)
    if isinstance(listed, dict) and "text" in listed:  # SQuAD
        answer = listed["text"]
    elif isinstance(listed, list) and listed and all(isinstance(item, str) for item in listed):
        answer = listed  # ["5"] is a list of answers, but the text [1, 2] is an interval
    elif isinstance(answer, list) and answer:  # numbers in a list are the parts of one answer
        answer = f"[{', '.join(map(_text, answer))}]" if len(answer) > 1 else answer[0]
    references = [_final(_text(item)) for item in (answer if isinstance(answer, list) and answer else [answer])]
    if kind in ("auto", "code"):
        kind = _guess_kind(row, references)
    if kind == "choice":
        if not (letter := _LETTER.fullmatch(references[0])):
            raise UserError(f"problems.kind is choice, but the answer {references[0]!r:.60} is not a capital letter.")
        return Task(prompt, letter[1], kind)
    return Task(prompt, references[0] if kind == "math" and len(references) == 1 else references, kind)


_LETTER = re.compile(r"(?:\\text\w*\{)?\(?([A-J])\)?\}?")
_WORDS = re.compile(r"(?!sqrt|sin|cos|tan|log|exp)(?<![^\W\d])[^\W\d_]{3}|^[^\W\d_]{2}$")
_QUANTITY = re.compile(r"[-$]*\d[\d.,/]* ?[a-z /]+\.?")


def _guess_kind(row: Row, references: list[str]) -> str:
    prompt = row["question"] if isinstance(row["question"], str) else str(row["question"][-1].get("content"))
    if _LETTER.fullmatch(references[0]) and all(re.search(rf"(?<![\w\\]){x}\s?[.):]", prompt) for x in "AB"):
        return "choice"
    ability = str(row.get("ability")).lower()
    if ability == "math":
        return "math"
    if ability in ("qa", "fact-reasoning") or "golden_answers" in row or "supporting_facts" in row:
        return "short"
    plain = [reference for reference in references if not re.search(r"[\\^=]", reference)]
    if plain and isinstance(row["answer"], list) and isinstance(row["answer"][0], str) and "final_answer" not in row:
        return "short"  # question-answering sets list their answers, years and counts included
    return "short" if any(_WORDS.search(text) and not _QUANTITY.fullmatch(text) for text in plain) else "math"


def _final(answer: str) -> str:
    """The answer itself, where the column holds a worked solution."""
    if marked := re.search(r"(?:^|\s)#### *(.+)\Z", answer):
        return re.sub(r"(?<=\d),(?=\d{3}\b)", "", marked[1])
    return last_box(answer) or ("\n" in answer and final_answer(answer)) or answer


def _text(value: Any) -> str:
    if isinstance(value, float) and math.isfinite(value):  # 27.0 is 27, and 1e-07 would read as LaTeX for e - 7
        return format(Decimal(repr(value)).normalize(), "f")
    if not isinstance(value, str | int | Decimal) or not str(value).strip():
        raise UserError(f"expected an answer as text or a number, but found {value!r:.60}.")
    return str(value).strip()


# A row has the first layout whose columns it has. A role in COLUMNS stands for any of its names.
_LAYOUTS: list[tuple[str, tuple[str, ...], Callable[[Row, str], Task]]] = [
    ("verl", ("reward_model",), _verl),
    ("livecodebench", ("public_test_cases", "private_test_cases"), _livecodebench),
    ("humaneval", ("prompt", "entry_point", "test"), _humaneval),
    ("mbpp", ("test_list",), _mbpp),
    ("tests", ("tests",), _code),
    ("gpqa", ("correct_answer", "incorrect_answer_1"), _gpqa),
    ("choices", ("choices", "answer"), _choice),
    ("lettered choices", ("a", "b", "c", "answer"), _lettered),
    ("question and answer", ("answer",), _answer),
]
