"""Runs source text as the main module. Sent as it is to remote servers, so it needs only Python 3.8's library."""

from __future__ import annotations

import ast
import builtins
import linecache
import re
import sys
import textwrap
import traceback
import types

FILENAME = "main.py"
_FENCED = re.compile(r"^[ \t]*```[ \t]*(?:python3?|py)?[ \t]*\r?\n(.*?)(?:```[ \t\r]*$|\Z)", re.I | re.M | re.S)
_FRAMES_SHOWN = 5


def interpret(source: str, interactive: bool) -> int:
    """Returns the exit code. `interactive` tolerates fences, prints a trailing expression and shortens tracebacks."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__file__=FILENAME, __builtins__=builtins)
    sys.argv = [FILENAME]
    try:
        source = _unwrap(source.lstrip("\ufeff"), interactive)
        linecache.cache[FILENAME] = (len(source), None, [line + "\n" for line in source.split("\n")], FILENAME)
        if interactive:
            sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
            tree = ast.parse(source, FILENAME)
            last = tree.body[-1] if tree.body else None
            if isinstance(last, ast.Expr):
                tree.body.pop()
            exec(compile(tree, FILENAME, "exec", dont_inherit=True), vars(main))
            if isinstance(last, ast.Expr):
                value = eval(compile(ast.Expression(last.value), FILENAME, "eval", dont_inherit=True), vars(main))
                if value is not None:
                    print(value)
        else:
            exec(compile(source, FILENAME, "exec", dont_inherit=True), vars(main))
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return (stop.code or 0) & 0xFF
        print(stop.code, file=sys.stderr)
        return 1
    except BaseException as error:
        _report(error, interactive)
        return 1
    return 0


def _unwrap(source: str, interactive: bool) -> str:
    """Valid Python is left alone, even with a fence inside a string."""
    if not interactive or ("```" not in source and not source.lstrip("\r\n")[:1].isspace()):
        return source
    try:
        ast.parse(source, FILENAME)
    except SyntaxError:
        blocks = _FENCED.findall(source) or [re.sub(r"\A\s*```(python3?\b|py\b)?|```\s*\Z", "", source)]
        return "\n".join(textwrap.dedent(block) for block in blocks)
    return source


def _report(error: BaseException, interactive: bool) -> None:
    if not interactive:
        error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error, error.__traceback__)
        return
    report = traceback.TracebackException.from_exception(error)
    pending = [report]
    while pending:  # the model can act only on its own frames, and pays for every token
        part = pending.pop()
        part.stack[:] = [frame for frame in part.stack if frame.filename == FILENAME][-_FRAMES_SHOWN:]
        pending += filter(None, [part.__cause__, part.__context__, *(getattr(part, "exceptions", None) or [])])
    print("".join(report.format()), end="", file=sys.stderr)
