"""A warm process that forks once for each call, watches the fork and reports how it ended.

It runs no untrusted code, and neither a call's input nor its output passes through its memory.
"""

import atexit
import contextlib
import gc
import glob
import importlib
import json
import os
import pickle
import random
import select
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any, BinaryIO

import psutil

from nanoagentrl.sandbox import _guards, _program, _scratch
from nanoagentrl.sandbox._program import MB
from nanoagentrl.sandbox.config import SandboxConfig

_WATCH_SECONDS = 0.05
_FLUSH_SECONDS = 0.2
_MOST_THREADS = 1024


def main() -> None:
    _, _, folder, settings = sys.argv
    del sys.path[0]  # the repository, which programs may not read
    code = 0
    try:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        worker = _Worker(SandboxConfig(**json.loads(settings)), folder)
        while True:
            worker.serve_one_call()
    except (SystemExit, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
        code = 1
    finally:
        _scratch.remove(folder)
        os._exit(code)


class _Worker:
    def __init__(self, config: SandboxConfig, folder: str) -> None:
        self.config = config
        self.folder = f"{folder}/call"
        self.scratch = f"{folder}/call/scratch"
        self.parent = os.getppid()
        self.trainer = socket.socket(fileno=0)
        self.guards = _guards.prepare(config.readable)
        for name in config.preload:
            try:
                importlib.import_module(name)
            except Exception as error:
                self.send({"error": f"sandbox.preload: {name} does not import ({error}). Install it or leave it out."})
                sys.exit()
        self.seeders = _warm_up()
        self.warm_bytes = psutil.Process().memory_info().vms
        self.wakeup, alarm = os.pipe()  # readable when a child has ended
        os.set_blocking(alarm, False)
        signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self.send({"missing": self.guards.missing})

    def send(self, message: dict) -> None:
        self.trainer.sendall(json.dumps(message).encode() + b"\n")

    def serve_one_call(self) -> None:
        os.makedirs(self.scratch)
        os.chdir(self.folder)
        ours, theirs = socket.socketpair()
        with ours, open("stdout", "w+b", buffering=0) as stdout, open("stderr", "w+b", buffering=0) as stderr:
            self.outputs: list[BinaryIO] = [stdout, stderr]
            gc.freeze()  # or a collection in the fork would touch, and so copy, every page
            if (pid := os.fork()) == 0:
                self.become_program(theirs)
            theirs.close()
            listeners: list[int] = []
            try:
                while not select.select([ours], [], [], 1)[0]:
                    self.leave_if_orphaned()
                ready, listeners, _, _ = socket.recv_fds(ours, 1, 1)
                if not ready:  # the trainer has left, or the fork has logged why it failed
                    sys.exit()
                with ours.makefile("rb") as stream:
                    timeout, memory_mb, fetch = pickle.load(stream)
                result = self.watch(pid, listeners, timeout, memory_mb)
            finally:
                _kill_group(pid)
                for listener in listeners:
                    os.close(listener)
            self.reply(result, fetch)
        os.chdir("..")
        _scratch.remove(self.folder)

    def become_program(self, worker: socket.socket) -> None:
        try:
            call = _program.receive(self.trainer, self.seeders)
            _program.confine(call, self.config, self.guards, worker, self.warm_bytes)
            _program.run(call)
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(1)

    def leave_if_orphaned(self) -> None:
        if os.getppid() != self.parent:  # the trainer's own forks can keep its socket open
            sys.exit()

    def watch(self, pid: int, listeners: list[int], timeout: float, memory_mb: int) -> dict[str, Any]:
        """Returns when the program has ended or has to."""
        poller = select.poll()
        for descriptor in (self.trainer.fileno(), self.wakeup, *listeners):
            poller.register(descriptor, select.POLLIN)
        start = time.monotonic()
        next_look = min(_WATCH_SECONDS, timeout)
        exit_code, exceeded, timed_out = None, None, False
        while exit_code is None and not exceeded and not timed_out:
            for descriptor, events in poller.poll(max(0, start + next_look - time.monotonic()) * 1000):
                if descriptor == self.trainer.fileno():  # it sends nothing during a call, so it has hung up
                    sys.exit()
                elif descriptor == self.wakeup:
                    os.read(self.wakeup, 4096)
                elif events & select.POLLIN:
                    _guards.answer(self.guards, descriptor, pid, lambda: len(_members(pid)) < self.config.processes)
                else:
                    poller.unregister(descriptor)
            seconds = time.monotonic() - start
            exit_code = _reap(pid)
            if exit_code is None and seconds >= next_look:
                self.leave_if_orphaned()
                timed_out = seconds >= timeout
                exceeded = None if timed_out else self.exceeded(_members(pid), memory_mb)
                next_look = min(time.monotonic() - start + _WATCH_SECONDS, timeout)
        if timed_out:  # a moment to write what is still in its buffers
            os.kill(pid, _program.TIME_IS_UP)
            select.select([self.wakeup], [], [], _FLUSH_SECONDS)
        elif exceeded := exceeded or self.exceeded([], memory_mb):  # also at the end, or speed would decide the result
            exit_code = -signal.SIGKILL
        return {"exit_code": exit_code, "timed_out": timed_out, "seconds": seconds, "exceeded": exceeded}

    def exceeded(self, members: list[int], memory_mb: int) -> str | None:
        """The kernel limits each process and each file. This limits their sums."""
        if sum(os.fstat(file.fileno()).st_size for file in self.outputs) > self.config.output_mb * MB:
            return "output"
        if _scratch.is_larger(self.scratch, self.config.disk_mb * MB - _unlinked_bytes(members)):
            return "disk"
        if "processes" in self.guards.missing and len(members) > self.config.processes:
            return "process"
        if _total(members, lambda process: process.num_threads()) > _MOST_THREADS:
            return "thread"
        limit = memory_mb * MB + (psutil.Process().memory_info().rss if members else 0)
        # The first sum is quick to read, but counts a page once for every process that shares it.
        if _total(members, lambda process: process.memory_info().rss) > limit and _total(members, _share) > limit:
            return "memory"
        return None

    def reply(self, result: dict[str, Any], fetch: list[str]) -> None:
        with contextlib.ExitStack() as stack:
            found = [i for i, name in enumerate(fetch) if _scratch.holds_file(self.scratch, name)]
            files = [stack.enter_context(open(f"{self.scratch}/{fetch[i]}", "rb")) for i in found]
            sizes = [min(os.fstat(file.fileno()).st_size, self.config.output_mb * MB) for file in self.outputs]
            sizes += [os.fstat(file.fileno()).st_size for file in files]
            if sum(sizes[2:]) > self.config.disk_mb * MB:
                found, files, sizes = [], [], sizes[:2]
            self.send({"result": result, "found": found, "sizes": sizes})
            for file, size in zip([*self.outputs, *files], sizes, strict=True):
                if size and self.trainer.sendfile(file, 0, size) != size:
                    raise OSError("a file shrank while it was sent")


def _warm_up() -> list[Callable[[], object]]:
    """Finishes what the preloaded libraries put off. Returns what reseeds their random generators in a fork."""
    if sympy := sys.modules.get("sympy"):  # the first simplification imports dozens of modules
        sympy.simplify(sympy.sin(sympy.Dummy()) + 1)
    seeders: list[Callable[[], object]] = [item.seed for item in gc.get_objects() if type(item) is random.Random]
    if "numpy" in sys.modules:
        seeders.append(importlib.import_module("numpy.random").seed)
    atexit._clear()
    sys.stdout.flush()
    gc.collect()
    return seeders


def _reap(pid: int) -> int | None:
    """The program's exit code, once it has one. Collects its finished orphans on the way."""
    while (child := os.waitpid(-1, os.WNOHANG))[0]:
        if child[0] == pid:
            return os.waitstatus_to_exitcode(child[1])
    return None


def _kill_group(group: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of zombies
        os.killpg(group, signal.SIGKILL)
    with contextlib.suppress(ChildProcessError):
        while True:
            os.waitpid(-group, 0)


def _members(group: int) -> list[int]:
    members = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            if os.getpgid(pid) == group:
                members.append(pid)
    return members


def _total(members: list[int], measure: Callable[[psutil.Process], int]) -> int:
    total = 0
    for pid in members:
        with contextlib.suppress(psutil.Error):  # it has just ended
            total += measure(psutil.Process(pid))
    return total


def _share(process: psutil.Process) -> int:
    return process.memory_full_info().pss if sys.platform == "linux" else process.memory_info().rss


def _unlinked_bytes(members: list[int]) -> int:
    """Open temporary files take space, but are in no folder."""
    sizes = {}
    for path in (path for pid in members for path in glob.glob(f"/proc/{pid}/fd/*")):
        with contextlib.suppress(OSError):
            if (status := os.stat(path)).st_nlink == 0:
                sizes[status.st_ino] = status.st_size
    return sum(sizes.values())
