"""Scripts side by side: their shares of the machine, their order, and how they end."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from nanoagentrl.errors import UserError
from nanoagentrl.support import pool
from nanoagentrl.support.pool import Job, run_side_by_side, share_out

# It waits for a file, if it is given one. So two jobs that wait for each other end only if they run at once.
SCRIPT = """
import json, os, pathlib, signal, sys, time

name, awaited, status = sys.argv[1:]

def save(number, frame):
    time.sleep(0.3)
    pathlib.Path(f"{name}.saved").write_text(str(number))
    sys.exit(1)

for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
    signal.signal(number, save)
ended = [path.stem for path in pathlib.Path().glob("*.ended")]
pathlib.Path(f"{name}.began").write_text(json.dumps({"share": os.environ.get("SHARE"), "ended": ended}))
deadline = time.monotonic() + 60
while awaited and not os.path.exists(awaited):
    assert time.monotonic() < deadline
    time.sleep(0.01)
print(f"last words of {name}", file=sys.stderr)
pathlib.Path(f"{name}.ended").touch()
sys.exit(int(status))
"""
SHARES = [{"SHARE": "left"}, {"SHARE": "right"}]


@pytest.fixture(autouse=True)
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("job.py").write_text(SCRIPT)


def job(name, awaited="", status=0, needs=()):
    return Job("job.py", [name, awaited, str(status)], Path(name), list(map(Path, needs)))


def statuses(*jobs):
    found = {}
    run_side_by_side(list(jobs), SHARES, 1, lambda job, status: found.setdefault(job.folder.name, status) == 0)
    return found


def began(name):
    return json.loads(Path(f"{name}.began").read_text())


def test_jobs_run_at_once_and_a_freed_share_goes_to_the_next():
    assert statuses(job("a", "c.began"), job("b", "a.began"), job("c")) == {"a": 0, "b": 0, "c": 0}
    assert [began(name)["share"] for name in "abc"] == ["left", "right", "right"]
    assert "b" in began("c")["ended"]


def test_a_job_waits_for_what_it_needs_and_lets_others_pass():
    assert statuses(job("a", "c.ended"), job("b", needs="a"), job("c")) == {"a": 0, "b": 0, "c": 0}
    assert "a" in began("b")["ended"]


def test_a_failure_shows_its_log_and_drops_only_what_needs_it(capfd):
    assert statuses(job("a", status=3), job("b", needs="a"), job("c")) == {"a": 3, "c": 0}
    shown = "".join(capfd.readouterr())
    assert "a/log.txt" in shown and "last words of a" in shown
    assert "last words of c" not in shown and "last words of c" in Path("c/log.txt").read_text()


def test_an_error_in_the_caller_ends_the_other_jobs():
    with pytest.raises(ZeroDivisionError):
        run_side_by_side([job("a", "never"), job("b", "a.began")], SHARES, 1, lambda job, status: 1 / 0)
    assert Path("a.saved").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_signal_ends_the_jobs_and_starts_no_more(number):
    program = """
import signal
from pathlib import Path
from nanoagentrl.support.pool import Job, run_side_by_side
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
run_side_by_side([Job("job.py", [name, "never", "0"], Path(name), []) for name in "abc"], [{}, {}], 1, print)
"""
    with subprocess.Popen([sys.executable, "-c", program]) as parent:
        while len(list(Path().glob("*.began"))) < 2:
            assert parent.poll() is None
            time.sleep(0.02)
        children = psutil.Process(parent.pid).children()
        parent.send_signal(number)
    if number == signal.SIGKILL:
        psutil.wait_procs(children, timeout=3)
        number = signal.SIGTERM
    else:
        assert parent.returncode == 128 + number
    assert [int(Path(f"{name}.saved").read_text()) for name in "ab"] == [number] * 2
    assert not Path("c").exists()


def test_the_cores_are_shared_unless_the_user_has_chosen(monkeypatch):
    monkeypatch.setattr(pool, "_DRIVERS", ())
    monkeypatch.delenv("OMP_NUM_THREADS")
    for jobs, ranks, threads in [(3, 1, "5"), (2, 2, "4"), (20, 1, "1")]:
        assert share_out(jobs, ranks, cores=16) == [{"OMP_NUM_THREADS": threads}] * jobs
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    assert share_out(2, 1, cores=4) == [{"OMP_NUM_THREADS": "7"}] * 2


@pytest.mark.parametrize(("visible", "cards"), [(None, ["0,1", "2,3"]), ("7, 5,GPU-ab,2", ["7,5", "GPU-ab,2"])])
def test_each_job_gets_its_own_of_the_visible_cards(monkeypatch, visible, cards):
    monkeypatch.setattr(pool, "_DRIVERS", (os.devnull,))
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [share["CUDA_VISIBLE_DEVICES"] for share in share_out(2, 2, cores=8)] == cards
    with pytest.raises(UserError, match="jobs=5 with ranks=1 needs 5 GPUs"):
        share_out(5, 1, cores=8)
