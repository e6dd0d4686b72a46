"""An RL step of train_rl.py against one of TRL's GRPOTrainer, on the same work. Writes runs/bench/results.json.

python bench/against_trl.py                                            everything, as `make bench` does
python bench/against_trl.py --workloads lab --tune                     the candidate settings of both sides
python bench/against_trl.py --tag fused policy.fuse=true
python bench/against_trl.py --tag vllm --trl '{"use_vllm": true}' --trl-python .venv-vllm/bin/python

Each side has its own process. On a CPU they take turns of one step. The results cover all that is stored, but sides are
paired only if they ran on one machine at one commit, and "alternated" says whether they took turns.
A tagged run replaces nothing: it writes results_TAG.json, and takes a side that it lacks from the untagged runs.
"""

import argparse
import json
import os
import platform
import shutil
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean, median

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from turns import take_turns
from workloads import CONTINUOUS, FOLDER, WORKLOADS, Workload

from nanoagentrl.config import RlConfig
from nanoagentrl.policy.cpu_kernels import use_cpu_layers
from nanoagentrl.policy.models import read_model
from nanoagentrl.run.finished import has_ended
from nanoagentrl.support.files import Row, read_rows, write_rows
from nanoagentrl.support.options import parse

_ON_GPU = torch.cuda.is_available()
# A GPU compiles and loads kernels in its first step. A CPU's first step is like the others, and too long to waste.
_WARM_UP_STEPS = 1 if _ON_GPU else 0
# By default we would keep a tiny model off the card, and on some CPUs take bfloat16. With that, TRL's continuous
# batching rounds the trained weights too, where ours stay in float32.
_EQUAL_TERMS = ["device=cuda"] if _ON_GPU else ["precision=float32"]
_SIDES = ["ours", "trl"]
_WORK = ("generated_tokens", "trained_tokens", "packed_tokens", "response_tokens", "tool_calls")
_ENVIRONMENT = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # or the process's peak memory would leave the engine out
    "VLLM_CPU_KVCACHE_SPACE": "1",  # GB, which holds any of the workloads
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "OMP_NUM_THREADS": str(torch.get_num_threads()),
    # One card for each side. TRL refuses to run one process that sees several.
    "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
}


def run(*command: str) -> None:
    if subprocess.run(command).returncode:
        sys.exit(f"This failed: {' '.join(command)}")


def prepare(workload: Workload) -> None:
    """Writes the problems, and trains the checkpoint unless an earlier run left it."""
    workload.folder.mkdir(parents=True, exist_ok=True)
    if workload.problems:
        write_rows(workload.folder / "problems.jsonl", workload.problems())
    if workload.build:
        run(sys.executable, workload.build)
    if not workload.cold_start or has_ended(workload.checkpoint.parent):
        return
    keys = [*workload.cold_start, f"out={workload.checkpoint.parent}"]
    if workload.conversations:
        write_rows(workload.folder / "conversations.jsonl", workload.conversations())
        keys.append(f"data={workload.folder / 'conversations.jsonl'}")
    if workload.continues:
        prepare(WORKLOADS[workload.continues])
        keys.append(f"model={WORKLOADS[workload.continues].checkpoint}")
    run(sys.executable, "train_sft.py", *keys)
    shutil.rmtree(workload.checkpoint.parent / "checkpoints")


def matmul_flops(config: RlConfig) -> float:
    """The machine's limit in FLOP/s: the fastest of a few large matrix products."""
    dtype = read_model(config.model, [], config.precision).dtype
    size, device = (8192, "cuda") if _ON_GPU else (2048, "cpu")
    layer, seconds = torch.nn.Linear(size, size, False, device, dtype).requires_grad_(False), []
    use_cpu_layers(layer)
    for _ in range(20):
        start = time.perf_counter()
        layer(layer.weight)[0, 0].item()  # reading a value waits for a GPU
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


def weight_counts(model: str) -> tuple[int, int]:
    """The weights that a token is multiplied by: in the layers, and in the output head."""
    with torch.device("meta"):
        network = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model))
    head = network.get_output_embeddings().weight.numel()
    return sum(m.weight.numel() for m in network.modules() if isinstance(m, torch.nn.Linear)) - head, head


@dataclass
class Entry:
    """One trainer with one choice of settings."""

    name: str  # of its folder
    ours: list[str] | None = None  # keys of train_rl.py
    trl: Row | None = None  # or settings of GRPOConfig


def conditions(arguments: list[str]) -> Row:
    """What must be equal for two runs to be compared."""
    return {
        "arguments": arguments,
        "device": torch.cuda.get_device_name() if _ON_GPU else torch.cpu.get_capabilities()["cpu_name"],
        "machine": platform.node(),
        "threads": torch.get_num_threads(),
        "commit": subprocess.getoutput("git describe --always --dirty"),
    }


