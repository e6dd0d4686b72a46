"""Stored rollouts in the form that the report's browser shows. A long run has more than a page can hold."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any

from nanoagentrl.errors import UserError
from nanoagentrl.support.files import Row, stream_rows

_TOKENS_IN_ALL = 1_000_000
_TOKENS_IN_A_STEP = 100_000  # the group that crosses this is still shown whole
_SHOWN = ("benchmark", "index", "sample", "answer", "correct", "stop_reason", "tool_calls", "generated_tokens")
_SHOWN_IN_RL = ("reward", "reward_parts", "advantage", "parent")
_Piece = tuple[str, str, float | None]  # text; prompt, trained, masked or branch; surprisal
_Decode = Callable[[tuple[int, ...]], str]


def pages_of_rollouts(run: Path, tokenizer: Any, steps: Sequence[int]) -> tuple[dict[str, list[Row]], str]:
    """Rollouts by step, or by benchmark for an evaluation, and a remark on what was left out."""
    decode = _decoder(tokenizer) if tokenizer else None
    if (run / "trajectories.jsonl").exists():
        return _evaluation(run / "trajectories.jsonl")
    files = {int(path.stem.removeprefix("step_")): path for path in run.glob("trajectories/step_??????.jsonl")}
    if missing := [step for step in steps if step not in files]:
        raise UserError(f"{run} has stored no rollouts of step {missing[0]}. See its trajectories/ for those it has.")
    pages: dict[int, list[Row]] = defaultdict(list)
    total, is_cut = 0, False
    for step in dict.fromkeys(steps) or _coarse_to_fine(sorted(files)):
        if total >= _TOKENS_IN_ALL and not steps:
            break
        tokens = 0
        for group, rows in groupby(stream_rows(files[step]), lambda row: row["group"]):
            if tokens >= (_TOKENS_IN_ALL // len(steps) if steps else _TOKENS_IN_A_STEP):
                is_cut = True
                break
            for row in rows:
                pages[step].append(_rollout(row, group, _tokens(row, decode) if decode else _messages(row)))
                tokens += len(row["ids"])
        total += tokens
    remark = f"Showing {len(pages)} of {len(files)} stored steps{', and their first groups' * is_cut}. "
    remark += "For others: python report.py FOLDER steps=[7,8]"
    return {f"step {step}": pages[step] for step in sorted(pages)}, remark * (is_cut or len(pages) < len(files))


def _coarse_to_fine(steps: list[int]) -> list[int]:
    """The last, the first, the middle, the quarters and so on, so that any beginning of this covers the run."""
    strides = [2**power for power in reversed(range(len(steps).bit_length()))]
    return list(dict.fromkeys(steps[-1:] + [step for stride in strides for step in steps[::stride]]))


def _evaluation(path: Path) -> tuple[dict[str, list[Row]], str]:
    pages: dict[str, list[Row]] = defaultdict(list)
    tokens: dict[str, int] = defaultdict(int)
    is_cut = False
    for (name, index), rows in groupby(stream_rows(path), lambda row: (row["benchmark"], row["index"])):
        if tokens[name] >= _TOKENS_IN_ALL:
            is_cut = True
            continue
        for row in rows:
            pages[name].append(_rollout(row, index, pieces := _messages(row)))
            tokens[name] += sum(len(text) for text, _, _ in pieces) // 4  # about
    return pages, "Showing the first problems. trajectories.jsonl has all." * is_cut


def _rollout(row: Row, group: int, pieces: list[_Piece]) -> Row:
    prompt = _prompt(row)
    shown = {key: row[key] for key in (*_SHOWN, *_SHOWN_IN_RL) if key in row}
    return shown | {"group": group, "question": prompt[-1]["content"] if prompt else "", "pieces": pieces}


def _prompt(row: Row) -> list[Row]:
    """A prompt ends with a user's message, and a rollout adds none."""
    roles = [message["role"] for message in row["messages"]]
    return row["messages"][: len(roles) - roles[::-1].index("user")] if "user" in roles else []


def _messages(row: Row) -> list[_Piece]:
    prompt = _prompt(row)
    pieces: list[_Piece] = [("\n\n".join(f"{m['role']}: {m['content']}" for m in prompt), "prompt", None)]
    for message in row["messages"][len(prompt) :]:
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", [])]
        thought = message.get("reasoning_content") and f"<think>\n{message['reasoning_content']}\n</think>"
        text = "\n".join(filter(None, [thought, message["content"], *calls]))
        pieces.append((text + "\n", "trained" if message["role"] == "assistant" else "masked", None))
    return pieces


def _tokens(row: Row, decode: _Decode) -> list[_Piece]:
    ids, start = row["ids"], row["prompt_tokens"]
    pieces: list[_Piece] = [(decode(tuple(ids[:start])), "prompt", None)]
    inherited, trained_so_far = sum(row["turns"][: row["inherited_turns"]]), 0
    to_mark = row["parent"] is not None
    for trained, run in groupby(range(start, len(ids)), row["mask"].__getitem__):
        places = list(run)
        if not trained:
            pieces.append((decode(tuple(ids[i] for i in places)), "masked", None))
            continue
        if to_mark and trained_so_far >= inherited:
            pieces.append((f"branches off sample {row['parent']}", "branch", None))
            to_mark = False
        trained_so_far += len(places)
        pieces += _characters(row, places, decode)
    return pieces


def _characters(row: Row, places: list[int], decode: _Decode) -> Iterator[_Piece]:
    """A piece for each token. Tokens that hold the bytes of one character, at most four, are joined."""
    first = places[0]
    for last in places:
        text = decode(tuple(row["ids"][first : last + 1]))
        if not text.endswith("\ufffd") or last - first == 3 or last == places[-1]:
            yield text, "trained", round(-sum(row["logprobs"][first : last + 1]), 2)
            first = last + 1


def _decoder(tokenizer: Any) -> _Decode:
    # After another token, since some tokenizers drop the space at the start of a text.
    lead = tokenizer.encode("a", add_special_tokens=False)
    skipped = len(tokenizer.decode(lead))
    return cache(lambda ids: tokenizer.decode([*lead, *ids], clean_up_tokenization_spaces=False)[skipped:])
