"""An ablation: runs each setting with several seeds, and says which differences are more than noise.

python sweep.py configs/lab/clip_high.yaml
python sweep.py rl=configs/demo/rl.yaml eval=configs/demo/eval.yaml grid.optimizer.lr=[3e-6,1e-5] out=runs/rates

A run has up to three stages: sft, rl and eval. One of them gets the setting, and each hands its model to the next.
The same command resumes a sweep, and tries its failed runs again.
"""

import hashlib
import json
import os
import re
import shlex
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from itertools import combinations, product
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Literal

from nanoagentrl.config import JOBS, JobConfig, PositiveInt, RolloutJobConfig, sources
from nanoagentrl.errors import UserError
from nanoagentrl.report import unmeasured, write_comparison
from nanoagentrl.run.device import wants_card
from nanoagentrl.run.finished import has_ended, is_finished, remove_checkpoints
from nanoagentrl.run.folder import numbered
from nanoagentrl.run.identity import changes_since, folder_of
from nanoagentrl.run.idle_keys import idle_keys
from nanoagentrl.sandbox import cores
from nanoagentrl.support import interrupt
from nanoagentrl.support.console import notice, say
from nanoagentrl.support.digests import files_digest
from nanoagentrl.support.files import Row, read_object
from nanoagentrl.support.options import parse, settings_of
from nanoagentrl.support.scripts import run_main, run_script, shipped
from nanoagentrl.support.secrets import hide_in_message

_RESULTS = ("table.md", "report.html", "curves.svg", "results.json")
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/dxg")  # on Linux, and under WSL


@dataclass(frozen=True)
class SweepConfig:
    out: str = "runs/sweep"
    """The folder that the sweep writes to. Each run goes in its subfolder SETTING/seed_N/."""
    seeds: list[int] = field(default_factory=lambda: [0, 1, 2])
    """The random seeds. Every setting is run once with each."""
    grid: dict[str, Any] = field(default_factory=dict)
    """The values to try for each key, as in grid.optimizer.lr=[1e-6,3e-6]. Every combination is a setting."""
    settings: dict[str, str] = field(default_factory=dict)
    """Named settings to compare, each a text of config files and keys, as in settings.with_kl=loss.kl=0.01. Each is
    combined with every point of `grid`."""
    sft: str | None = None
    """The config files and keys for each run's train_sft.py, as one text. null skips that stage."""
    rl: str | None = None
    """The config files and keys for each run's train_rl.py, as one text. null skips that stage."""
    eval: str | None = None
    """The config files and keys for each run's eval.py, as one text. null skips that stage."""
    prepare: list[str] = field(default_factory=list)
    """Commands to run in order before the runs. Each is sft, rl, eval, curate or FILE.py, with its arguments."""
    metrics: list[str] = field(default_factory=lambda: ["accuracy", "entropy"])
    """The training metrics that the table shows beside the scores, by their keys in metrics.jsonl."""
    ranks: PositiveInt = 1
    """How many processes each stage runs on, such as one for each GPU."""
    jobs: PositiveInt = 1
    """How many runs go side by side. Each gets its share of the cores, and one that needs GPUs waits for its own."""
    vary: Literal["sft", "rl", "eval"] | None = None
    """The stage that the settings apply to; null is the first. All settings share the stages before it."""
    keep_checkpoints: bool = True
    """Keep the checkpoints of finished training. false deletes them to save disk space, and keeps the models."""
    primary: str | None = None
    """The measure that decides the comparison, as the table names it. null singles out none."""
    independent: bool = False
    """Give each setting seeds of its own, and compare settings unpaired. false compares them seed by seed."""
    if_changed: Literal["stop", "redo", "continue"] | None = None
    """What to do with runs that other code, data or settings made. stop names the change, redo sets them aside and runs
    them again, and continue keeps them. null goes by each stage's own if_changed."""

    def __post_init__(self) -> None:
        if not self.seeds or len(set(self.seeds)) < len(self.seeds):
            raise UserError(f"seeds is {self.seeds}, but must hold at least one seed, and none twice.")