def fresh_folder(workload: Workload, name: str) -> Path:
    out = workload.folder / name
    shutil.rmtree(out, ignore_errors=True)  # or train_rl.py would resume it
    out.mkdir()
    return out


def measure(workload: Workload, entries: list[Entry], options: argparse.Namespace) -> list[Row]:
    """Stores and returns a record of each entry's steps."""
    shared = [*_EQUAL_TERMS, *workload.arguments, *options.both]
    steps = _WARM_UP_STEPS + options.steps * workload.turns_for_one
    never = steps + 1  # nobody gets this far, and so nobody saves
    keys = [*shared, f"steps={never}", f"checkpoint.every={never}", "log.report_seconds=null"]
    config = parse(RlConfig, keys)
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:  # so that this process holds none of a GPU's memory
        limit = pool.submit(matmul_flops, config).result()
    common = {
        "conditions": conditions(shared),
        "started": time.time(),
        "matmul_flops": limit,
        "weights": weight_counts(config.model),
    }

    commands = []
    for entry in entries:
        own_keys = [*keys, f"out={fresh_folder(workload, entry.name)}"]
        if entry.ours is not None:
            commands.append([sys.executable, "bench/our_side.py", *own_keys, *entry.ours])
        else:
            commands.append([options.trl_python, "bench/trl_side.py", json.dumps(entry.trl), *own_keys])
    print(f"\n{workload.name}: {', '.join(entry.name for entry in entries)}", flush=True)
    take_turns(commands, steps, alternate=not _ON_GPU)  # a card has room for one trainer only

    records = []
    for entry in entries:
        out = workload.folder / entry.name
        rows = read_rows(out / "metrics.jsonl")[_WARM_UP_STEPS:]
        if any(row["tied_groups"] for row in rows):
            sys.exit(f"{out} had tied groups, which a trainer may skip, so the work was not equal.")
        if config.tools.names and not any(row["tool_calls"] for row in rows):
            sys.exit(f"{out} made no tool call, so the work was not equal. Check that it can read the model's calls.")
        records.append(common | {"changes": entry.trl if entry.ours is None else entry.ours, "steps": rows})
        (out / "record.json").write_text(json.dumps(records[-1], indent=2))
    return records


def measure_sides(workload: Workload, options: argparse.Namespace) -> None:
    """Ours has its default settings, and TRL those that were fastest for it."""
    entries = {
        "ours": Entry("ours" + options.tag, ours=options.overrides),
        "trl": Entry("trl" + options.tag, trl=({} if _ON_GPU else workload.trl_on_cpu) | options.trl),
    }
    if chosen := [entries[side] for side in options.sides if side in entries]:
        measure(workload, chosen, options)


def tune(workload: Workload, options: argparse.Namespace) -> None:
    """Three sizes of micro-batch or more for each side, and both of TRL's ways to generate."""
    entries = []
    if "ours" in options.sides:
        entries.append(Entry("tune_ours_default", ours=options.overrides))
        for tokens in (500, 2000):
            keys = [*options.overrides, f"policy.micro_batch_tokens={tokens}"]
            entries.append(Entry(f"tune_ours_{tokens}", ours=keys))
    if "trl" in options.sides:
        # The micro-batch bears only on the update, and the way to generate only on generation. So one run tries both.
        for number, size in enumerate(workload.micro_batches):
            way, generation = ("continuous", CONTINUOUS) if number % 2 else ("generate", {})
            settings = generation | {"per_device_train_batch_size": size} | options.trl
            entries.append(Entry(f"tune_trl_{size}_{way}", trl=settings))
    records = measure(workload, entries, options)

    print(f"\n{workload.name:<26}{'ms a token: generating':>24}{'updating':>10}{'peak GB':>9}")
    for entry, record in zip(entries, records, strict=True):
        generating, updating = (
            median(1000 * step[f"seconds/{phase}"] / step["generated_tokens"] for step in record["steps"])
            for phase in ("generate", "update")
        )
        print(f"{entry.name:<26}{generating:24.2f}{updating:10.2f}{summary(record)['peak_gb']:9.1f}")


def spread(values: list[float]) -> Row:
    return {"median": median(values), "min": min(values), "max": max(values)}


def summary(record: Row) -> Row:
    """Times are of one step, and the work is the mean over steps. A key that a side does not log is left out."""
    steps = record["steps"]
    times = sorted({key for step in steps for key in step if key.split("/")[0] == "seconds"})
    return {
        "steps": len(steps),
        "changes": record["changes"],
        **{key: spread([step.get(key, 0.0) for step in steps]) for key in times},
        "peak_gb": max(value for step in steps for key, value in step.items() if key.startswith("peak_gb/")),
        **{key: fmean(step[key] for step in steps) for key in _WORK if key in steps[0]},
    }


