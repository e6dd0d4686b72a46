"""The loaders and graders against public data sets and their published labels, in $NANOAGENTRL_PUBLIC_DATA.

The tests check the figures of docs/measurements.md.
"""

import ast
import asyncio
import json
import os
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from nanoagentrl.data import Problem, ProblemsConfig, decoded, load_conversations, load_problems, read_rows
from nanoagentrl.graders import Grader, GraderConfig
from nanoagentrl.sandbox import Sandbox, SandboxConfig

DATA = os.environ.get("NANOAGENTRL_PUBLIC_DATA")
pytestmark = pytest.mark.skipif(not DATA, reason="NANOAGENTRL_PUBLIC_DATA is not set")


@pytest.fixture(scope="module")
def correct():
    with Sandbox(SandboxConfig(workers=1)) as sandbox, Grader(GraderConfig(math_workers=1), sandbox) as grader:
        yield lambda problem, text: asyncio.run(grader.grade(problem, text)).correct


def rows(name):
    return list(read_rows(f"{DATA}/{name}"))


def problems(name):
    return load_problems([f"{DATA}/{name}"], ProblemsConfig())


def with_rows(name):
    return list(zip(problems(name), rows(name), strict=True))


def math(truth):
    return Problem("", 0, "math", "", [], truth)


def plain_math_verify(truth, text):
    from math_verify import parse, verify

    return verify(parse(f"${truth}$"), parse(text))


@pytest.mark.long
def test_every_problem_file_loads_whole():
    names = [
        f"{folder}/{p.name}" for folder in ("math", "verl", "science", "code") for p in Path(DATA, folder).iterdir()
    ]
    for name in set(names) - {"code/livecodebench_o1mini_graded.json"}:  # answers, without tests
        loaded = with_rows(name)
        if name.startswith("verl"):  # each has an instruction of its own
            assert all(problem.messages == row["prompt"] for problem, row in loaded)
        if kind := {"code": "code", "science": "choice"}.get(name.split("/")[0]):
            assert {problem.kind for problem, _ in loaded} == {kind}


def test_sharegpt_keeps_every_call():
    name = "sft/glaive_toolcall_sharegpt_sample.json"
    made = [
        m["tool_calls"][0]["function"]
        for c in load_conversations([f"{DATA}/{name}"])
        for m in c.messages
        if "tool_calls" in m
    ]
    assert made == [
        json.loads(t["value"]) for row in rows(name) for t in row["conversations"] if t["from"] == "function_call"
    ]


@pytest.mark.long
def test_qwens_labels(correct):
    """The labels were made against `gt`, which garbles row 3's answer. Row 72's label rejects 10000 for 10{,}000."""
    against = {"gt": Counter(), "answer": Counter()}
    for problem, row in with_rows("grading/qwen25_math_cot_100.jsonl"):
        for text, label in zip(row["response"], row["score"], strict=True):
            against["gt"][problem.index] += correct(replace(problem, truth=row["gt"]), text) != label
            against["answer"][problem.index] += correct(problem, text) != label
    assert (+against["gt"], +against["answer"]) == ({72: 1}, {3: 8, 72: 1})


def test_math500s_own_solutions(correct):
    assert sum(correct(problem, row["solution"]) for problem, row in with_rows("math/math500.jsonl")) == 500


@pytest.mark.long
def test_livecodebenchs_official_grades(correct):
    tasks = {
        json.loads(row["labels"])["task_id"].split("/")[1]: p
        for p, row in with_rows("code/livecodebench_sandboxfusion.jsonl")
    }
    answers = rows("code/livecodebench_o1mini_graded.json")
    assert [[correct(tasks[a["question_id"]], a["output_list"][0])] for a in answers] == [
        a["graded_list"] for a in answers
    ]


@pytest.mark.slow
def test_gsm8ks_labels(correct):
    name = "grading/gsm8k_model_solutions.jsonl"
    samples = [(p, sample) for p, row in with_rows(name) for sample in row.values() if isinstance(sample, dict)]
    assert sum(correct(p, sample["solution"]) == sample["is_correct"] for p, sample in samples) == 5276


