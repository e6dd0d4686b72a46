"""The life of a worker's fork: take one call, give up every privilege, run the code and end as Python would."""

import atexit
import contextlib
import gc
import io
import json
import os
import pickle
import resource
import signal
import socket
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from nanoagentrl.sandbox import _guards
from nanoagentrl.sandbox._call import Call
from nanoagentrl.sandbox._interpreter import FILENAME, interpret
from nanoagentrl.sandbox.config import SandboxConfig

MB = 2**20
TIME_IS_UP = signal.SIGXCPU


def receive(trainer: socket.socket, seeders: list[Callable[[], object]]) -> Call:
    """Only the fork reads the call, so no trace of it stays in the worker for a later program to find."""
    os.setpgid(0, 0)
    _guards.die_with_parent()
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(TIME_IS_UP, lambda *_: _flush_and_exit(1))
    for seed in seeders:
        seed()
    with trainer.makefile("rb") as stream:
        call = pickle.load(stream)
    trainer.sendall(json.dumps({"group": os.getpid()}).encode() + b"\n")
    return call


def confine(call: Call, config: SandboxConfig, guards: _guards.Guards, worker: socket.socket, warm_bytes: int) -> None:
    """Starts in the call's folder, and ends in the scratch folder with no descriptor but 0, 1 and 2."""
    Path("stdin").write_bytes(call.stdin.encode(errors="replace"))
    for name, content in {**call.files, FILENAME: call.code.encode(errors="replace")}.items():
        if parent := os.path.dirname(name):
            os.makedirs(f"scratch/{parent}", exist_ok=True)
        Path("scratch", name).write_bytes(content)
    streams = [
        os.open("stdin", os.O_RDONLY),
        *(os.open(name, os.O_WRONLY | os.O_APPEND) for name in ("stdout", "stderr")),
    ]
    listener = _guards.apply(guards, readable=["stdin"], writable=["scratch", "stdout", "stderr"])
    os.chdir("scratch")
    sys.path.insert(0, os.getcwd())
    ready = pickle.dumps((call.timeout, call.memory_mb, call.fetch))
    _lower(resource.RLIMIT_CORE, 0)
    _lower(resource.RLIMIT_FSIZE, max(config.disk_mb, config.output_mb) * MB + 1)
    socket.send_fds(worker, [b"+"], [] if listener is None else [listener])
    worker.sendall(ready)
    # From here on, whatever goes wrong is the program's doing.
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    os.closerange(3, 256)  # a worker holds about ten
    _lower(resource.RLIMIT_NOFILE, 1024)
    if sys.platform == "linux":  # macOS does not enforce it
        _lower(resource.RLIMIT_AS, warm_bytes + call.memory_mb * MB)


def run(call: Call) -> NoReturn:
    """Does what Python does at exit, but for taking the preloaded modules apart, which is slower than most calls."""
    code = 1
    try:
        sys.stdin = sys.__stdin__ = open(0, encoding="utf-8", closefd=False)  # type: ignore[misc]  # noqa: SIM115
        code = interpret(call.code, call.interactive)
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        for item in gc.get_objects():  # only the program's own: the worker's are frozen
            if issubclass(type(item), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
                with contextlib.suppress(OSError, ValueError):
                    item.flush()
        _flush()
        del sys.modules["__main__"]
        gc.collect()  # runs __del__ methods
    finally:
        _flush_and_exit(code)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(Exception):  # the program may have closed or replaced it
            stream.flush()  # type: ignore[union-attr]
    _guards.libc.fflush(None)


def _flush_and_exit(code: int) -> NoReturn:
    try:
        _flush()
    finally:
        os._exit(code)


def _lower(limit: int, value: int) -> None:
    _, hard = resource.getrlimit(limit)
    value = value if hard == resource.RLIM_INFINITY else min(value, hard)
    resource.setrlimit(limit, (value, value))
