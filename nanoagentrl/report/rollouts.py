"""Stored rollouts as page/rollout.js shows them. A long run has more than a page can hold, so some are chosen."""

import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import groupby, repeat
from operator import itemgetter
from pathlib import Path
from statistics import fmean
from typing import Any

from nanoagentrl import upgrade
from nanoagentrl.errors import UserError
from nanoagentrl.outcomes import advice, outcome_of, scored, tally
from nanoagentrl.report.charts import rounded
from nanoagentrl.report.runs import Run, Settings
from nanoagentrl.support.console import notice
from nanoagentrl.support.files import Row, stream_rows

_Decode = Callable[[tuple[int, ...]], str]
_TOKENS_IN_ALL = 1_000_000
_FEWEST_STEPS = 10  # a step gets this part of the tokens
_COPIED = ("benchmark", "index", "sample", "answer", "truth", "reason", "stop_reason", "tool_calls", "tool_successes")
_COPIED_IN_RL = ("group", "parent", "inherited_turns")
_OF_A_SEQUENCE = ("role", "reason", "first_turn")


def stored_rollouts(settings: Settings, tokenizer: Any = None, steps: Sequence[int] = ()) -> Iterator[Row]:
    """For each run that samples, its `pages`, one for each step or benchmark, and `tallies` of their outcomes."""
    runs = [(number, run) for number, own in enumerate(settings.values()) for run in own if steps or run.job != "sft"]
    for number, run in runs:
        budget = _TOKENS_IN_ALL // len(runs)
        source = _steps(run, budget, tokenizer, steps) if run.job == "rl" or steps else _benchmarks(run, budget)
        if source["pages"]:
            yield source | {"name": str(run.folder), "folder": shlex.quote(str(run.folder)), "setting": number}


def tokenizer_of(run: Path) -> Any:
    if not (run / "trajectories").is_dir():  # only RL stores ids
        return None
    from transformers import PreTrainedTokenizerFast  # AutoTokenizer would take seconds to import torch

    own = [folder for folder in (run / "model", run / "start_model") if folder.is_dir()]
    model = own[0] if own else upgrade.read_record(run)["settings"]["model"]
    try:
        return PreTrainedTokenizerFast.from_pretrained(model)
    except (OSError, ValueError):
        return notice(f"The tokenizer of {run} cannot be read, so rollouts are shown as messages and not as tokens.")


