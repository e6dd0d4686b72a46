"""What resuming needs: the trained weights, the optimiser's moments and the step.

The learning rate, the position in the data and every random draw are functions of the seed and the step.
"""

import json
import re
import shutil
import warnings
from pathlib import Path

import torch.distributed.checkpoint as dcp

from nanoagentrl import distributed
from nanoagentrl.console import notice
from nanoagentrl.errors import UserError
from nanoagentrl.optimizer import Optimizer

_VERSION = 1
warnings.filterwarnings("ignore", "torch.distributed is disabled")  # a single process is meant


def save(out: Path, step: int, optimizer: Optimizer, keep: int) -> None:
    """Each rank writes its shard. The folder gets its name only when all have, so a named one is complete."""
    folder, partial = out / "checkpoints" / f"step_{step:06d}", out / "checkpoints" / "partial"
    if step == 0 or any(distributed.gather([folder.exists()])):
        return
    if distributed.RANK == 0:
        shutil.rmtree(partial, ignore_errors=True)
    distributed.gather([])
    try:
        dcp.save(optimizer.state(), checkpoint_id=partial, no_dist=distributed.RANKS == 1)
    except dcp.CheckpointException as error:
        shutil.rmtree(partial, ignore_errors=True)
        raise UserError(
            f"Cannot write {folder}: {_cause(error)}. If the disk is full, make room; the same command then resumes."
        ) from None
    if distributed.RANK == 0:
        (partial / "checkpoint.json").write_text(json.dumps({"version": _VERSION, "step": step}))
        partial.rename(folder)
        for old in _complete(out)[:-keep]:
            shutil.rmtree(old.rename(partial))  # renamed first, so that half a checkpoint never has a name


def restore(out: Path, optimizer: Optimizer) -> int:
    """Loads the newest checkpoint, written by any number of ranks, and returns its step; 0 if there is none."""
    found = _complete(out)
    if len(set(distributed.gather([tuple(folder.name for folder in found)]))) > 1:
        raise UserError(f"The ranks see different checkpoints in {out}. Put `out` on a disk that all nodes share.")
    if not found:
        return 0
    try:
        about = json.loads((found[-1] / "checkpoint.json").read_text())
        if about["version"] > _VERSION:
            raise UserError(f"{found[-1]} was written by a newer nanoagentrl. Upgrade to resume it.")
        dcp.load(optimizer.state(), checkpoint_id=found[-1], no_dist=distributed.RANKS == 1)
    except (dcp.CheckpointException, OSError, ValueError) as error:
        raise UserError(
            f"Cannot read {found[-1]}: {_cause(error)}. Move it away to resume from the one before."
        ) from None
    notice(f"Resuming after step {about['step']}.")
    return about["step"]


def _complete(out: Path) -> list[Path]:
    folders = [path for path in (out / "checkpoints").glob("step_*") if re.fullmatch(r"step_\d+", path.name)]
    return sorted(folders, key=lambda path: int(path.name.removeprefix("step_")))


def _cause(error: BaseException) -> str:
    if isinstance(error, dcp.CheckpointException):
        error = next(iter(error.failures.values()))[0]
    return str(error.__context__ or error).strip()