@dataclass
class Stage:
    command: str
    arguments: list[str]
    config: JobConfig
    folder: Path
    is_shared: bool


Plan = dict[str, dict[int, list[Stage]]]  # by setting and seed


def main(config: SweepConfig) -> None:
    # All that can be refused comes before the first run.
    out, runs = Path(config.out), plan(config)
    preparations = [_preparation(config, line) for line in config.prepare]
    _refuse_foreign_files(out)
    # Seed by seed, so that an unfinished sweep is a fair one.
    in_order = [seeds[seed] for seed in config.seeds for seeds in runs.values()]
    stages = list({stage.folder: stage for run in in_order for stage in run}.values())
    with interrupt.deferred():
        for command, arguments, job in preparations:
            if not (job and is_finished(job)) and run_script(command, arguments, config.ranks if job else 1):
                raise UserError(f"All runs need what `{command}` was to prepare, so none was started.")
            if job and not config.keep_checkpoints:
                remove_checkpoints(folder_of(job))
        _deal_with_changes(out, stages)
        failures = _run(config, in_order)
    for stage in stages:  # after an edit in the meantime, the first runs and the last are of different things
        if stage.config.if_changed != "continue" and (changes := changes_since(stage.config)):
            failures.setdefault(stage.folder, "; ".join(changes))
    _conclude(config, runs, failures)


def plan(config: SweepConfig) -> Plan:
    """The first setting is the one that the others are compared with."""
    grid, folders = dict(_axes(config.grid)), set[str]()
    runs: Plan = {}
    for (name, line), *values in product(config.settings.items() or [("", "")], *grid.values()):
        keys = [f"{key}={json.dumps(value, separators=(',', ':'))}" for key, value in zip(grid, values, strict=True)]
        label = hide_in_message(" ".join([name, *keys]).strip().replace('"', "")) or "default"
        if label in runs:
            raise UserError(f"The setting {label} is there twice. Remove or rename one.")
        folder = re.sub(r"[^\w.+-]+", "_", label).strip("._") or "_"
        if len(folder.encode()) > 255 or folder.casefold() in folders:  # too long a name, or one that is taken
            folder = f"{folder:.50}_{_number_of(label):08x}"
        folders.add(folder.casefold())
        runs[label] = {seed: _stages(config, label, folder, [*_split(line), *keys], seed) for seed in config.seeds}
    _refuse_idle_keys([_varied(seeds[config.seeds[0]]).config for seeds in runs.values()])
    return runs


def card_sets(ranks: int) -> list[str]:
    """The machine's cards in sets of `ranks`, each as a value of CUDA_VISIBLE_DEVICES."""
    if not any(map(os.path.exists, _GPU_DRIVERS)):
        return []
    import torch  # only such a machine waits for it

    count = torch.cuda.device_count()
    cards = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).replace(" ", "").split(",")
    return [",".join(cards[first : first + ranks]) for first in range(0, count - ranks + 1, ranks)]


def _axes(grid: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, list[Any]]]:
    for name, values in grid.items():
        if isinstance(values, dict):
            yield from _axes(values, f"{prefix}{name}.")
        elif prefix + name in ("seed", "out"):
            raise UserError(f"grid.{name} is set by the sweep itself. Use `seeds` and `out`.")
        elif isinstance(values, list) and values:
            yield prefix + name, values
        else:
            raise UserError(f"grid.{prefix}{name} must list values, such as [0.2,0.28].")