def shares_of_limit(record: Row) -> Row:
    """Useful FLOP/s over those of a matrix product. A weight costs 2 FLOPs a token forward, and 4 more backward.

    training: 6 * (layers * packed_tokens + head * predictions) / seconds of score and update
    decoding: 2 * (layers + head) * generated_tokens / seconds of generate

    Attention, the optimiser, prefill and waiting for tools all take time, and none counts as useful.
    """
    (layers, head), limit = record["weights"], record["matmul_flops"]

    def total(*keys: str) -> float:
        return sum(step.get(key, 0) for step in record["steps"] for key in keys)

    training = 6 * (layers * total("packed_tokens") + head * total("predictions"))
    decoding = 2 * (layers + head) * total("generated_tokens")
    return {
        "matmul_gflops": limit / 1e9,
        "training_share": training / total("seconds/score", "seconds/update") / limit,
        "decoding_share": decoding / total("seconds/generate") / limit,
    }


def stored(workload: Workload, side: str, tag: str) -> Row | None:
    paths = [workload.folder / name / "record.json" for name in (side + tag, side)]
    return next((json.loads(path.read_text()) for path in paths if path.exists()), None)


def compare(workload: Workload, tag: str) -> Row | None:
    if not any((workload.folder / (side + tag)).exists() for side in _SIDES):
        return None
    our_record, trl_record = (stored(workload, side, tag) for side in _SIDES)
    if not our_record or not trl_record:
        print(f"\n{workload.name} is left out until both sides have run.")
        return None
    if our_record["conditions"] != trl_record["conditions"]:
        print(f"\n{workload.name} is left out: its sides differ in machine, commit or arguments. Run both again.")
        return None
    ours, trl = summary(our_record), summary(trl_record)

    def seconds_per_token(record: Row) -> float:
        return median(step["seconds"] / step["generated_tokens"] for step in record["steps"])

    return {
        "speedup": trl["seconds"]["median"] / ours["seconds"]["median"],  # TRL's / ours: more is better
        "memory_ratio": ours["peak_gb"] / trl["peak_gb"],  # ours / TRL's: less is better
        # The sides draw different samples. This takes out the luck of shorter answers.
        "speedup_per_token": seconds_per_token(trl_record) / seconds_per_token(our_record),
        "alternated": not _ON_GPU and our_record["started"] == trl_record["started"],
        **shares_of_limit(our_record),
        "ours": ours,
        "trl": trl,
        "conditions": our_record["conditions"],
    }


def show(name: str, result: Row) -> None:
    def cell(value: Row | float | None) -> str:
        if isinstance(value, dict):
            return "{median:.1f} ({min:.1f} to {max:.1f})".format(**value)
        return "" if value is None else f"{value:.2f}".removesuffix(".00")

    ours, trl = result["ours"], result["trl"]
    print(f"\n{name:<20}{'nanoagentrl':>26}{'TRL':>26}")
    for key in ours | trl:
        if key != "changes":
            print(f"{key:<20}{cell(ours.get(key)):>26}{cell(trl.get(key)):>26}")
    for key, value in result.items():
        if isinstance(value, float):
            print(f"{key:<20}{value:>26.2f}")
    if not result["alternated"]:
        print("The sides did not take turns, so these ratios include any drift in the machine's speed.")


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("overrides", nargs="*", metavar="key=value", help="for train_rl.py alone; give them before any list")
    add("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    add("--sides", nargs="*", choices=_SIDES, default=_SIDES, help="with none, the stored results are shown again")
    add("--steps", type=int, default=5 if _ON_GPU else 3, help="timed steps of each side (lab: 5 times as many)")
    add("--tune", action="store_true", help="times each side's candidate settings, in place of the comparison")
    add("--tag", type=lambda tag: f"_{tag}", help="stores the sides that run, and the results, under this name")
    add("--both", action="append", default=[], metavar="key=value", help="a key of train_rl.py for every side")
    add("--trl", type=json.loads, default={}, metavar="JSON", help="settings of GRPOConfig, to try others")
    add("--trl-python", default=sys.executable, metavar="PATH", help="the interpreter for TRL's side")
    options = parser.parse_args()
    options.tag = options.tag or ""
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    return options


def main() -> None:
    options = read_options()
    os.chdir(Path(__file__).parent.parent)
    os.environ.update(_ENVIRONMENT)
    for name in options.workloads:
        prepare(WORKLOADS[name])
        (tune if options.tune else measure_sides)(WORKLOADS[name], options)
    if options.tune:
        return
    results = {name: result for name, workload in WORKLOADS.items() if (result := compare(workload, options.tag))}
    for name, result in results.items():
        show(name, result)
    (FOLDER / f"results{options.tag}.json").write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
