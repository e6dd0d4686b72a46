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
_CELL = "<code>"  # not a file's name, or a syntax error would quote that file, fences and all
_FENCED = re.compile(r"^[ \t]*```[ \t]*(\w*)[ \t]*\r?\n(.*?)(?:```[ \t\r]*$|\Z)", re.M | re.S)
_FRAMES_SHOWN = 5


def interpret(source: str, interactive: bool) -> int:
    """Returns the exit code. `interactive` tolerates fences, prints a trailing expression and shortens tracebacks."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__file__=FILENAME, __builtins__=builtins)
    sys.argv = [FILENAME]
    source = source.lstrip("\ufeff")
    try:
        if interactive:
            _run_cell(_unwrap(source), vars(main))
        else:
            exec(compile(source, FILENAME, "exec", dont_inherit=True), vars(main))
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return (stop.code or 0) & 0xFF
        print(stop.code, file=sys.stderr)
        return 1
    except BaseException as error:
        if isinstance(error, MemoryError):  # make room for the report
            vars(main).clear()
            traceback.clear_frames(error.__traceback__)
        _report(error, interactive)
        return 1
    return 0


def _unwrap(source: str) -> str:
    """Strips fences and a common indent. Valid Python is left alone, even with a fence inside a string."""
    if "```" not in source and not source.lstrip("\r\n")[:1].isspace():
        return source
    try:
        ast.parse(source, _CELL)
    except SyntaxError:
        blocks = [block for tag, block in _FENCED.findall(source) if tag.lower() in ("", "py", "python", "python3")]
        blocks = blocks or [re.sub(r"\A\s*```(python3?\b|py\b)?|```\s*\Z", "", source)]
        return "\n".join(textwrap.dedent(block) for block in blocks)
    return source


def _run_cell(source: str, namespace: dict) -> None:
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]  # so that a crash loses no line
    linecache.cache[_CELL] = (len(source), None, [line + "\n" for line in source.split("\n")], _CELL)
    tree = ast.parse(source, _CELL)
    last = tree.body[-1] if tree.body else None
    expression = None
    if isinstance(last, ast.Expr):
        expression = compile(ast.Expression(last.value), _CELL, "eval", dont_inherit=True)
        tree.body.pop()
    exec(compile(tree, _CELL, "exec", dont_inherit=True), namespace)
    if expression and (value := eval(expression, namespace)) is not None:
        print(value)


def _report(error: BaseException, interactive: bool) -> None:
    if not interactive:
        error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error, error.__traceback__)
        return
    report = traceback.TracebackException.from_exception(error)
    pending = [report]
    while pending:  # the model can act only on its own frames, and pays for every token
        part = pending.pop()
        part.stack[:] = [frame for frame in part.stack if frame.filename == _CELL][-_FRAMES_SHOWN:]
        pending += filter(None, [part.__cause__, part.__context__, *(getattr(part, "exceptions", None) or [])])
    print("".join(report.format()), end="", file=sys.stderr)
