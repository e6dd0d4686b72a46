"""How the runs of several settings and seeds differ: in what made them, in what they came to, and who won."""

import difflib
import json
import re
from collections import Counter, defaultdict
from pathlib import Path
from statistics import fmean

from nanoagentrl.report.runs import Run, Settings, main_scores, plus_minus, read_run, style_of, validations
from nanoagentrl.support.files import Row, read_rows
from nanoagentrl.support.statistics import Measured, beyond_noise, difference, estimate

Folders = dict[str, dict[int, list[Path]]]  # by setting and seed, the folders of a run's stages
Results = dict[str, dict[int, dict[str, Measured]]]  # by setting, seed and measure
_CONTEST = re.compile(r".*[ /]((avg|pass|maj)@\d+|accuracy|score|reward)|validation_loss")  # more entropy is no victory


def by_setting(folders: list[Path]) -> Folders:
    """Runs that differ in nothing but their seed are one setting, which is named after the first of them."""
    labels: dict[frozenset, str] = {}
    settings: Folders = defaultdict(dict)
    for run in map(read_run, dict.fromkeys(folders)):
        label = labels.setdefault(frozenset((_makings(run) | {"seed": ""}).items()), str(run.folder))
        is_repeat = run.options["seed"] in settings[label]
        settings[str(run.folder) if is_repeat else label][run.options["seed"]] = [run.folder]
    return {label + (f" ({len(seeds)} seeds)" if len(seeds) > 1 else ""): seeds for label, seeds in settings.items()}


def differences(settings: Settings) -> list[Row]:
    """A row for each key, file or library that is not the same for all settings."""
    found: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))  # by name and label
    for label, runs in settings.items():
        own_models = {str(run.folder / "model") for run in runs}
        for run in runs:
            found["the kind of run"][label].add(run.job)
            libraries = run.record.get("libraries", {})
            texts = _makings(run) | {f"version of {name}": version for name, version in libraries.items()}
            texts |= {key: _in_effect(key, run) for key in texts if run.options.get(key, "") is None}
            if texts["model"] in own_models:
                texts["model"] = texts["contents of model"] = "that of the stage before"
            for name, text in texts.items():
                found[f"{name} ({run.job})"][label].add(text)
    cells = {name: {label: ", ".join(sorted(texts)) for label, texts in own.items()} for name, own in found.items()}
    return [{"": name} | row for name, row in cells.items() if len(set(row.values())) > 1]


def code_changes(runs: list[Run]) -> str:
    """A unified diff, from the first copy of each file to each other version that a run was made with."""
    copies: dict[str, dict[str, Path]] = defaultdict(dict)  # by name and digest
    for run in runs:
        for name, digest in run.record["code"].items():
            if (copy := run.folder / "code" / name.lstrip("/")).is_file():
                copies[name].setdefault(digest, copy)
    lines: list[str] = []
    for first, *others in (versions.values() for versions in copies.values()):
        for other in others:
            old, new = (path.read_text(encoding="utf-8").splitlines() for path in (first, other))
            lines += difflib.unified_diff(old, new, str(first), str(other), lineterm="")
    return "\n".join(lines)


