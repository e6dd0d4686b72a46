"""CPU time and peak memory of load_problems at 30,000 and 300,000 generated rows, each load in a fresh process.

python -m bench.loading
"""

import csv
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from nanoagentrl.data import ProblemsConfig, load_problems


def _write(folder: Path, count: int) -> None:
    draw = random.Random(0)
    words = ["Find", "the", "number", "of", "integers", "such", "that", "$x^2$", "is", "prime"]
    rows = [{"question": f"{n}. {' '.join(draw.choices(words, k=60))}", "answer": str(n)} for n in range(count)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with open(folder / "rows.csv", "w", newline="") as file:
        csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])
    columns = {
        "prompt": [[{"role": "user", "content": row["question"]}] for row in rows],
        "ability": ["math"] * count,
        "reward_model": [{"ground_truth": row["answer"], "style": "rule"} for row in rows],
    }
    pq.write_table(pa.table(columns), folder / "verl.parquet")


def _peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def _measure(path: str) -> None:
    load_problems([path], ProblemsConfig(), limit=1)  # imports are not part of it
    before, start = _peak_megabytes(), time.process_time()
    count = len(load_problems([path], ProblemsConfig()))
    seconds, megabytes = time.process_time() - start, _peak_megabytes() - before
    print(f"{Path(path).name:14}{count:>8,} rows {seconds:6.2f} s {megabytes:6.0f} MB more at the peak")


def main(arguments: list[str]) -> None:
    match arguments:
        case ["write", folder, count]:
            _write(Path(folder), int(count))
        case ["measure", path]:
            _measure(path)
        case _:  # this process stays small, as a child starts with its parent's peak
            for count in ("30000", "300000"):
                with tempfile.TemporaryDirectory() as folder:
                    subprocess.run([sys.executable, "-m", "bench.loading", "write", folder, count], check=True)
                    for file in sorted(Path(folder).iterdir()):
                        subprocess.run([sys.executable, "-m", "bench.loading", "measure", file], check=True)


if __name__ == "__main__":
    main(sys.argv[1:])