def _stages(config: SweepConfig, label: str, setting_folder: str, setting: list[str], seed: int) -> list[Stage]:
    names = [name for name in ("sft", "rl", "eval") if getattr(config, name) is not None]
    if not names or config.vary not in (None, *names):
        raise UserError(f"The sweep has no stage to vary. Give a sweep's file, or set {config.vary or 'rl'}=FILE.yaml.")
    varied = config.vary or names[0]
    stages: list[Stage] = []
    for name in names:
        is_shared = names.index(name) < names.index(varied)
        folder = Path(config.out, "_shared" if is_shared else setting_folder, f"seed_{seed}", name)
        # A seed of its own goes by the setting's name and not by its place, so it stays when settings are added.
        own_seed = _number_of(f"{label}/{seed}") if config.independent and not is_shared else seed
        arguments = _split(getattr(config, name))
        arguments += [_path_key("model", stages[-1].folder / "model")] if stages else []
        arguments += setting if name == varied else []
        arguments += [f"if_changed={config.if_changed}"] if config.if_changed else []
        arguments += [f"seed={own_seed}", _path_key("out", folder)]
        job = parse(JOBS[name], arguments)
        if not (isinstance(job, RolloutJobConfig) and job.environment.is_on()):
            sources(job.data, f"data, in the {name} stage,")
        stages.append(Stage(name, arguments, job, folder, is_shared))
    return stages


def _preparation(config: SweepConfig, line: str) -> tuple[str, list[str], JobConfig | None]:
    command, *arguments = _split(line) or [""]
    if command in JOBS:
        arguments += [f"if_changed={config.if_changed}"] if config.if_changed else []
        return command, arguments, parse(JOBS[command], arguments)
    if command != "curate" and not (command.endswith(".py") and shipped(command).is_file()):
        raise UserError(f"prepare has {line!r}. Start it with sft, rl, eval, curate or a Python file that exists.")
    return command, arguments, None


def _refuse_idle_keys(jobs: list[JobConfig]) -> None:
    """Some keys are known beforehand to do nothing. `_conclude` finds the others, once they have been tried."""
    first, *others = map(settings_of, jobs)
    varied = [key for key in first if key not in ("out", "seed") and any(own[key] != first[key] for own in others)]
    reasons = idle_keys(jobs[0])
    if varied and all(key in reasons for key in varied):
        raise UserError(f"The settings differ only in {', '.join(varied)}. That has no effect: {reasons[varied[0]]}.")


def _refuse_foreign_files(out: Path) -> None:
    with suppress(OSError, ValueError):
        read_object((out / "results.json").read_bytes(), ["version", "rows", "failed"])
        return  # a sweep writes this one first
    if found := [out / name for name in _RESULTS if (out / name).exists()]:
        raise UserError(f"The sweep would overwrite {found[0]}, which is not a sweep's. Choose another `out`.")


def _deal_with_changes(out: Path, stages: list[Stage]) -> None:
    """Each stage would notice for itself, but by then new runs might stand beside the old ones."""
    changed = [(stage, changes) for stage in stages if (changes := changes_since(stage.config))]
    for stage, changes in changed:
        if stage.config.if_changed == "stop":
            raise UserError(
                f"Since {stage.folder} was run, {'; '.join(changes)}. Add if_changed=redo to set such runs aside and "
                "do them again, or if_changed=continue to keep them. Or choose another `out`."
            )
    if changed and (old := [out / name for name in _RESULTS if (out / name).exists()]):
        earlier = numbered(out / "_earlier")
        for path in old:
            os.renames(path, earlier / path.name)
        notice(f"Since the sweep last ran, {'; '.join(changed[0][1])}. Its table and report are now in {earlier}.")


def _run(config: SweepConfig, runs: list[list[Stage]]) -> dict[Path, str]:
    """Runs the unfinished stages, `jobs` at a time. Says why any of them failed."""
    failures: dict[Path, str] = {}
    all_cards = card_sets(config.ranks) if config.jobs > 1 else []
    free_cards: SimpleQueue[str] = SimpleQueue()
    for cards in all_cards:
        free_cards.put(cards)

    def attempt_in_turn(stage: Stage) -> dict[Path, str]:
        if not (all_cards and wants_card(stage.config)):
            return _attempt(config, stage, {})
        cards = free_cards.get()  # it waits, since a stage takes a card's memory to be all its own
        try:
            return _attempt(config, stage, {"CUDA_VISIBLE_DEVICES": cards})
        finally:
            free_cards.put(cards)

    def work_through(stages: list[Stage]) -> None:
        for stage in stages:
            # Asked only now, since the stage before may just have trained its model again.
            if stage.folder not in failures and not is_finished(stage.config):
                failures.update(attempt_in_turn(stage))
            if stage.folder in failures:
                return
            if not config.keep_checkpoints:
                remove_checkpoints(stage.folder)

    shared = {run[0].folder: [stage for stage in run if stage.is_shared] for run in runs}  # once for each seed
    with ThreadPoolExecutor(config.jobs) as threads:
        list(threads.map(work_through, shared.values()))
        ready = [run for run in runs if failures.keys().isdisjoint(stage.folder for stage in run)]
        list(threads.map(work_through, [[stage for stage in run if not stage.is_shared] for run in ready]))
    return failures


