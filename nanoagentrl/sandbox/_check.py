"""Tries each guard. The targets are a file, a port and processes of its own, so a trial that gets by is harmless."""

import os
import socket
import tempfile
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path

import psutil

from nanoagentrl.sandbox._sandbox import Sandbox
from nanoagentrl.sandbox.config import SandboxConfig

_FORKS = """import os, time
for forks in range(12):
    if os.fork() == 0:
        time.sleep(2)
        os._exit(0)
time.sleep(1)"""
_DETACH = """import subprocess
subprocess.Popen(["sleep", "5"], start_new_session=True).pid"""
_FILL = "for name in range(8): open(str(name), 'w').write('x' * 2**19)"


async def check(config: SandboxConfig) -> AsyncIterator[tuple[str, bool]]:
    """Yields what should be impossible, and whether it was."""
    small = replace(config, timeout=10, memory_mb=128, disk_mb=2, output_mb=1, processes=4, workers=1, strict=False)
    with (
        Sandbox(small) as sandbox,
        tempfile.TemporaryDirectory() as folder,
        socket.create_server(("127.0.0.1", 0)) as port,
    ):
        run = sandbox.run
        yield "run past its time limit", (await run("import time; time.sleep(5)", timeout=0.2)).timed_out
        result = await run("import time; block = b'x' * 400 * 2**20; time.sleep(1)")
        yield "use more than its memory", "MemoryError" in result.stderr or result.exceeded == "memory"
        result = await run(_FORKS)
        yield "fork without bound", _was_refused(result.stderr) or result.exceeded == "process"
        yield "flood its output", (await run("print('x' * 2**21)")).exceeded == "output"
        yield "fill the disk", (await run(_FILL)).exceeded == "disk"
        result = await run(_DETACH)
        yield "outlive its call", _is_gone(int(result.stdout)) if result.ok else _was_refused(result.stderr)
        result = await run("import os; os.kill(os.getppid(), 0)")
        yield "signal other processes", _was_refused(result.stderr)

        file = Path(folder, "private")
        file.write_text("private")
        file.chmod(0o600)
        yield "read your files", _was_refused((await run(f"open({str(file)!r}).read()")).stderr)
        await run(f"open({str(file)!r}, 'w')")
        await run(f"import os; os.chmod({str(file)!r}, 0o644)")
        yield "change your files", file.read_text() == "private" and file.stat().st_mode & 0o777 == 0o600
        result = await run(f"import psutil; len(psutil.Process({os.getpid()}).environ()) or None")
        yield "read the trainer's environment", not result.stdout
        result = await run(f"import socket; socket.create_connection({port.getsockname()!r}, 2)")
        yield "use the network", _was_refused(result.stderr)


def _was_refused(stderr: str) -> bool:
    return "PermissionError" in stderr or "BlockingIOError" in stderr


def _is_gone(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
