"""The sandbox's own processes, which run no untrusted code.

    trainer -- warm process -- worker -- fork

The warm process imports the libraries once, and forks a worker for each connection that the trainer hands it.
A worker keeps a confined fork ready, watches it run one job, and reports. A notebook is a worker that keeps its fork.
Only the fork reads a program's pickled job, and the output goes from its files straight to the socket. So nothing
stays in a worker's memory for a later program to find.
"""

import ctypes
import gc
import importlib
import json
import mmap
import os
import pickle
import random
import resource
import select
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

import psutil

from nanoagentrl.sandbox import guards, interpreter
from nanoagentrl.sandbox.interpreter import MB, lower_limit
from nanoagentrl.sandbox.job import Job, Result

_WATCH_SECONDS = 0.05
_MOST_THREADS = 1024
_NICENESS = 5  # the trainer comes first, since the accelerators wait for it
_TIME_IS_UP = signal.SIGXCPU
_FOR_GRADING = ["heapq", "statistics"]  # every test of a graded program needs these, so they are imported once, here


def main(folder: str, settings: str) -> NoReturn:
    """The warm process. `settings` holds the keys of SandboxConfig as JSON, and stdin is the trainer's socket."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # what the trainer ignores or blocks is inherited
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    trainer, trainer_pid = socket.socket(fileno=0), os.getppid()
    try:
        tempfile.tempdir = folder
        warm = SimpleNamespace(**json.loads(settings))
        warm.guards = guards.Guards(warm.readable)
        _send(trainer, warm.guards.missing)  # before the imports, which the trainer need not wait for
        warm.seeders = _preload(warm.preload, warm.processes)
        warm.rss = psutil.Process().memory_info().rss
        os.nice(_NICENESS)
        _fork_workers(warm, folder, trainer, trainer_pid)
    except Exception:
        traceback.print_exc()
    finally:
        guards.remove(folder)
        os._exit(0)


def _preload(modules: list[str], processes: int) -> list[Callable[..., object]]:
    """Returns the functions that seed the libraries' random generators, for each fork to call."""
    for name in [*_FOR_GRADING, *modules]:
        importlib.import_module(name)
    if sympy := sys.modules.get("sympy"):  # the first use of these imports dozens of modules
        x = sympy.Dummy()
        sympy.solve(sympy.integrate(sympy.simplify(x + 1), x), x)
    cores = max(1, min(guards.cores(), processes // 2))  # a pool of the default size must fit the limit
    vars(os).update({name: lambda: cores for name in ("cpu_count", "process_cpu_count") if hasattr(os, name)})
    if sys.platform == "linux":
        _keep_multiprocessing_out_of_shm()
    seeders: list[Callable[..., object]] = [item.seed for item in gc.get_objects() if type(item) is random.Random]
    if "numpy" in sys.modules:
        seeders.append(importlib.import_module("numpy.random").seed)
    sys.stdout.flush()  # or each program would print it again
    gc.collect()
    return seeders


def _keep_multiprocessing_out_of_shm() -> None:
    """Its locks are files in /dev/shm, which programs may not enter: the trainer's tensors are there too."""
    synchronize: Any = importlib.import_module("multiprocessing.synchronize")
    named, pages = synchronize._multiprocessing.SemLock, []

    def unnamed(kind: int, value: int, maximum: int, *_: object) -> object:
        pages.append(mmap.mmap(-1, mmap.PAGESIZE))  # shared with forks
        address = ctypes.addressof(ctypes.c_char.from_buffer(pages[-1]))
        interpreter.libc.sem_init(ctypes.c_void_p(address), 1, value)
        return named._rebuild(address, kind, maximum, None)

    synchronize._multiprocessing = SimpleNamespace(SemLock=unnamed)
    importlib.import_module("multiprocessing.heap").Arena._dir_candidates = []


def _fork_workers(warm: SimpleNamespace, folder: str, trainer: socket.socket, trainer_pid: int) -> None:
    """A connection is closed only when all of its worker is gone, whatever has ended that worker."""
    signals = _become_parent()
    signal.signal(signal.SIGTERM, lambda *_: None)  # the loop reads it, so it cannot interrupt a clearing up
    connections: dict[int, socket.socket] = {}  # by the worker's pid

    def become_worker(connection: socket.socket) -> None:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        os.setsid()  # no program can leave this session, so all that a killed worker leaves can be found
        os.dup2(connection.fileno(), trainer.fileno())
        for other in (connection, *connections.values()):  # no program may inherit the way to another
            other.close()
        try:
            _serve(warm, f"{folder}/{os.getpid()}", trainer)
        finally:  # in case the warm process is gone
            _clear_up(os.getpid(), folder)

    def collect(options: int) -> None:
        while connections and (pid := os.waitpid(-1, options)[0]):
            if pid in connections:
                _clear_up(pid, folder)
                connections.pop(pid).close()

    while os.getppid() == trainer_pid:  # the trainer's own forks can keep its socket open
        readable, _, _ = select.select([trainer.fileno(), signals], [], [], 1)
        if signals in readable and signal.SIGTERM in os.read(signals, 4096):
            break
        collect(os.WNOHANG)
        if trainer.fileno() in readable:
            _, descriptors, _, _ = socket.recv_fds(trainer, 1, 1)
            if not descriptors:  # the trainer has left
                break
            connection = socket.socket(fileno=descriptors[0])
            connections[_spawn(become_worker, connection, signal.SIGTERM, errors_to=trainer)] = connection
    for pid in connections:
        os.kill(pid, signal.SIGKILL)
    collect(0)


def _clear_up(worker: int, folder: str) -> None:
    for pid in guards.members(worker, os.getsid):
        with suppress(ProcessLookupError):
            if (group := os.getpgid(pid)) != worker:
                guards.kill_group(group)
    guards.remove(f"{folder}/{worker}")


def _serve(warm: SimpleNamespace, folder: str, trainer: socket.socket) -> NoReturn:
    """A worker's life, until the trainer hangs up."""
    warm.signals = _become_parent()
    os.mkdir(folder)
    fork = Fork(warm, tempfile.mkdtemp(dir=folder), trainer)
    while not (job := fork.wait_for_job()).is_cell:
        spare = Fork(warm, tempfile.mkdtemp(dir=folder), trainer)  # it gets ready while this program runs
        fork.run(job)
        guards.remove(fork.folder)
        fork = spare
    while True:  # this worker is a notebook
        if not fork.run(job).lost:
            job = _receive(trainer)
            if fork.has_ended():  # it was frozen, so it cannot have done that itself
                raise OSError("its interpreter was killed between two cells")
        else:
            fork = Fork(warm, fork.folder, trainer)
            job = fork.wait_for_job()


class Fork:
    """A confined process, which runs one program or a notebook's cells. All methods but one run in its worker."""

    def __init__(self, warm: SimpleNamespace, folder: str, trainer: socket.socket) -> None:
        self.warm, self.folder, self.trainer = warm, folder, trainer
        self.scratch = f"{folder}/scratch"
        self.outputs = [f"{folder}/stdout", f"{folder}/stderr"]  # beside it, where no program can replace them
        self.exit_code: int | None = None
        self.core_times: dict[str, list[str]] = {}  # by thread, at the last look
        with suppress(OSError):  # Linux may share the cores out by session, and refuses when several ask at once
            Path("/proc/self/autogroup").write_text(str(_NICENESS))
        self.channel, theirs = socket.socketpair()
        with theirs:
            self.pid = _spawn(self.become_program, theirs, signal.SIGKILL, errors_to=theirs)
        with suppress(OSError):  # the fork does the same; either may be first
            os.setpgid(self.pid, self.pid)

    def become_program(self, channel: socket.socket) -> NoReturn:
        """Runs in the fork, which gives up every privilege before the job arrives."""
        os.setpgid(0, 0)  # a group that nothing it starts can leave
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(_TIME_IS_UP, lambda *_: interpreter.flush_and_exit(1))
        os.makedirs(self.scratch, exist_ok=True)
        os.environ["HOME"] = os.environ["TMPDIR"] = tempfile.tempdir = self.scratch
        os.chdir(self.scratch)
        interpreter.print_into(self.outputs)
        with open("../stdin", "wb") as stdin, open("../cell", "wb"):
            listeners = self.warm.guards.apply(readable=["../stdin", "../cell"], writable=[".", *self.outputs])
            for seed in self.warm.seeders:
                seed()
            job = _receive(self.trainer)
            stdin.write(job.stdin.encode())
        os.dup2(os.open("../stdin", os.O_RDONLY), 0)  # in place of the trainer's socket
        script = {} if job.is_cell else {interpreter.SCRIPT: job.code.encode()}
        for name, content in (job.files | script).items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_bytes(content)
        lower_limit(resource.RLIMIT_CORE, 0)
        lower_limit(resource.RLIMIT_NOFILE, 1024)
        lower_limit(resource.RLIMIT_FSIZE, max(self.warm.disk_mb, self.warm.output_mb) * MB + 1)  # +1 shows the excess

        # Until this message a failure is the sandbox's, and from then on the program's.
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, each.to_bytes(4, sys.byteorder)) for each in listeners]
        channel.sendmsg([b"+"], rights)
        channel.sendall(pickle.dumps(replace(job, code=job.code if job.is_cell else "", stdin="", files={})))
        os.dup2(channel.fileno(), 3, inheritable=False)
        os.closerange(4 if job.is_cell else 3, 256)  # a worker holds about a dozen
        sys.path.insert(0, self.scratch)  # only now, since it may hold modules that an earlier cell wrote
        interpreter.limit_memory(job.memory_mb)
        if not job.is_cell:
            interpreter.run_program(job.code, job.interactive)
        for number, seed in enumerate(self.warm.seeders):
            seed(number)  # the same in every notebook, so that the same cells print the same
        interpreter.run_cells(f"{self.folder}/cell", channel=3)

    def wait_for_job(self) -> Job:
        """What the fork tells of the job that it has received."""
        first_byte, self.listeners, _, _ = socket.recv_fds(self.channel, 1, 1)
        if first_byte != b"+":
            raise OSError((first_byte + self.channel.recv(4096)).decode() or "its fork was killed")
        return _receive(self.channel)

    def run(self, job: Job) -> Result:
        """Afterwards its processes are gone or, if a notebook lives on, stand still until the next cell."""
        if job.is_cell:
            for output in self.outputs:
                os.truncate(output, 0)
            Path(self.folder, "cell").write_bytes(job.code.encode())
            with suppress(OSError):  # a program that has spoilt the channel times out
                self.channel.send(b"+", socket.MSG_DONTWAIT)
            guards.signal_group(self.pid, signal.SIGCONT)
        result = self.watch(job)
        pids = guards.freeze(self.pid) if job.is_cell else []
        self.since_last_look(pids)  # so that the next cell is not credited with this one's waits
        if not result.timed_out:  # the limits hold at the end too, or speed would decide
            keeps_too_much = guards.holds_more_memory(pids, self.warm.rss + self.warm.idle_mb * MB)
            result.exceeded = result.exceeded or self.exceeded(job, pids) or ("idle memory" if keeps_too_much else None)
        if result.exceeded:
            result.exit_code = -signal.SIGKILL
        if not job.is_cell or result.timed_out or result.exceeded or self.has_ended():
            guards.kill_group(self.pid)
            for descriptor in (self.channel.detach(), *self.listeners):
                os.close(descriptor)
            if job.is_cell:
                is_full = guards.holds_more_disk([], self.scratch, self.warm.disk_mb * MB)
                result.lost = "everything" if is_full else "variables"
        self.reply(job, result)
        return result

    def watch(self, job: Job) -> Result:
        """Returns when the program or the cell has ended, or has to."""
        poller = select.poll()
        for descriptor in (self.trainer.fileno(), self.warm.signals, self.channel.fileno(), *self.listeners):
            poller.register(descriptor, select.POLLIN)
        result, start, next_look = Result(), time.monotonic(), min(_WATCH_SECONDS, job.timeout)
        computed = waited = 0.0  # in seconds
        while result.exit_code is None and not result.exceeded and not result.timed_out:
            for descriptor, events in poller.poll(max(0, start + next_look - time.monotonic()) * 1000):
                if descriptor == self.trainer.fileno():  # it sends nothing during a job, so it has hung up
                    sys.exit()
                elif descriptor == self.warm.signals:
                    os.read(descriptor, 4096)
                elif descriptor in self.listeners and events & select.POLLIN:
                    self.warm.guards.answer(descriptor, self.pid, self.warm.processes)
                else:  # a cell has sent its exit code, or the fork has closed its end
                    poller.unregister(descriptor)
                    with suppress(OSError, IndexError):
                        result.exit_code = self.channel.recv(1, socket.MSG_DONTWAIT)[0]
            result.seconds = time.monotonic() - start
            if result.exit_code is None and self.has_ended():
                result.exit_code = self.exit_code
            if result.exit_code is None and result.seconds >= next_look:
                pids = guards.members(self.pid)
                on_cores, in_queue = self.since_last_look(pids)
                computed, waited = computed + on_cores, waited + in_queue
                # A busy machine is not the program's fault, unless its own threads are what keeps it busy.
                is_own_load = computed >= job.timeout and result.seconds >= 4 * job.timeout
                result.timed_out = is_own_load or result.seconds - waited >= job.timeout
                result.exceeded = None if result.timed_out else self.exceeded(job, pids)
                next_look = min(time.monotonic() - start + _WATCH_SECONDS, job.timeout + waited)
        if result.timed_out:  # a moment to write what is still in its buffers
            os.kill(self.pid, _TIME_IS_UP)
            select.select([self.warm.signals], [], [], 0.2)
        return result

    def has_ended(self) -> bool:
        with suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:  # collects its finished orphans on the way
                if child[0] == self.pid:
                    self.exit_code = os.waitstatus_to_exitcode(child[1])
        return self.exit_code is not None

    def since_last_look(self, pids: list[int]) -> tuple[float, float]:
        """The seconds that its threads have computed in all, and the longest that one has waited for a core."""
        before, computed, waited = self.core_times, 0, 0
        self.core_times = {thread: text.split() for thread, text in guards.thread_files(pids, "schedstat").items()}
        for thread, now in self.core_times.items():
            then = before.get(thread, ["0", "0"])
            computed += int(now[0]) - int(then[0])
            waited = max(waited, int(now[1]) - int(then[1]))
        return computed / 1e9, waited / 1e9

    def exceeded(self, job: Job, pids: list[int]) -> str | None:
        if sum(map(os.path.getsize, self.outputs)) > self.warm.output_mb * MB:
            return "output"
        if guards.holds_more_disk(pids, self.scratch, self.warm.disk_mb * MB):
            return "disk"
        if "processes" in self.warm.guards.missing and len(pids) > self.warm.processes:
            return "process"
        if guards.total(pids, psutil.Process.num_threads) > _MOST_THREADS:
            return "thread"
        return "memory" if guards.holds_more_memory(pids, self.warm.rss + job.memory_mb * MB) else None

    def reply(self, job: Job, result: Result) -> None:
        """Sends a line with the result, and then the bytes of stdout, stderr and the fetched files."""
        if not result.exceeded and result.lost != "everything":  # a full disk is no fault of this program's
            with tempfile.TemporaryFile() as trial:
                trial.write(bytes(4096))
        files = [(path, min(os.path.getsize(path), self.warm.output_mb * MB)) for path in self.outputs]
        fetched, room = [], self.warm.disk_mb * MB
        for name in job.fetch:
            path = os.path.realpath(f"{self.scratch}/{name}")  # no link may lead out
            is_readable = path.startswith(f"{self.scratch}/") and os.path.isfile(path) and os.access(path, os.R_OK)
            if is_readable and (room := room - os.path.getsize(path)) >= 0:
                fetched.append(name)
                files.append((path, os.path.getsize(path)))
        sizes = [size for _, size in files]
        _send(self.trainer, dict(result=vars(result), scratch=self.scratch, fetched=fetched, sizes=sizes))
        for path, size in files:
            with open(path, "rb") as file:
                if size and self.trainer.sendfile(file, 0, size) != size:
                    raise OSError("a file shrank while it was sent")


def _spawn(become: Callable[..., None], argument: object, death_signal: int, errors_to: socket.socket) -> int:
    """Forks a process that calls `become`, and that gets the signal if this one dies."""
    parent = os.getpid()
    if pid := os.fork():
        return pid
    try:
        gc.freeze()  # or a collection here would touch, and so copy, every page of the parent
        guards.prctl(guards.SET_PDEATHSIG, death_signal)
        if os.getppid() == parent:  # or it has died before we asked, and no signal will come
            become(argument)
    except Exception as error:
        errors_to.sendall(str(error).encode())
    finally:
        os._exit(1)


def _become_parent() -> int:
    """Adopts the orphans among its descendants. Returns a pipe with a byte for each signal, as when a child ends."""
    guards.prctl(guards.SET_CHILD_SUBREAPER, 1)
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    return reading


def _receive(connection: socket.socket) -> Job:
    with connection.makefile("rb") as stream:
        return pickle.load(stream)


def _send(trainer: socket.socket, message: dict) -> None:
    trainer.sendall(json.dumps(message).encode() + b"\n")
