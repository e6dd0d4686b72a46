"""Runs scripts side by side, each with its share of the machine and a log file of its own."""

import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from nanoagentrl.errors import UserError
from nanoagentrl.support.console import notice, say
from nanoagentrl.support.scripts import _command_line, _ending_with_us
from nanoagentrl.support.signals import stop_signals

Share = dict[str, str]  # the environment variables that keep a job to its part of the machine
_DRIVERS = ("/dev/nvidiactl", "/dev/dxg")  # on Linux, and under WSL
_POLL_SECONDS = 0.05
_LAST_LINES = 10


@dataclass
class Job:
    command: str  # as run_script takes it
    arguments: list[str]
    folder: Path
    needs: list[Path]  # the folders of jobs that must succeed first. Those come earlier in the list.

    @property
    def log(self) -> Path:
        return self.folder / "log.txt"


@dataclass
class _Running:
    job: Job
    share: Share
    process: subprocess.Popen
    cleanup: ExitStack
    start: float


def share_out(jobs: int, ranks: int, cores: int) -> list[Share]:
    """A part of the machine for each of `jobs` jobs, which have `ranks` processes each."""
    # Left alone, every process would start a thread for every core, and they would all wait for each other.
    threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, cores // (jobs * ranks)))
    shares = [{"OMP_NUM_THREADS": threads} for _ in range(jobs)]
    if cards := _visible_cards():
        if len(cards) < jobs * ranks:
            raise UserError(
                f"jobs={jobs} with ranks={ranks} needs {jobs * ranks} GPUs, but the visible ones are "
                f"{','.join(cards)}. Lower `jobs` or `ranks`, or set CUDA_VISIBLE_DEVICES= to run on the CPU."
            )
        for number, share in enumerate(shares):
            share["CUDA_VISIBLE_DEVICES"] = ",".join(cards[number * ranks : (number + 1) * ranks])
    return shares


def run_side_by_side(jobs: list[Job], shares: list[Share], ranks: int, judge: Callable[[Job, int], bool]) -> None:
    """Runs the jobs in their order, one on each share. `judge` gets a job and its status, and says if it succeeded.

    A job that needs a failed one is left out. A signal ends the jobs, and then the caller too.
    """
    waiting, free = list(jobs), list(shares)
    running: list[_Running] = []
    with _collecting_signals() as received, ExitStack() as leftovers:
        leftovers.callback(_stop, running, received)
        while (waiting or running) and not received:
            unfinished = {job.folder for job in waiting} | {run.job.folder for run in running}
            ready = [job for job in waiting if unfinished.isdisjoint(job.needs)]
            for job in ready[: len(free)]:
                waiting.remove(job)
                running.append(_start(job, free.pop(0), ranks))
                say(f"Started  {job.folder}")
            time.sleep(_POLL_SECONDS)
            for run in [run for run in running if run.process.poll() is not None]:
                running.remove(run)
                run.cleanup.close()
                free.append(run.share)
                if judge(run.job, run.process.returncode):
                    left = len(waiting) + len(running)
                    say(f"Finished {run.job.folder} in {time.monotonic() - run.start:.0f} s, {left} to go")
                else:
                    _show_end_of(run.job.log)
                    waiting = [job for job in waiting if run.job.folder not in job.needs]
    if received:
        sys.exit(128 + received[0])


def _start(job: Job, share: Share, ranks: int) -> _Running:
    typed, command = _command_line(job.command, job.arguments, ranks)
    try:
        job.folder.mkdir(parents=True, exist_ok=True)
        with open(job.log, "a", encoding="utf-8") as log:  # an earlier attempt stays on record
            print(f"$ {shlex.join([*(f'{name}={value}' for name, value in share.items()), *typed])}", file=log)
    except OSError as error:
        raise UserError(f"{job.log} cannot be written to: {error.strerror}. Choose another `out`.") from error
    with open(job.log, "ab") as output:
        # In a group of its own, it gets a Ctrl-C once, from us. A second would end it before it has saved its work.
        process = subprocess.Popen(
            command, env=os.environ | share, stdin=subprocess.DEVNULL, stdout=output, stderr=output, process_group=0
        )
    cleanup = ExitStack()
    cleanup.enter_context(_ending_with_us(process))
    return _Running(job, share, process, cleanup, time.monotonic())


def _stop(running: list[_Running], received: list[int]) -> None:
    """Passes each signal on, and waits while the jobs save their work. After an error of ours, they get SIGTERM."""
    if running:
        notice("Stopping. The same command resumes.")
    numbers = received or [signal.SIGTERM]
    passed_on = 0
    while alive := [run.process for run in running if run.process.poll() is None]:
        if passed_on < len(numbers):
            for process in alive:
                process.send_signal(numbers[passed_on])
            passed_on += 1
        time.sleep(_POLL_SECONDS)
    for run in running:
        run.cleanup.close()


@contextmanager
def _collecting_signals() -> Iterator[list[int]]:
    received: list[int] = []
    previous = {number: signal.signal(number, lambda number, _: received.append(number)) for number in stop_signals()}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _show_end_of(log: Path) -> None:
    lines = log.read_text(encoding="utf-8", errors="replace").splitlines() if log.exists() else []
    notice("\n    ".join([f"The last lines of {log}:", *lines[-_LAST_LINES:]]))


def _visible_cards() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them. Only a machine with a driver waits for torch to be imported."""
    if not any(map(os.path.exists, _DRIVERS)):
        return []
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    listed = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(count)))
    return [card.strip() for card in listed.split(",")[:count]]
