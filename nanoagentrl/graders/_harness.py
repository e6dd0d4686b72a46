"""Runs inside the sandbox: one program on one test. The grader sends this file's text followed by a call."""

import datetime
import os
import re
import sys
from collections import deque
from collections.abc import Callable, Iterator
from decimal import Decimal
from fractions import Fraction
from typing import Any

# LiveCodeBench's programs may use these without importing them. `builtins` comes late, to take back pow and open.
_MODULES = """string re datetime collections heapq bisect copy math random statistics itertools functools operator io
sys json builtins typing"""
_SCALARS = (bool, int, float, complex, str, bytes, range, Decimal, Fraction, re.Match, datetime.date, datetime.datetime)
_OPERATORS = ["eq", "ne", "lt", "le", "gt", "ge", "sub", "rsub", "abs", "round", "float", "contains"]


def _namespace(name: str) -> dict[str, Any]:
    sys.setrecursionlimit(50_000)
    sys.set_int_max_str_digits(0)
    module = sys.modules[name] = type(sys)(name)  # dataclasses and pickle look a class's module up
    for line in ("from {} import *", "import {}"):
        exec("\n".join(line.format(library) for library in _MODULES.split()), vars(module))
    module.__name__ = name
    return vars(module)


def run_script(program: str) -> None:
    exec(compile(program, "solution.py", "exec"), _namespace("__main__"))


def _plain(value: Any) -> Any:
    """The value in built-in types, whose comparisons a program cannot redefine."""
    kind = type(value)
    if any(kind is scalar for scalar in _SCALARS):  # `in` would ask the type's metaclass
        return value
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    for container in (list, tuple, set, frozenset):
        if isinstance(value, container):
            return container(map(_plain, value))
    if kind.__module__ == "numpy":
        return _plain(value.tolist())
    if isinstance(value, deque):
        return deque(map(_plain, value))
    if all(getattr(kind, f"__{name}__", None) is getattr(object, f"__{name}__", None) for name in _OPERATORS):
        return map(_plain, value) if isinstance(value, Iterator) else value  # None, a tree's node, a generator
    raise TypeError(f"a result of type {kind.__name__} could claim to equal anything")


def _guarded(function: Callable) -> Callable:
    return lambda *arguments, **keywords: _plain(function(*arguments, **keywords))


def run_call(program: str, setup: str, entry_point: str | None, statements: str, expression: str) -> None:
    """Runs the statements against the program, and prints only the value of the expression."""
    report = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    solution = _namespace("solution")
    exec(setup, solution)
    tests = solution | {"__name__": "__main__"}  # a copy, so that the program cannot replace its tests' helpers
    exec(compile(program, "solution.py", "exec"), solution)
    if entry_point:
        tests["candidate"] = tests[entry_point] = _guarded(eval(entry_point, solution))
    else:
        defined = {
            name: value for name, value in solution.items() if value is not tests.get(name) and name != "__name__"
        }
        tests |= {name: _guarded(value) if callable(value) else value for name, value in defined.items()}
    exec(statements, tests)
    print(repr(_plain(eval(expression, tests))), file=report, flush=True)
