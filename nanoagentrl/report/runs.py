"""A run as a reader sees it: what its folder holds, which of its scores are worth showing, and how they are written."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

from nanoagentrl.errors import UserError
from nanoagentrl.outcomes import has_equal_grades, tally_lines
from nanoagentrl.support.files import Row, read_rows, read_summary
from nanoagentrl.support.statistics import margin_of
from nanoagentrl.upgrade import read_record

_VALIDATION = re.compile(r"validation/(.*)/avg@(\d+)")
_SHARE = re.compile(r"(.*[ /])?(accuracy|(avg|pass|maj)@\w+|tool_success|truncated|out_of_turns|outcomes/\w+)")


@dataclass
class Run:
    folder: Path
    job: str  # sft, rl or eval
    options: Row  # by dotted key
    record: Row  # all of run.json
    metrics: list[Row]
    summary: dict[str, Row]  # an evaluation's scores, by benchmark


Settings = dict[str, list[Run]]  # by label, the runs of all its seeds and stages


def read_run(folder: Path) -> Run:
    if not (record := read_record(folder)):
        remedy = "Give the `out` folder of train_sft.py, train_rl.py or eval.py, or a sweep's OUT/*/seed_*/rl."
        raise UserError(f"{folder} has no run.json. {remedy}")
    metrics = read_rows(folder / "metrics.jsonl", ["step"])
    return Run(folder, record["job"], record["settings"], record, metrics, read_summary(folder))


def title_of(run: Run) -> str:
    if run.job != "eval":
        return str(run.folder)
    return f"{run.folder}: an evaluation of {run.options['responses'] or run.options['model']}"


def validations(metrics: Row) -> dict[str, Row]:
    """The validation in a row of metrics.jsonl, in the form of an evaluation's summary."""
    summary = {}
    for match in filter(None, map(_VALIDATION.fullmatch, metrics)):
        prefix, n = f"validation/{match[1]}/", int(match[2])
        scores = {key.removeprefix(prefix): value for key, value in metrics.items() if key.startswith(prefix)}
        scores["outcomes"] = {key.partition("/")[2]: scores[key] for key in scores if key.startswith("outcomes/")}
        summary[match[1]] = scores | {"samples": n, "standard_errors": {f"avg@{n}": scores.get("standard_error")}}
    return summary


def main_scores(scores: Row) -> list[str]:
    """The keys by which runs are compared. pass@1 is avg@1, and scores of +1 and -1 say no more than the accuracy."""
    n = scores["samples"]
    is_plain = math.isclose(scores.get("score") or 0, 2 * scores[f"avg@{n}"] - 1, abs_tol=1e-9)
    keys = [f"avg@{n}", f"pass@{n}" if n > 1 else "", "tool_calls", "" if is_plain else "score"]
    return [key for key in keys if scores.get(key) is not None]


def headlines(metrics: Row) -> Row:
    """The main scores in a row of metrics.jsonl, under their keys there."""
    keys = [f"validation/{name}/{key}" for name, scores in validations(metrics).items() for key in main_scores(scores)]
    return {key: metrics[key] for key in ["validation_loss", *keys] if metrics.get(key) is not None}


def style_of(measure: str) -> str:
    """A measure is written in one way, in every table and under every chart."""
    return ".1%" if _SHARE.fullmatch(measure) else ".2f" if measure.endswith("tool_calls") else ".3f"


def _cells(scores: Row) -> dict[str, str]:
    """Each score that is worth showing, as text."""
    n, errors = scores["samples"], scores.get("standard_errors", {})
    keys = [f"avg@{n}", f"pass@{n}", f"maj@{n}"] if n > 1 else ["avg@1"]
    keys += ["score"] if "score" in main_scores(scores) else []
    keys += [key for key in errors if "@" not in key and key != "score"]  # a grade's own metrics
    keys += ["tool_calls", "tool_success"] if scores.get("tool_calls") else []
    known = [key for key in keys if scores.get(key) is not None]
    return {key: plus_minus(scores[key], margin_of(errors.get(key) or 0), style_of(key)) for key in known}


def _problem_count(scores: Row) -> str:
    left_out = f" ({scores['unasked']} more left out: prompt too long, or unanswered)" if scores.get("unasked") else ""
    return f"{scores['problems']} problems{left_out}"


def score_lines(summary: dict[str, Row]) -> str:
    lines = []
    for name, scores in summary.items():
        cells = [f"{key} {text}" for key, text in _cells(scores).items()]
        lines.append("  ".join([f"{name}: {_problem_count(scores)}", *cells]))
        lines += tally_lines(scores) if "outcomes" in scores else []
    return "\n".join(lines)


def score_table(runs: list[Run]) -> list[Row]:
    """A row for each benchmark of an evaluation, or of a run's last validation."""
    rows = []
    for run in runs:
        named = {f"{name}, {_problem_count(scores)}": scores for name, scores in run.summary.items()}
        named |= _last_validation(run)
        which = {"Run": run.folder} if len(runs) > 1 else {}
        rows += [which | {"Benchmark": name} | _cells(scores) for name, scores in named.items()]
    return rows


def _last_validation(run: Run) -> dict[str, Row]:
    last = next(filter(validations, reversed(run.metrics)), {})
    return {f"{name}, validated at step {last['step']}": scores for name, scores in validations(last).items()}


def training_tallies(run: Run) -> Row:
    """The outcomes of the last validation, and how many of the steps taught nothing."""
    validated = {title: scores["outcomes"] for title, scores in _last_validation(run).items()}
    idle = [row for row in run.metrics if has_equal_grades(row, run.options)]
    return {"validated": validated, "idle_steps": len(idle), "all_steps": sum(row["step"] > 0 for row in run.metrics)}


def plus_minus(value: float, margin: float | None, style: str, sign: str = "") -> str:
    """After ± always comes the margin of a 95% interval. If all problems score alike, ± 0 would claim certainty."""
    return f"{value:{sign}{style}}" + (f" ± {margin:{style}}" if margin else "")
