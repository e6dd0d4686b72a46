"""What a step measures, and where that goes: a row in metrics.jsonl and a line on the screen."""

import math
import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import fmean

import torch

from nanoagentrl import distributed
from nanoagentrl.console import say
from nanoagentrl.files import Row, append_row, read_rows, write_rows
from nanoagentrl.trajectory import StopReason, Trajectory

_ON_SCREEN = {
    "reward": "+.3f",
    "accuracy": ".3f",
    "tool_calls": ".2f",
    "tool_success": ".2f",
    "entropy": ".3f",
    "loss": ".4f",
    "value_loss": ".3f",
    "grad_norm": ".2f",
    "logprob_gap": ".0e",
    "seconds": ".1f",
}


class Meter:
    """Time and peak memory of each phase of one step."""

    def __init__(self) -> None:
        self._start = time.perf_counter()
        self._values: dict[str, float] = {}

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        _reset_peak_memory()
        yield
        self._values[f"peak_gb/{name}"] = max(_peak_memory() / 1e9, self._values.get(f"peak_gb/{name}", 0))
        self._values[f"seconds/{name}"] = time.perf_counter() - start + self._values.get(f"seconds/{name}", 0)

    def values(self) -> dict[str, float]:
        """The largest over the ranks, which must all ask together."""
        ranks = distributed.gather([self._values])
        largest = {key: max(values[key] for values in ranks) for key in sorted(self._values)}
        return {"seconds": time.perf_counter() - self._start} | largest


def rollout_metrics(trajectories: list[Trajectory]) -> Row:
    def total(name: str) -> int:
        return sum(getattr(trajectory, name) for trajectory in trajectories)

    turns = [length for trajectory in trajectories for length in trajectory.turns]
    truncated = (StopReason.MAX_TOKENS, StopReason.NO_ROOM_FOR_RESULT)
    return {
        "reward": fmean(t.reward for t in trajectories),
        "accuracy": fmean(t.grade.correct for t in trajectories),
        "tool_calls": total("tool_calls") / len(trajectories),
        "tool_success": total("tool_successes") / max(1, total("tool_calls")),
        "malformed_calls": total("malformed_calls") / len(trajectories),
        "turns": len(turns) / len(trajectories),
        "tokens_per_turn": fmean(turns),
        "response_tokens": total("response_tokens") / len(trajectories),
        "generated_tokens": sum(sum(t.turns[t.inherited_turns :]) for t in trajectories),
        "total_tool_calls": total("tool_calls") - total("inherited_calls"),
        "branches": fmean(t.parent is not None for t in trajectories),
        "dropped_tokens": sum(turns) - total("trained_tokens"),
        "stale_tokens": total("stale_tokens"),
        "truncated": fmean(t.stop_reason in truncated for t in trajectories),
        "out_of_turns": fmean(t.stop_reason == StopReason.MAX_TURNS for t in trajectories),
        "grader_timeouts": sum(t.grade.timed_out for t in trajectories),
        "cache_hits": total("cached_tokens") / total("requested_tokens"),
    }


def log_step(out: Path, step: int, steps: int, values: Row) -> None:
    if distributed.RANK != 0:
        return
    # JSON has no NaN.
    finite = {key: value if math.isfinite(value) else None for key, value in values.items()}
    append_row(out / "metrics.jsonl", {"step": step, **finite, "version": 1})
    line = [f"step {step:>{len(str(steps))}}/{steps}"]
    line += [f"{key} {values[key]:{style}}" for key, style in _ON_SCREEN.items() if key in values]
    line += [f"{key} {value:.3f}" for key, value in values.items() if key == "validation_loss" or "/avg@" in key]
    if values.get("skipped_updates"):
        line.append(f"skipped {values['skipped_updates']} updates: the gradient was not finite")
    say("  ".join(line))


def store_groups(out: Path, step: int, groups: list[list[Trajectory]]) -> None:
    if distributed.RANK != 0 or not groups:
        return
    extras = (
        "reward",
        "advantage",
        "prompt_tokens",
        "stale_tokens",
        "parent",
        "inherited_turns",
        "ids",
        "mask",
        "logprobs",
    )
    rows = [
        t.row() | {"step": step, "group": number} | {name: getattr(t, name) for name in extras}
        for number, group in enumerate(groups)
        for t in group
    ]
    (out / "trajectories").mkdir(exist_ok=True)
    write_rows(out / "trajectories" / f"step_{step:06d}.jsonl", rows)


def forget_after(out: Path, step: int) -> None:
    """A resumed run takes the steps after its checkpoint again, and each should be on record once."""
    if distributed.RANK != 0:
        return
    if (out / "metrics.jsonl").exists():
        write_rows(out / "metrics.jsonl", [row for row in read_rows(out / "metrics.jsonl") if row["step"] <= step])
    for path in out.glob("trajectories/step_??????.jsonl"):
        if int(path.stem.removeprefix("step_")) > step:
            path.unlink()


def _reset_peak_memory() -> None:
    if distributed.device().type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    else:
        with suppress(OSError):  # Linux only; elsewhere the peak is that of the run so far
            Path("/proc/self/clear_refs").write_text("5")


def _peak_memory() -> int:
    if distributed.device().type == "cuda":
        # PyTorch's own peak would count a sleeping vLLM's memory. So: what the card holds, plus what was given back.
        torch.cuda.synchronize()
        free, total = torch.cuda.mem_get_info()
        return total - free + torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved()
    with suppress(OSError, IndexError):
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
