"""The time of a step of train_rl.py, here and at an earlier commit, on a CPU whose speed drifts.

python bench/against_commit.py COMMIT STEPS FILE.yaml [FILE.yaml ...] [key=value ...]

Both get the same arguments, and take turns of one step while the other is paused. The first step is left out.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from take_turns import Run

from nanoagentrl.support.files import read_rows

_ROOT = Path(__file__).resolve().parent.parent


def check_out(commit: str, folder: Path) -> None:
    archive = subprocess.run(["git", "archive", commit], cwd=_ROOT, stdout=subprocess.PIPE, check=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)


def start(source: Path, arguments: list[str], out: Path) -> Run:
    command = [sys.executable, str(source / "train_rl.py"), *arguments, f"out={out}"]
    return Run(out, subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(source)}, stdout=subprocess.DEVNULL))


def take_step(run: Run) -> float:
    begun, before = time.perf_counter(), run.steps
    run.process.send_signal(signal.SIGCONT)
    while run.steps == before:
        if run.process.poll() is not None:
            sys.exit(f"The run in {run.out.name} ended early.")
        time.sleep(0.005)
    run.process.send_signal(signal.SIGSTOP)
    return time.perf_counter() - begun


def main(commit: str, steps: int, arguments: list[str], folder: Path) -> None:
    check_out(commit, folder)
    # Neither gets to its last step, and so neither validates or saves.
    never = steps + 2
    arguments = [*arguments, f"steps={never}", f"checkpoint.every={never}", f"validation.every={never}"]
    runs, first_steps = [], []
    try:
        for name, source in (("then", folder), ("now", _ROOT)):
            runs.append(start(source, [*arguments, "log.report_seconds=null"], folder / name))
            first_steps.append(take_step(runs[-1]))
        turns = [[take_step(run) for run in runs] for _ in range(steps)]
    finally:
        for run in runs:
            run.process.kill()
            run.process.wait()

    print(f"{'':10}{'start and step 1':>18}{'median step':>13}{'tokens':>8}{'calls':>7}")
    for side, label in enumerate([commit, "now"]):
        rows = read_rows(runs[side].out / "metrics.jsonl")[1 : steps + 1]
        tokens, calls = (median(row[key] for row in rows) for key in ("generated_tokens", "total_tool_calls"))
        seconds = median(turn[side] for turn in turns)
        print(f"{label:10}{first_steps[side]:16.1f} s{seconds:11.2f} s{tokens:8.0f}{calls:7.0f}")
    print(f"The median of the {steps} ratios is {median(then / now for then, now in turns):.2f}.")


if __name__ == "__main__":
    if len(sys.argv) < 4 or not sys.argv[2].isdecimal() or not int(sys.argv[2]):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], int(sys.argv[2]), sys.argv[3:], Path(scratch))
