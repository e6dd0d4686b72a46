"""Says why rollouts fail. It reads stored rows, so an evaluation, a validation, training and the report all agree."""

import re
import shlex
from collections import Counter, defaultdict
from pathlib import Path

from nanoagentrl.support.files import Row
from nanoagentrl.trajectory import StopReason

# Each outcome, and what to say if most rollouts have it. Right and wrong speak for themselves.
_OUTCOMES = {
    "right": "",
    "wrong": "",
    "no_answer": "have no answer that the grader can find, so they fail whatever they say.",
    "cut_short": "ran out of tokens. Raise rollout.max_response_tokens, and agent.max_tokens if that is set.",
    "out_of_turns": "ran out of turns. Raise rollout.max_turns.",
    "timed_out": "took too long to grade. Raise grader.code_timeout or grader.math_timeout.",
    "crashed": "ended in an exception of agent.function. Catch it there, and show the model its mistake.",
}
_BY_STOP_REASON = {
    StopReason.MAX_TOKENS: "cut_short",
    StopReason.NO_ROOM_FOR_RESULT: "cut_short",
    StopReason.MAX_TURNS: "out_of_turns",
}
_NOT_REGRADED = ("agent.function", "environment.factory", "environment.sources")  # these grade as they play
_MOST_STORED, _MOST_SHOWN = 10, 3  # different errors or reasons
_LONGEST_LINE = 200  # characters
_NAMES_AN_ERROR = re.compile(r"[\w.]*(?:Error|Exception)\b|Timed out\.|Killed\b")
_DETAIL = re.compile(r"""(?<!\w)(?:'[^']*'|"[^"]*"|\d+)""")  # a name in quotes, or a number


def outcome_of(row: Row) -> str:
    """What became of one rollout. The causes come in order: a reply that was cut short has no answer either."""
    if row["correct"]:
        return "right"
    if row["stop_reason"] != StopReason.FINISHED:
        return _BY_STOP_REASON.get(row["stop_reason"], str(row["stop_reason"]))
    if row["grader_timed_out"]:
        return "timed_out"
    return "no_answer" if row["answer"] is None and row["by_answer"] else "wrong"


def scored(rows: list[Row]) -> list[Row]:
    """The rows of one benchmark that count. If one sample was not the model's doing, its problem is left out."""
    left_out = {row["index"] for row in rows if outcome_of(row) not in _OUTCOMES}
    return [row for row in rows if row["index"] not in left_out]


def tally(rows: list[Row]) -> Row:
    """The share of each outcome, and how often the commonest tool errors and grades' reasons came."""
    counts = Counter(map(outcome_of, rows))
    reasons = Counter(row["reason"][:_LONGEST_LINE] for row in rows if row["reason"])
    return {
        "outcomes": {outcome: counts[outcome] / len(rows) for outcome in _OUTCOMES},
        "tool_errors": _commonest_errors([result for row in rows for result in row["tool_errors"]]),
        "reasons": dict(reasons.most_common(_MOST_STORED)),
    }


def tally_lines(tallied: Row) -> list[str]:
    shares = {name: share for name, share in tallied["outcomes"].items() if share}
    parts = [f"all {name}" if share == 1 else f"{name} {share:.1%}" for name, share in shares.items()]
    lines = ["  outcomes: " + "  ".join(parts)]
    for key, label in [("tool_errors", "tool error"), ("reasons", "reason")]:
        lines += [f"  {label}, {count}x: {text}" for text, count in list(tallied[key].items())[:_MOST_SHOWN]]
    return lines


def advice(shares: dict[str, float], rows: list[Row], settings: Row) -> list[str]:
    """Lines on the failure that most rollouts have, if any. The last names the remedy."""
    outcome = max(shares, key=lambda name: shares[name])
    if shares[outcome] <= 0.5 or not _OUTCOMES[outcome]:
        return []
    lines = [f"Most rollouts ({shares[outcome]:.1%}) {_OUTCOMES[outcome]}"]
    if outcome != "no_answer":
        return lines
    truth = ""
    if examples := [row for row in rows if outcome_of(row) == outcome]:
        # A reply that names the truth shows best that only its form is at fault.
        example = max(examples, key=lambda row: row["truth"] in re.findall(r"\w+", _ending(row)))
        truth = example["truth"] or ""
        aside = f", whose true answer is {truth:.40}," if truth else ""
        lines.append(f'The reply to row {example["index"]}{aside} ends: "{_ending(example)}"')
    return [*lines, _remedy_for_no_answer(settings, truth)]


def has_equal_grades(step: Row, options: Row) -> bool:
    """Whether the grades of a step of RL taught nothing. With a critic or your own advantages, equal ones still may."""
    goes_by_groups = options.get("advantage.estimator") != "gae" and not options.get("advantage.function")
    return goes_by_groups and (step.get("reward_spread/outcome") == 0 or step.get("tied_groups") == 1)


def remedy_for_ties(accuracy: float) -> str:
    """For RL whose groups are tied, though no failure stands out."""
    if accuracy > 0.9:
        return "Nearly all rollouts are right. Give harder problems."
    if accuracy < 0.1:
        cold_start = "begin with train_sft.py, on prompts like those that check=data shows here"
        return f"Hardly any rollout is right. Give easier problems, raise batch.samples, or {cold_start}."
    return "Each problem is solved always or never. Raise batch.problems, batch.samples or rollout.temperature."


def _ending(row: Row) -> str:
    replies = [message["content"] for message in row["messages"] if message["role"] == "assistant"]
    return " ".join(replies[-1].split())[-_LONGEST_LINE:] if replies else ""


def _remedy_for_no_answer(settings: Row, truth: str) -> str:
    teach = "Ask for that in the prompt, or teach it with train_sft.py."
    if settings["grader.function"]:
        return f"grader.function found no answer in the form that it reads. {teach}"
    if settings["grader.strict"]:
        key, effect = "grader.strict=false", "accepts more than a \\boxed{} at the very end"
    elif not settings["grader.last_number"] and re.match(r"[-$]?\d", truth):
        key, effect = "grader.last_number=true", "takes the last number of a math reply that has no \\boxed{}"
    else:
        return f"The grader reads \\boxed{{}} or 'The answer is', and a program in a ```python block. {teach}"
    is_evaluation = "responses" in settings
    if not is_evaluation or any(settings[own] for own in _NOT_REGRADED):
        return f"{key} {effect}."
    out = shlex.quote(str(Path(settings["out"])))
    command = f"python eval.py {out}/config.yaml {key} responses={out}/trajectories.jsonl out={out}_regraded"
    return f"{key} {effect}. To grade these replies so: {command}"


def _commonest_errors(results: list[str]) -> dict[str, int]:
    """Errors that differ only in their details count together, and are then written without them."""
    kinds = defaultdict(list)
    for result in results:
        lines = result.strip().splitlines() or ["(no text)"]  # a program's own output and its traceback come first
        line = next(filter(_NAMES_AN_ERROR.match, reversed(lines)), lines[-1])[:_LONGEST_LINE]
        kinds[_DETAIL.sub("...", line)].append(line)
    counts = Counter({own[0] if len(set(own)) == 1 else kind: len(own) for kind, own in kinds.items()})
    return dict(counts.most_common(_MOST_STORED))
