"""An RL step of 32 rollouts on tiny random models of today's families, here and at an earlier commit.

python bench/family_speed.py COMMIT STEPS [FAMILY ...] [key=value ...]

Each side is one process, and they take turns of one step. Each family's first step is left out. The models have
Qwen2.5's template, which every commit keeps, so both sides read the same prompts.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from against_commit import check_out, take_step
from take_turns import Run

from nanoagentrl.support.files import read_rows, write_rows

_ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(_ROOT / "tests"))

from families import TODAY, save_family  # noqa: E402
from helpers import real_template, tiny_tokenizer  # noqa: E402

_KEYS = [
    "engine=torch",
    "batch.problems=4",
    "batch.samples=8",
    "batch.updates=1",
    "rollout.max_response_tokens=64",
    "reward.overlong_buffer=0",
    "optimizer.lr=0",
    f"grader.function={_ROOT}/tests/plugins.py:share_of_letters",
    "log.report_seconds=null",
]
_RUN_EACH = """
import json, sys, train_rl
from nanoagentrl.options import parse  # the released name, which later commits keep
for arguments in json.loads(sys.argv[1]):
    train_rl.main(parse(train_rl.RlConfig, arguments))
"""


def main(commit: str, steps: int, families: list[str], keys: list[str], folder: Path) -> None:
    check_out(commit, folder)
    write_rows(folder / "sums.jsonl", [{"question": f"What is {a} + {7 * a}?", "answer": 8 * a} for a in range(64)])
    keys = [*_KEYS, *keys, f"data={folder}/sums.jsonl", f"steps={steps + 1}"]
    for family in families:
        save_family(folder / family, family, tiny_tokenizer(real_template("qwen2_5")))
    processes = {}
    try:
        for side, source in (("then", folder), ("now", _ROOT)):
            jobs = [[*keys, f"model={folder / family}", f"out={folder / side / family}"] for family in families]
            command = [sys.executable, "-c", _RUN_EACH, json.dumps(jobs)]
            environment = os.environ | {"PYTHONPATH": str(source)}
            processes[side] = subprocess.Popen(command, cwd=source, env=environment, stdout=subprocess.DEVNULL)
            processes[side].send_signal(signal.SIGSTOP)
        for family in families:
            runs = [Run(folder / side / family, process) for side, process in processes.items()]
            turns = [[take_step(run) for run in runs] for _ in range(steps + 1)][1:]
            seconds = [median(side) for side in zip(*turns, strict=True)]
            rows = [read_rows(run.out / "metrics.jsonl")[1 : steps + 1] for run in runs]
            tokens = [sum(row["generated_tokens"] for row in side) for side in rows]
            print(
                f"{family:12}{seconds[0]:6.2f} s then,{seconds[1]:6.2f} s now, median ratio "
                f"{median(then / now for then, now in turns):5.2f}. Generated {tokens[0]:.0f} and {tokens[1]:.0f}.",
                flush=True,
            )
    finally:
        for process in processes.values():
            process.kill()
            process.wait()


if __name__ == "__main__":
    if len(sys.argv) < 3 or not sys.argv[2].isdecimal() or not int(sys.argv[2]):
        sys.exit(__doc__)
    named = [argument for argument in sys.argv[3:] if "=" not in argument]
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], int(sys.argv[2]), named or [*TODAY], [a for a in sys.argv[3:] if "=" in a], Path(scratch))