def measures(stages: list[Run], keys: list[str]) -> dict[str, Measured]:
    """What one seed's stages came to. Training's `keys` are averaged over its last quarter, as one step is noisy."""
    found: dict[str, Measured] = {}
    for run in reversed(stages):
        data = _source(run, "data", "limit")
        found |= _main_measures(run, run.summary, "{} {}", data)
        if not (rows := [row for row in run.metrics if row["step"] != 0]):
            continue
        choosing = ["validation.data"] if run.options.get("validation.data") else ["data", "validation.share"]
        held_out = _source(run, *choosing, "validation.limit")
        found |= _main_measures(run, validations(rows[-1]), "validation/{}/{}", held_out)
        if (loss := rows[-1].get("validation_loss")) is not None:  # a run that diverged has logged null
            found["validation_loss"] = Measured(loss, source=held_out)
        for key in keys:
            if values := [row[key] for row in rows[len(rows) * 3 // 4 :] if row.get(key) is not None]:
                source = data if _CONTEST.fullmatch(f"training {key}") else ("any",)
                found.setdefault(f"training {key}", Measured(fmean(values), source=source))
    return found


def compare(results: Results, paired: bool, primary: str | None = None) -> list[Row]:
    """A row for each measure and setting, with its difference from the first setting. The primary measure leads."""
    rows: list[Row] = []
    names = dict.fromkeys(name for seeds in results.values() for found in seeds.values() for name in found)
    for measure in sorted(names, key=lambda name: name != primary):
        columns = [{seed: own[measure] for seed, own in seeds.items() if measure in own} for seeds in results.values()]
        for setting, ours in zip(results, columns, strict=True):
            if not ours:
                continue
            row: Row = {"measure": measure, "setting": setting, "primary": measure == primary}
            row |= estimate(list(ours.values()))
            row["values"] = {seed: run.value for seed, run in ours.items()}
            a = [ours[seed] for seed in sorted(ours) if seed in columns[0] or not paired]
            b = [columns[0][seed] for seed in sorted(columns[0]) if seed in ours or not paired]
            if b and ours is not columns[0]:
                row["difference"] = difference(a, b, paired)
            rows.append(row)
    # A measure that was chosen beforehand answers only for its own comparisons. Any other is one of the whole table's.
    tested = [row for row in rows if row.get("difference", {}).get("p") is not None]
    for family in (tested, [row for row in tested if row["primary"]]):
        for row, is_real in zip(family, beyond_noise([row["difference"]["p"] for row in family]), strict=True):
            row["difference"] |= {"within_noise": not is_real, "comparisons": len(family)}
    return rows


def cells(row: Row) -> dict[str, str]:
    """A row of `compare`, in words."""
    style = style_of(row["measure"])
    if style == ".3f" and 0 < abs(row["mean"]) < 0.01:  # a small quantity, such as a clip fraction, needs digits
        style = ".2e"
    return {
        "Measure": row["measure"] + (" (primary)" if row["primary"] else ""),
        "Setting": row["setting"],
        "Seeds": str(row["seeds"]),
        "Mean, 95% interval": plus_minus(row["mean"], row["margin"], style),
        "Difference from the first": _in_words(row["difference"], style) if "difference" in row else "",
    }


def unmeasured(primary: str | None, rows: list[Row]) -> str | None:
    """What to tell the user if the primary measure is in no row."""
    measures = list(dict.fromkeys(row["measure"] for row in rows))
    if primary in (None, *measures):
        return None
    return f"primary is {primary!r}, which no run measured. Choose one of {measures}."


def verdict(results: Results, rows: list[Row], paired: bool, primary: str | None = None) -> str:
    """Goes by the primary measure, or else by the first that several settings have."""
    measure = next((name for name, count in Counter(row["measure"] for row in rows).items() if count > 1), "")
    values = {row["setting"]: row["values"] for row in rows if row["measure"] == measure}
    # A paired difference leaves out a seed that one setting lacks, so the ranking must do so too.
    common = {seed for own in values.values() for seed in own if all(seed in other for other in values.values())}
    seeds = {label: common if paired else set(own) for label, own in values.items()}
    if not any(seeds.values()):
        return "Not ranked: these runs have no measure, or no finished seed, in common."
    means = {label: fmean(values[label][seed] for seed in seeds[label]) for label in values}
    ranked = sorted(means, key=lambda label: means[label], reverse=measure != "validation_loss")
    # The table compares each setting with the first. A winner must be beyond noise against all of the others.
    from_leader = compare({label: {s: results[label][s] for s in seeds[label]} for label in ranked}, paired, primary)
    gaps = [row["difference"] for row in from_leader if row["measure"] == measure and "difference" in row]
    if any(gap["mean"] is None for gap in gaps):
        return f"Not ranked: {measure} was measured on different problems."
    if gaps[0]["mean"] == 0:
        return f"No winner: the first two are level on {measure}."
    leader, is_contest = ranked[0], _CONTEST.fullmatch(measure)
    lead = f"{leader} leads on {measure}" if is_contest else f"{leader} has the highest {measure}"
    if any(gap["p"] is None for gap in gaps):
        return f"{lead}, but these runs cannot tell whether that is chance."
    if any(gap["within_noise"] for gap in gaps):
        return f"No clear winner: {lead}, but within noise."
    if not all(gap["covers_seeds"] for gap in gaps):
        return f"{lead}, beyond noise for these very models. Training with another seed could change that."
    return f"{leader} wins on {measure}, beyond noise." if is_contest else f"{lead}, beyond noise."


def _makings(run: Run) -> dict[str, str]:
    """The settings, data and code that made a run, as texts."""
    texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in run.options.items()}
    texts |= {f"contents of {key}": digest[:8] for key, digest in run.record["files"].items() if digest}
    texts |= {f"code of {name}": digest[:8] for name, digest in run.record["code"].items()}
    return {key: text for key, text in texts.items() if key not in ("out", "if_changed")}


def _in_effect(key: str, run: Run) -> str:
    """What a key that was left at null came to."""
    if key in ("agent.max_tokens", "reward.overlong_buffer"):
        budget = run.options["agent.max_tokens"] or run.options["rollout.max_response_tokens"]
        return str(budget if key == "agent.max_tokens" else budget // 5)
    if key == "rollout.max_turns":
        return "the environment's" if run.options["environment.factory"] or run.options["environment.sources"] else "16"
    if key == "steps":
        return str(run.record.get("steps") or "by epochs")
    return "automatic" if key in ("loss.max_logprob_gap", "policy.micro_batch_tokens", "sandbox.workers") else "none"


def _source(run: Run, data: str, *limits: str) -> tuple[str | None, str]:
    """Which problems these keys choose: by the contents of the files, if those are on record, and by their names."""
    contents, chosen = run.record["files"].get(data), [run.options.get(key) for key in limits]
    return contents and f"{contents} {chosen}", f"{run.options[data]} {chosen}"


def _main_measures(run: Run, summary: dict[str, Row], pattern: str, source: tuple) -> dict[str, Measured]:
    problems = sorted(read_rows(run.folder / "problem_scores.jsonl"), key=lambda row: row["problem"])
    found = {}
    for name, scores in summary.items():
        own = [row for row in problems if row["benchmark"] == name]
        left_out = scores.get("unasked", 0)
        signs = (tuple(row["problem"] for row in own), *(sign and (sign, left_out) for sign in source))
        for key in main_scores(scores):
            by_problem = [(row["problem"], row["scores"][key]) for row in own if key in row["scores"]]
            error = scores.get("standard_errors", {}).get(key)
            found[pattern.format(name, key)] = Measured(scores[key], error, by_problem, signs)
    return found


def _in_words(change: Row, style: str) -> str:
    if change["mean"] is None:
        return "not compared, as the problems differ"
    if change["p"] is None:
        words = "one seed cannot tell" if change["seeds"] == 1 else "seeds that all agree cannot tell"
    elif not change["within_noise"]:
        words = "beyond noise" if change["covers_seeds"] else "beyond noise for these very models"
    elif abs(change["mean"]) > change["margin"]:
        words = f"within noise as one of {change['comparisons']} comparisons"
    else:
        words = "within noise"
    return f"{plus_minus(change['mean'], change['margin'], style, '+')}, {words}"