@pytest.mark.slow
def test_real_spellings_against_plain_math_verify(correct):
    """Answers are derived from each truth by rule: its bare number, other LaTeX for it, and one digit changed."""
    names = [
        "math/math500.jsonl",
        "math/aime2024.jsonl",
        "verl/arpo_train_10k_sample.parquet",
        "verl/arpo_valid.parquet",
    ]
    truths = sorted(
        {p.truth for name in names for p in problems(name) if p.kind == "math" and isinstance(p.truth, str)}
    )
    cases = []
    for truth in truths:
        dressed = re.fullmatch(
            r"(?:[A-E][.:] |\\?\$)?(-?\d+(?:,(?:\\!)?\d{3})*(?:\.\d+)?)"
            r"(\\*%|\^\\circ|,|\s*\\(?:text|mbox).*| ?[a-z]{2,})?",
            truth,
        )
        if dressed and (bare := re.sub(r"^0+(?=\d)|[,\\!]", "", dressed[1])) != truth and " or " not in truth:
            cases.append(("bare", truth, bare))
        if (other := re.sub(r"\\left|\\right", "", truth).replace(r"\frac", r"\dfrac").replace(", ", ",")) != truth:
            cases.append(("latex", truth, other))
        if not truth.isdigit() and (digit := re.search(r"[1-8]", truth)):
            cases.append(("wrong", truth, f"{truth[: digit.start()]}{int(digit[0]) + 1}{truth[digit.end() :]}"))
    ours = {case for case in cases if correct(math(case[1]), f"\\boxed{{{case[2]}}}")}
    plain = {case for case in cases if plain_math_verify(case[1], f"\\boxed{{{case[2]}}}")}
    total, by_us, by_plain = (Counter(case[0] for case in group) for group in (cases, ours, plain))
    print(f"cases {total}\nours {by_us}\nplain {by_plain}\nonly plain {plain - ours}")
    print("our mistakes", [case for case in cases if (case in ours) == (case[0] == "wrong")])
    assert by_us["bare"] > by_plain["bare"] and by_us["latex"] >= by_plain["latex"]
    assert {case for case in ours - plain if case[0] == "wrong"} == set()


@pytest.mark.slow
def test_mapcoders_labels_for_stdin_problems(correct):
    tasks = [(problem, row) for problem, row in with_rows("code/apps_gpt4_graded.jsonl") if not row["starter_code"]]
    assert sum(correct(problem, row["responses"][0]) == row["is_solved"] for problem, row in tasks) == 52


def reference(row):
    if "canonical_solution" in row:
        return row["prompt"] + row["canonical_solution"]
    solutions = row.get("code") or decoded(row["solutions"])
    return solutions[0] if isinstance(solutions, list) else solutions


# Row 21's solution is not valid Python, and row 25's needs ordered sets. The other problems allow several outputs.
FAILING = {"apps_interview.arrow": [32], "apps_introductory.arrow": [17, 21, 25, 36, 37]}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*invalid escape")
@pytest.mark.parametrize(
    "name", ["HumanEval.jsonl.gz", "mbpp.jsonl", "leetcode_rllm_test.json", "taco_areal.jsonl", *FAILING]
)
def test_reference_solutions_pass_and_emptied_ones_fail(correct, name):
    def emptied(program):
        tree = ast.parse(program)
        tree.body = [
            s for s in tree.body if isinstance(s, ast.FunctionDef | ast.ClassDef | ast.Import | ast.ImportFrom)
        ]
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef):
                node.body = [ast.Pass()]
        return ast.unparse(tree) + "\npass"

    tasks = [(problem, reference(row)) for problem, row in with_rows(f"code/{name}")]
    assert [p.index for p, program in tasks if not correct(p, f"```python\n{program}\n```")] == FAILING.get(name, [])
    assert [p.index for p, program in tasks if correct(p, f"```python\n{emptied(program)}\n```")] == []
