"""Writes the data of configs/real/gsm8k.yaml: python examples/real/gsm8k.py TORA.jsonl TRAIN.jsonl TEST.jsonl

TRAIN and TEST are GSM8K's files, from github.com/openai/grade-school-math. TORA holds solutions that ToRA (Gou et al.,
2023) wrote with a real interpreter, from src/outputs in github.com/microsoft/ToRA. They answer test questions, so the
questions that the cold start sees are left out of the test.
"""

import random
import re
import sys
from pathlib import Path

from nanoagentrl.data import ProblemsConfig, render_prompt
from nanoagentrl.support.files import Row, read_rows, write_rows

_SOLUTIONS = 100  # few, so that two cores suffice
_FOLDER = Path("runs/gsm8k/data")


def conversation(solution: Row) -> Row:
    """SFT turns the text's python and output blocks into the model's own calls and results."""
    prompt = render_prompt(solution["question"], "math", ProblemsConfig())
    # A program's docstring only repeats the question, and would take a quarter of every rollout.
    reply = re.sub(r'(?s)\n *""".*?"""', "", solution["code"][0])
    return {"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]}


def main(tora: str, train: str, test: str) -> None:
    if missing := [name for name in (tora, train, test) if not Path(name).is_file()]:
        sys.exit(f"Error: there is no file {missing[0]}. Check the path.")
    solutions = read_rows(Path(tora))
    solutions = random.Random(0).sample(solutions, min(_SOLUTIONS, len(solutions)))
    right = [solution for solution in solutions if solution["pred"] == [solution["gt"].replace(",", "")]]
    seen = {solution["question"].strip() for solution in solutions}
    unseen = [row for row in read_rows(Path(test)) if row["question"].strip() not in seen]
    _FOLDER.mkdir(parents=True, exist_ok=True)
    write_rows(_FOLDER / "sft.jsonl", list(map(conversation, right)))
    write_rows(_FOLDER / "train.jsonl", read_rows(Path(train)))
    write_rows(_FOLDER / "test.jsonl", unseen)
    print(f"Wrote {len(right)} right solutions and {len(unseen)} test questions to {_FOLDER}.")


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
