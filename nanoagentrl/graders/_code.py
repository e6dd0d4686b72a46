"""Runs a program against its tests, by LiveCodeBench's rules.

A clean exit proves nothing. Each test must produce a value, which is compared here, outside the sandbox.
"""

import ast
import asyncio
import json
import re
import secrets
import textwrap
import warnings
from collections.abc import Iterator
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from nanoagentrl.graders.config import GraderConfig

if TYPE_CHECKING:
    from nanoagentrl.sandbox import Sandbox

_HARNESS = Path(__file__).with_name("_harness.py").read_text(encoding="utf-8")
_FENCE = re.compile(r"```([\w+]*)[ \t]*\r?\n(.*?)(?:^[ \t]*```|```[ \t]*$)", re.DOTALL | re.MULTILINE)
_UNREADABLE = (SyntaxError, ValueError, TypeError, MemoryError, RecursionError)


class _Test(NamedTuple):
    call: str  # of a function in the harness
    stdin: str
    expected: str | list  # the text to print, or the values of which the call must give one


def last_program(text: str) -> str | None:
    """The last block marked as Python or, if there is none, the last unmarked one."""
    blocks = [(language.lower(), code.rstrip()) for language, code in _FENCE.findall(text) if code.strip()]
    programs = [code for language, code in blocks if language in ("python", "python3", "py")]
    programs = programs or [code for language, code in blocks if not language]
    return programs[-1] if programs else None


async def run_tests(program: str, truth: dict, sandbox: "Sandbox", config: GraderConfig) -> list[bool | None]:
    """Whether each test passed (None: it timed out), or nothing if the program is not valid Python."""
    with warnings.catch_warnings(action="ignore"):  # invalid escapes, which are not the user's to fix
        program = _completed(program, truth)
        try:
            ast.parse(program)
        except _UNREADABLE:
            return []
        # Cases can be megabytes each, so they are prepared only when their turn comes.
        tests = list(_assert_tests(program, truth)) if "asserts" in truth else _case_tests(program, truth)

    async def run(test: _Test) -> bool | None:
        code = f"{_HARNESS}\n{test.call}"
        result = await sandbox.run(
            code, stdin=test.stdin, timeout=config.code_timeout, memory_mb=config.code_memory_mb, interactive=False
        )
        if not result.ok:
            return None if result.timed_out else False
        if isinstance(test.expected, str):
            return _same_output(result.stdout, test.expected)
        return _same_value(result.stdout.strip(), test.expected)

    if config.code_score == "fraction":
        return await asyncio.gather(*map(run, tests))
    results = []
    for test in tests:
        results.append(await run(test))
        if not results[-1]:
            break
    return results


def _completed(program: str, truth: dict) -> str:
    """Indented code is the body of HumanEval's stub, or a block that is indented as a whole."""
    if program.lstrip("\r\n").startswith((" ", "\t")):
        header = f"def {truth.get('entry_point')}("
        is_body = header in truth.get("setup", "") and header not in program
        return f"{truth['setup']}\n{program}" if is_body else textwrap.dedent(program)
    return program


def _case_tests(program: str, truth: dict) -> Iterator[_Test]:
    name = truth["fn_name"]
    entry_point = f"Solution().{name}" if re.search(r"^class Solution\b", program, re.MULTILINE) else name
    for given, wanted in zip(truth["inputs"], truth["outputs"], strict=True):
        if not name:
            yield _Test(f"run_script({program!r})", given, wanted)
            continue
        arguments, accepted = call_case(given, wanted)
        call = (program, "", entry_point, "value = candidate(*json.load(sys.stdin))")
        yield _Test(
            f"run_call(*{call!r}, 'list(value) if type(value) is tuple else value')", json.dumps(arguments), accepted
        )


def call_case(given: Any, wanted: Any) -> tuple[list, list]:
    """The arguments of a call, and the results that pass."""
    if isinstance(given, list):  # APPS and TACO wrap some results in a list, and do not say which
        return given, [wanted, *(wanted if isinstance(wanted, list) and len(wanted) == 1 else [])]
    return [json.loads(line) for line in given.split("\n") if line.strip()], [json.loads(wanted)]


def _assert_tests(program: str, truth: dict) -> Iterator[_Test]:
    """A test for each assert, if they are independent; otherwise one for all."""
    statements = ast.parse(truth["asserts"]).body
    if truth["entry_point"]:
        check = next(s for s in statements if isinstance(s, ast.FunctionDef) and s.name == "check")
        flat = [s.arg for s in check.args.args] == ["candidate"] and all(isinstance(s, ast.Assert) for s in check.body)
        statements += check.body if flat else ast.parse("check(candidate)").body
    count = next((n for n, s in enumerate(reversed(statements)) if not isinstance(s, ast.Assert)), len(statements))
    shared, asserts = statements[: len(statements) - count], statements[len(statements) - count :]
    if truth["entry_point"] and asserts:  # check() holds the expected values, and is no longer needed
        shared.remove(check)
    # HumanEval's `assert True` would be a free share of the score.
    asserts = [s for s in asserts if not isinstance(getattr(s, "test", None), ast.Constant)]
    for last in asserts or [ast.Pass()]:
        steps = shared
        if literal := _compared_with_literal(last):
            expression, expected = literal
        else:  # it has to be judged inside; reaching the end is shown by a word that the program cannot guess
            expected = secrets.token_hex(16)
            steps, expression = [*shared, last], repr(expected)
        call = (program, truth["setup"], truth["entry_point"], "\n".join(map(ast.unparse, steps)), expression)
        yield _Test(f"run_call(*{call!r})", "", [expected])


def _compared_with_literal(statement: ast.stmt) -> tuple[str, Any] | None:
    match statement:
        case ast.Assert(test=ast.Compare(left=left, ops=[ast.Eq()], comparators=[right])):
            try:
                return ast.unparse(left), ast.literal_eval(right)
            except _UNREADABLE:
                pass
    return None


def _same_value(printed: str, accepted: list) -> bool:
    try:
        return printed in map(repr, accepted) or ast.literal_eval(printed) in accepted  # inf is not a literal
    except _UNREADABLE:
        return False


def _same_output(printed: str, expected: str) -> bool:
    given, wanted = ([line.strip() for line in text.strip().split("\n")] for text in (printed, expected))
    try:
        return len(given) == len(wanted) and all(
            a == b or list(map(Decimal, a.split())) == list(map(Decimal, b.split()))
            for a, b in zip(given, wanted, strict=True)
        )
    except InvalidOperation:
        return False