def _steps(run: Run, budget: int, tokenizer: Any, steps: Sequence[int]) -> Row:
    files = {int(path.stem.removeprefix("step_")): path for path in run.folder.glob("trajectories/step_??????.jsonl")}
    if missing := set(steps) - set(files):
        raise UserError(f"{run.folder} has no rollouts of step {min(missing)}. See its trajectories/ for those it has.")
    decode = _decoder(tokenizer) if tokenizer else None
    pages: list[Row] = []
    total = 0
    everything: list[Row] = []
    for step in set(steps) or _coarse_to_fine(sorted(files)):
        if total >= budget and not steps:
            break
        rows = _first_groups(stream_rows(files[step]), "group", budget // (len(steps) or _FEWEST_STEPS))
        rows = [upgrade.rollout(row, run.options) for row in rows]
        everything += rows
        total += sum(map(_tokens, rows))
        rollouts = [_shown(row, decode) | {"use": _use(row, step, run.options)} for row in rows]
        shown, sampled = len({row["group"] for row in rows}), run.options["batch.problems"]
        remark = f"Only {shown} of the step's {sampled} groups are here. trajectories/ keeps batch.stored_groups."
        pages.append({"step": step, "remark": remark if shown < sampled else "", "rollouts": rollouts})
    remark = f"This file holds {len(pages):,} of the {len(files):,} stored steps." if len(pages) < len(files) else ""
    pages.sort(key=itemgetter("step"))
    tallies = [_tallied(f"The {len(everything):,} training rollouts below", everything, run)] if everything else []
    last_steps = {rollout["outcome"]: page["step"] for page in pages for rollout in page["rollouts"]}
    return {"pages": pages, "remark": remark, "tallies": tallies, "last_steps": last_steps}


def _tallied(title: str, rows: list[Row], run: Run) -> Row:
    tallied = tally(rows)
    return tallied | {"title": title, "advice": advice(tallied["outcomes"], rows, run.options | {"out": run.folder})}


def _coarse_to_fine(steps: list[int]) -> list[int]:
    """The last, the first, the middle, the quarters and so on, so that any beginning of this covers the run."""
    strides = [2**power for power in reversed(range(len(steps).bit_length()))]
    return list(dict.fromkeys(steps[-1:] + [step for stride in strides for step in steps[::stride]]))


def _benchmarks(run: Run, budget: int) -> Row:
    stored, pages, tallies = defaultdict(list), [], []
    for row in stream_rows(run.folder / "trajectories.jsonl"):
        stored[row["benchmark"]].append(upgrade.rollout(row, run.options))
    for name, own in stored.items():
        if counted := scored(own):
            tallies.append(_tallied(name, counted, run) | {"benchmark": name})
        rows = _first_groups(own, "index", budget // len(stored))
        rollouts = [_shown(row, None) | {"group": row["index"], "use": "evaluated"} for row in rows]
        remark = "Only the first problems fit here. trajectories.jsonl has all." if len(rows) < len(own) else ""
        pages.append({"benchmark": name, "remark": remark, "rollouts": rollouts})
    return {"pages": pages, "remark": "", "tallies": tallies}


def _first_groups(rows: Iterable[Row], key: str, budget: int) -> list[Row]:
    """Whole groups, until they have that many tokens."""
    taken: list[Row] = []
    for _, group in groupby(rows, itemgetter(key)):
        new = list(group)
        taken += new
        budget -= sum(map(_tokens, new))
        if budget <= 0:
            break
    return taken


def _tokens(row: Row) -> int:
    # Where no ids are stored, a token is taken to have four characters.
    return sum(len(one.get("ids", ())) or len(str(one["messages"])) // 4 for one in _sequences(row))


def _sequences(row: Row) -> list[Row]:
    """Only an agent program's episode lists its sequences. Any other rollout is one."""
    return row.get("sequences") or [row]


def _use(row: Row, step: int, options: Row) -> str:
    """What the update made of it."""
    if options["advantage.estimator"] == "gae" and step <= options["critic.warmup_steps"]:
        return "warm-up"
    if row.get("skipped"):
        return "skipped"
    has_advantage = any(any(one.get("token_advantages") or [one["advantage"]]) for one in _sequences(row))
    return "trained" if has_advantage else "no advantage"


def _shown(row: Row, decode: _Decode | None) -> Row:
    shown: Row = {key: row[key] for key in _COPIED + _COPIED_IN_RL if key in row} | {"outcome": outcome_of(row)}
    shown |= {key: rounded(row.get(key)) for key in ("score", "reward", "advantage", "generated_tokens")}
    for key in ("metrics", "reward_parts"):
        shown[key] = {name: rounded(value) for name, value in row.get(key, {}).items()}
    shown["question"] = row["messages"][row["prompt_messages"] - 1]["content"] if row["prompt_messages"] else ""
    if sequences := row.get("sequences"):
        shown["sequences"] = [_text(one, decode) | {key: one[key] for key in _OF_A_SEQUENCE} for one in sequences]
        return shown
    shown |= _text(row, decode)
    for turn, reward in zip(shown["turns"], row["turn_rewards"], strict=False):  # most have no such rewards
        turn["reward"] = rounded(reward)
    return shown


def _text(sequence: Row, decode: _Decode | None) -> Row:
    """Without `decode` a turn is one piece of text. With it, a turn has a piece for each token."""
    messages, start = sequence["messages"], sequence["prompt_messages"]
    prompt = "\n\n".join(f"{message['role']}: {message['content']}" for message in messages[:start])
    turns = _turns_of_messages(messages[start:])
    if decode:
        prompt = decode(tuple(sequence["ids"][: sequence["prompt_tokens"]]))
        pairs = zip(turns, _turns_of_tokens(sequence, decode), strict=False)
        turns = [as_message | as_tokens for as_message, as_tokens in pairs]  # the message brings its calls
    return {"prompt": prompt, "turns": turns, "advantage": rounded(sequence.get("advantage"))}


def _turns_of_messages(messages: list[Row]) -> list[Row]:
    turns: list[Row] = []
    for message in messages:
        thought = message.get("reasoning_content") and f"<think>\n{message['reasoning_content']}\n</think>"
        text = "\n".join(filter(None, [thought, message["content"]]))
        if message["role"] == "assistant" or not turns:
            calls = [call["function"] for call in message.get("tool_calls") or []]
            turns.append({"pieces": [text], "calls": calls, "observation": ""})
        else:
            turns[-1]["observation"] = "\n".join(filter(None, [turns[-1]["observation"], text]))
    return turns


def _turns_of_tokens(row: Row, decode: _Decode) -> Iterator[Row]:
    ids, mask, start = row["ids"], row["mask"], row["prompt_tokens"]
    of_trained = iter(row.get("token_advantages") or repeat(0.0))
    advantages = [next(of_trained) if is_trained else 0.0 for is_trained in mask]
    for length in row["turns"]:
        stop = min(start + length, len(ids))
        next_turn = next((place for place in range(stop, len(ids)) if mask[place]), len(ids))
        pieces = list(_characters(ids, start, stop, decode))
        turn: Row = {"pieces": [text for text, _ in pieces], "observation": decode(tuple(ids[stop:next_turn]))}
        # None marks the rare token of the model's that is masked, because its logprob was not finite.
        turn["surprisals"] = [round(-sum(row["logprobs"][own]), 2) if any(mask[own]) else None for _, own in pieces]
        if row.get("token_advantages"):
            turn["advantages"] = [rounded(round(fmean(advantages[own]), 3)) for _, own in pieces]
        yield turn
        start = next_turn


def _characters(ids: list[int], start: int, stop: int, decode: _Decode) -> Iterator[tuple[str, slice]]:
    """Each token's text and place. Tokens that hold the bytes of one character, at most four, are joined."""
    for end in range(start + 1, stop + 1):
        text = decode(tuple(ids[start:end]))
        if not text.endswith("\ufffd") or end - start == 4 or end == stop:
            yield text, slice(start, end)
            start = end


def _decoder(tokenizer: Any) -> _Decode:
    # After another token, since some tokenizers drop the space at the start of a text.
    lead = tokenizer.encode("a", add_special_tokens=False)
    skipped = len(tokenizer.decode(lead))
    return cache(lambda ids: tokenizer.decode([*lead, *ids], clean_up_tokenization_spaces=False)[skipped:])
