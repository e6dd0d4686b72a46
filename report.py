"""Writes a run's HTML report again, or one that compares runs. Training and evaluation keep their own up to date.

python report.py runs/demo/rl steps=[2,3]
python report.py runs/a runs/b out=comparison.html
python report.py runs/sweep_a/*/seed_*/rl runs/sweep_b/*/seed_*/rl primary=validation/test/avg@4
"""

from dataclasses import dataclass, field
from pathlib import Path

from nanoagentrl.errors import UserError
from nanoagentrl.report import by_setting, unmeasured, write_comparison, write_report
from nanoagentrl.report.rollouts import tokenizer_of
from nanoagentrl.support.console import say
from nanoagentrl.support.options import parse
from nanoagentrl.support.scripts import run_main


@dataclass(frozen=True)
class ReportConfig:
    out: str | None = None
    """The .html file. null is the run's report.html, or comparison.html for several runs."""
    steps: list[int] = field(default_factory=list)
    """The steps whose rollouts one run's report holds. [] takes as many as fit, evenly spread."""
    primary: str | None = None
    """The measure that decides a comparison, as its table names it. null singles out none."""


def main(arguments: list[str]) -> None:
    runs = [Path(name) for name in arguments if Path(name).is_dir() or not ("=" in name or name.startswith("-"))]
    config = parse(ReportConfig, [name for name in arguments if Path(name) not in runs], __doc__)
    if not runs or (config.steps and len(runs) > 1) or (config.primary and len(runs) == 1):
        raise UserError(f"Name the folders of runs: only one with `steps`, and several with `primary`.\n\n{__doc__}")
    path = Path(config.out or (runs[0] / "report.html" if len(runs) == 1 else "comparison.html"))
    if config.out and (path.suffix != ".html" or not path.parent.is_dir()):
        raise UserError(f"out is {path}, but must name an .html file in a folder that exists.")
    if len(runs) == 1:
        write_report(path, runs[0], tokenizer_of(runs[0]), config.steps)
    else:
        folders = by_setting(runs)
        have_same_seeds = len({frozenset(seeds) for seeds in folders.values()}) == 1
        rows = write_comparison(path, folders, primary=config.primary, paired=have_same_seeds)
        if error := unmeasured(config.primary, rows):
            raise UserError(error)
    say(f"Wrote {path}.")


if __name__ == "__main__":
    run_main(main)
