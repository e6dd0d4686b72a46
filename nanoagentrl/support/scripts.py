"""Finds and runs the flat scripts. They lie at the top of a checkout, and a wheel holds copies inside the package."""

import shlex
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from nanoagentrl.errors import UserError
from nanoagentrl.support.signals import stop_signals

_PACKAGE = Path(__file__).parent.parent
_IN_WHEEL = _PACKAGE / "_scripts"
ROOT = _IN_WHEEL if _IN_WHEEL.is_dir() else _PACKAGE.parent
COMMANDS = {
    "demo": "demo.py",
    "sft": "train_sft.py",
    "rl": "train_rl.py",
    "eval": "eval.py",
    "ask": "ask.py",
    "sweep": "sweep.py",
    "report": "report.py",
    "curate": "curate.py",
    "sandbox": "sandbox.py",
}


def shipped(name: str) -> Path:
    """Lets the configs and examples be named from any folder. The user's own file of that name comes first."""
    path = Path(name).expanduser()
    is_ours = path.parts[:1] in (("configs",), ("examples",)) and not path.exists() and (ROOT / path).is_file()
    return ROOT / path if is_ours else path


def run_script(command: str, arguments: list[str], ranks: int = 1) -> int:
    """Prints the command as a user would type it, runs it, and gives its status. A signal ends the caller too.

    `command` is one of COMMANDS, or a Python file.
    """
    typed, command_line = _command_line(command, arguments, ranks)
    print(f"\n$ {shlex.join(typed)}", flush=True)
    received: list[int] = []

    def handle(number: int, frame: object) -> None:
        received.append(number)
        if number != signal.SIGINT:  # a terminal's Ctrl-C reaches the script by itself
            process.terminate()

    with subprocess.Popen(command_line) as process, _ending_with_us(process):
        previous = {number: signal.signal(number, handle) for number in stop_signals()}
        status = process.wait()  # also while it saves its work
        for number, handler in previous.items():
            signal.signal(number, handler)
    if received:
        sys.exit(128 + received[0])
    return status


def _command_line(command: str, arguments: list[str], ranks: int) -> tuple[list[str], list[str]]:
    """As a user would type it, and as it is run."""
    if command in COMMANDS:
        script = COMMANDS[command] if Path.cwd() == ROOT else str(ROOT / COMMANDS[command])
    else:
        script = str(shipped(command))
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] if ranks > 1 else []
    is_installed = ROOT == _IN_WHEEL and command in COMMANDS and not launcher
    typed = ["nanoagentrl", command] if is_installed else ["python", *launcher, script]
    return [*typed, *arguments], [sys.executable, *launcher, script, *arguments]


@contextmanager
def _ending_with_us(process: subprocess.Popen) -> Iterator[None]:
    """If this process is killed outright, a pipe closes, and the shell that reads it sends the child SIGTERM."""
    command = ["sh", "-c", f"read line; kill {process.pid}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as guardian:
        try:
            yield
        finally:
            if process.poll() is not None:
                guardian.kill()


def run_main(main: Callable[[list[str]], int | None]) -> NoReturn:
    """For a script that loads no model. What the user can put right ends in a message, not a traceback."""
    try:
        sys.exit(main(sys.argv[1:]))
    except UserError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
