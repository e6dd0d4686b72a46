"""Writes the HTML page of a run or of a comparison. Python gathers the numbers, and the scripts in page/ draw them."""

import json
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from nanoagentrl.report import comparison
from nanoagentrl.report.charts import charts, image
from nanoagentrl.report.comparison import Folders, by_setting, unmeasured
from nanoagentrl.report.rollouts import stored_rollouts
from nanoagentrl.report.runs import Settings, headlines, read_run, score_lines, score_table, title_of, training_tallies
from nanoagentrl.support.console import notice, say
from nanoagentrl.support.files import Row, replace_text

__all__ = ["by_setting", "headlines", "refresh_report", "score_lines", "unmeasured", "write_comparison", "write_report"]


def write_report(path: Path, run: Path, tokenizer: Any = None, steps: Sequence[int] = ()) -> None:
    """Without a tokenizer, rollouts are shown as messages. `steps` picks those to browse."""
    own, config = read_run(run), (run / "config.yaml").read_text("utf-8")
    _write_page(path, {str(run): [own]}, tokenizer, steps, title=title_of(own), config=config, **training_tallies(own))


def refresh_report(run: Path, tokenizer: Any = None) -> None:
    try:
        write_report(run / "report.html", run, tokenizer)
    except Exception as error:  # no report is worth a training run
        notice(f"{run / 'report.html'} could not be written: {error!r}. report.py can make it later.")


def write_comparison(
    path: Path,
    folders: Folders,
    metrics: Sequence[str] = ("accuracy", "reward", "entropy"),
    primary: str | None = None,
    paired: bool = True,
    failed: list[str] | None = None,
) -> list[Row]:
    """Writes the page, shows the table and the verdict, and gives the table's rows.

    A sweep lists its `failed` runs, and also gets its numbers, table and curves as files beside the page.
    """
    settings: Settings = {label: [] for label in folders}
    results: comparison.Results = {label: {} for label in folders}
    for label, seeds in folders.items():
        for seed, stages in seeds.items():
            runs = [read_run(folder) for folder in stages]
            settings[label] += runs
            results[label][seed] = comparison.measures(runs, list(metrics))
    rows = comparison.compare(results, paired, primary)
    table = [comparison.cells(row) for row in rows]
    verdict = comparison.verdict(results, rows, paired, primary) if len(folders) > 1 else ""
    if failed is not None:
        record = {"version": 1, "primary": primary, "paired": paired, "rows": rows, "failed": failed}
        replace_text(path.with_name("results.json"), [json.dumps(record, indent=2)])
        replace_text(path.with_name("table.md"), [_markdown(table)])
        if svg := image(settings):
            replace_text(path.with_name("curves.svg"), [svg])
    title = " against ".join(settings)
    _write_page(path, settings, title=title, is_comparison=True, failed=failed, measures=table, verdict=verdict)
    say(f"\n{_markdown(table)}\n{verdict}")
    for row in rows:
        if row["primary"] and (needed := row.get("difference", {}).get("seeds_needed")):
            say(f"{row['setting']}: a difference of this size needs {needed:,} seeds (95% two-sided, 80% power).")
    return rows


def _write_page(path: Path, settings: Settings, tokenizer: Any = None, steps: Sequence[int] = (), **page: Any) -> None:
    runs = list({run.folder: run for own in settings.values() for run in own}.values())  # a shared stage counts once
    history = defaultdict(list)  # many runs have the same
    for run in runs:
        for event in run.record["history"]:
            earlier = event.get("earlier", "")
            history[bool(earlier), event["step"], "; ".join(event["changes"])].append(run.folder / earlier)
    page |= {"scores": score_table(runs), "history": history, "charts": charts(settings)}
    page |= {"differences": comparison.differences(settings), "code_changes": comparison.code_changes(runs)}
    page["rollouts"] = list(stored_rollouts(settings, tokenizer, steps))
    page["links"] = [os.path.relpath(own, path.parent) for run in runs for own in run.folder.glob("report.html")]

    loader = PackageLoader("nanoagentrl", "report/page")
    environment = Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    # Jinja's own `include` would take a script's braces for its own.
    page["verbatim"] = lambda name: loader.get_source(environment, name)[0]
    replace_text(path, [environment.get_template("page.html").render(page)])


def _markdown(table: list[dict[str, str]]) -> str:
    lines = [[cell.replace("|", r"\|") for cell in line] for line in [*table[:1], *(row.values() for row in table)]]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "".join("| " + " | ".join(map(str.ljust, line, widths)) + " |\n" for line in lines)