def _attempt(config: SweepConfig, stage: Stage, variables: dict[str, str]) -> dict[Path, str]:
    if config.jobs > 1 and not os.environ.get("OMP_NUM_THREADS"):
        # Left alone, every process would start a thread for every core, and they would all wait for each other.
        variables = variables | {"OMP_NUM_THREADS": str(max(1, cores() // (config.jobs * config.ranks)))}
    try:
        stage.folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"{stage.folder} cannot be written to: {error.strerror}. Choose another `out`.") from error
    with open(stage.folder / "log.txt", "a", encoding="utf-8") if config.jobs > 1 else nullcontext() as log:
        say(f"Started  {stage.folder}")
        status = run_script(stage.command, stage.arguments, config.ranks, variables, log)
    if status == 0 and has_ended(stage.folder):  # a user's function can end a script with any status
        say(f"Finished {stage.folder}")
        return {}
    notice(f"Failed   {stage.folder}")
    return {stage.folder: f"status {status}" + (", see its log.txt" if log else "")}


def _conclude(config: SweepConfig, runs: Plan, failures: dict[Path, str]) -> None:
    """Compares the runs that finished. What went wrong is said last, so that it costs no result."""
    finished = {}
    for label, seeds in runs.items():
        folders = {seed: [stage.folder for stage in run] for seed, run in seeds.items()}
        finished[label] = {seed: own for seed, own in folders.items() if failures.keys().isdisjoint(own)}
    failed = [f"{folder} ({why})" for folder, why in sorted(failures.items())]
    errors = [f"These failed, and their runs are not in the table: {', '.join(failed)}."] if failed else []
    if any(finished.values()):
        path = Path(config.out, "report.html")
        rows = write_comparison(path, finished, config.metrics, config.primary, not config.independent, failed)
        say(f"The curves are in {path}.")
        errors += _identical(runs, rows)
        if error := unmeasured(config.primary, rows):
            errors.append(error)
    if errors:
        raise UserError(" ".join([*errors, "The finished runs are kept."]))


def _identical(runs: Plan, rows: list[Row]) -> Iterator[str]:
    """Two settings that gave the same numbers and the same weights are one, whatever their keys say."""
    values = {label: [row["values"] for row in rows if row["setting"] == label] for label in runs}
    for a, b in combinations(runs, 2):
        if values[a] and values[a] == values[b]:
            seed = min(values[a][0])
            ours, theirs = (sorted(_varied(runs[label][seed]).folder.glob("model/*.safetensors")) for label in (a, b))
            if ours and files_digest(ours) == files_digest(theirs):
                yield f"The settings {a} and {b} trained identical models, so what differs between them has no effect."


def _varied(run: list[Stage]) -> Stage:
    return next(stage for stage in run if not stage.is_shared)


def _number_of(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:4]) // 2


def _split(line: str) -> list[str]:
    try:
        return shlex.split(line)
    except ValueError as error:
        raise UserError(f"cannot split {line!r} into arguments: {error}. Quote it as for a shell.") from error


def _path_key(key: str, path: Path) -> str:
    """In quotes where YAML would read more than a path into it."""
    return f"{key}={path}" if re.fullmatch(r"[\w./+-]+", str(path)) else f"{key}={json.dumps(str(path))}"


if __name__ == "__main__":
    run_main(lambda arguments: main(parse(SweepConfig, arguments, __doc__)))
