"""What the report holds, and the trackers, with the real libraries. test_report_page.py uses the page."""

import html
import json
import re
import shutil
import struct
import sys
from itertools import pairwise

import pytest
from helpers import read_jsonl, run, tiny_rl_keys, write_jsonl
from pytest import approx
from reports import MARKUP, chart, chromium, facts, metrics_run, stored_run, texts, visiting

import eval as evaluate
import report
import train_rl
from nanoagentrl import config
from nanoagentrl.config import EvalConfig, RlConfig
from nanoagentrl.errors import UserError
from nanoagentrl.report import by_setting, refresh_report, write_comparison, write_report
from nanoagentrl.reward import reward_parts
from nanoagentrl.run import log
from nanoagentrl.support.options import parse
from nanoagentrl.trajectory import Trajectory


def pages_in(path):
    """By step, the rollouts that a report holds."""
    found = re.findall(r'class="page" data-step="(\d+)"[^>]*>(.*)</script>', path.read_text())
    return {int(step): json.loads(rollouts) for step, rollouts in found}


def differences(folder, **settings):
    """The cells of the table of what differs."""
    write_comparison(folder / "both.html", {label: {0: stages} for label, stages in settings.items()})
    table = (folder / "both.html").read_text().partition('id="differences"')[2].partition("</table>")[0]
    return re.findall("<td>(.*?)</td>", html.unescape(table))


def test_a_long_run_is_sampled_evenly_and_other_steps_can_be_asked_for(tmp_path, monkeypatch):
    tokenizer, page = stored_run(tmp_path / "run", 200), tmp_path / "run/report.html"
    monkeypatch.setattr("nanoagentrl.report.rollouts._TOKENS_IN_ALL", 10_000)
    monkeypatch.setattr("nanoagentrl.report.rollouts._FEWEST_STEPS", 100)
    write_report(page, tmp_path / "run", tokenizer)
    steps = list(pages_in(page))
    assert 10 < len(steps) < 40 and (steps[0], steps[-1]) == (1, 200) and len(pages_in(page)[1]) == 2
    assert max(after - before for before, after in pairwise(steps)) <= 32
    assert f"{len(steps)} of the 200 stored steps" in page.read_text() and "Only 1 of" in page.read_text()

    report.main([str(tmp_path / "run"), "steps=[137]"])  # its tokenizer is gone, so it shows messages
    assert list(pages_in(page)) == [137]
    for arguments, named in [
        (["steps=[501]"], "step 501"),
        (["out=a.txt"], "a.txt"),
        ([str(tmp_path)], "run.json"),
        ([str(tmp_path / "run"), "steps=[1]"], "steps"),
    ]:
        with pytest.raises(UserError, match=named):
            report.main([str(tmp_path / "run"), *arguments])


def test_a_rollout_that_was_skipped_or_only_warmed_up_the_critic_is_not_called_trained_on(tmp_path):
    stored_run(tmp_path / "run", 2, {"advantage.estimator": "gae", "critic.warmup_steps": 1})
    write_report(tmp_path / "one.html", tmp_path / "run")
    uses = [[rollout["use"] for rollout in rollouts] for rollouts in pages_in(tmp_path / "one.html").values()]
    assert uses == [["warm-up"] * 3, ["trained", "trained", "skipped"]]


def test_the_first_releases_files_give_the_same_turns_as_tokens_and_as_messages(stored_first):
    run, page = stored_first / "finished/grpo", stored_first / "page.html"
    report.main([str(run), f"out={page}"])
    by_tokens = pages_in(page)[1]
    write_report(page, run)
    rows = read_jsonl(run / "trajectories/step_000001.jsonl")
    assert "truth" not in rows[0] and any(len(row["turns"]) > 1 for row in rows)
    for row, tokens, messages in zip(rows, by_tokens, pages_in(page)[1], strict=True):
        assert "What is" in tokens["question"] and len(tokens["turns"]) == len(messages["turns"]) == len(row["turns"])
        for as_tokens, as_message in zip(tokens["turns"], messages["turns"], strict=True):
            assert as_message["observation"] in as_tokens["observation"] and None not in as_tokens["surprisals"]


def test_a_run_that_diverged_can_still_be_compared(tmp_path, capsys):
    runs = [metrics_run(tmp_path / name, 0, 0.5, job="sft") for name in "abc"]
    for folder, loss in zip(runs, [None, 2.0, 1.0], strict=True):
        write_jsonl(folder / "metrics.jsonl", [{"step": 1, "validation_loss": loss}])
    report.main([*map(str, runs), f"out={tmp_path}/all.html"])
    assert f"{runs[2]} leads on validation_loss" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("score", "other", "said"),
    [
        (0.3, {}, "beyond noise for these very models"),
        (0.45, {}, "within noise"),
        (0.3, {"settings": {"validation.limit": 10}}, "Not ranked"),
        (0.3, {"files": {"validation.data": "edited"}}, "Not ranked"),
    ],
)
def test_validations_of_one_seed_are_compared_over_their_problems(tmp_path, capsys, score, other, said):
    def run(name, score, settings=None, files=None):
        keys = {"validation.data": "test.jsonl"} | (settings or {})
        return str(metrics_run(tmp_path / name, 0, score, keys, files=files or {"validation.data": "first"}))

    report.main([run("a", 0.5), run("b", score, **other), f"out={tmp_path}/both.html"])
    assert said in capsys.readouterr().out.splitlines()[-2]


def test_a_primary_measure_is_not_corrected_for_the_others(tmp_path, capsys):
    gains = [0.10, 0.13, 0.19]  # t is 5.3 with two degrees of freedom, so p is 0.034: enough for one comparison only
    runs = [metrics_run(tmp_path / f"old{seed}", seed, 0.5, code={"loss.py": "old"}) for seed in range(3)]
    runs += [metrics_run(tmp_path / f"new{n}", n, 0.5 + gain, code={"loss.py": "new"}) for n, gain in enumerate(gains)]
    arguments = [*map(str, runs), f"out={tmp_path}/both.html"]
    report.main(arguments)
    assert "No clear winner" in capsys.readouterr().out
    report.main([*arguments, "primary=validation/test/avg@4"])
    assert "new0 (3 seeds) wins on validation/test/avg@4" in capsys.readouterr().out
    with pytest.raises(UserError, match=r"no run measured.*validation/test/avg@4"):
        report.main([*arguments, "primary=avg@4"])
    with pytest.raises(UserError, match="several with `primary`"):
        report.main([str(runs[0]), "primary=validation/test/avg@4"])


def test_the_script_shows_tokens_without_waiting_for_torch(stored_first):
    folder, page = stored_first / "finished/grpo", stored_first / "page.html"
    code = "import sys, report; report.main(sys.argv[1:]); sys.exit('torch' in sys.modules)"
    run(sys.executable, "-c", code, folder, f"out={page}")
    assert None not in pages_in(page)[1][0]["turns"][0]["surprisals"]


def test_only_runs_that_differ_in_nothing_but_their_seed_are_one_setting(tmp_path):
    def run(name, seed, settings=None, code="first", data="first"):
        return metrics_run(tmp_path / name, seed, 0.5, settings, code={"loss.py": code}, files={"data": data})

    first = run("a", 0)
    second = metrics_run(
        tmp_path / "b", 1, 0.5, code={"loss.py": "first"}, files={"data": "first"}, libraries={"x": "2"}
    )
    others = [run("c", 0), run("d", 2, {"loss.kl": 0.1}), run("e", 3, code="edited"), run("f", 4, data="edited")]
    together, *apart = by_setting([first, *others, second]).values()
    assert together == {0: [first], 1: [second]} and len(apart) == 4


def test_a_comparison_shows_how_the_code_differs(tmp_path):
    runs = {name: [metrics_run(tmp_path / name, 0, 0.5, code={"mine.py": name, "loss.py": "same"})] for name in "ab"}
    for name, text in [("a", "return 1"), ("b", MARKUP)]:
        (tmp_path / name / "code").mkdir()
        (tmp_path / name / "code/mine.py").write_text(f"def reward():\n{text}\n")
    assert differences(tmp_path, **runs) == ["code of mine.py (rl)", "a", "b"]
    page = (tmp_path / "both.html").read_text()
    assert f"-return 1\n+{MARKUP}" in html.unescape(page) and MARKUP not in page


def test_the_path_of_a_settings_own_model_is_no_difference_but_that_of_another_is(tmp_path):
    def stages(name, model):
        evaluation = metrics_run(tmp_path / f"{name}_eval", 0, 0.5, {"model": f"{tmp_path / model}/model"}, job="eval")
        return [metrics_run(tmp_path / name, 0, 0.5), evaluation]

    a, b, c = stages("a", "a"), stages("b", "b"), stages("c", "a")
    assert differences(tmp_path, a=a, b=b) == []
    assert differences(tmp_path, a=a, c=c) == ["model (eval)", "that of the stage before", f"{tmp_path}/a/model"]


def test_a_key_at_null_is_shown_and_compared_by_the_value_in_effect(tmp_path):
    usual = metrics_run(tmp_path / "a", 0, 0.5, {"rollout.max_response_tokens": 500}, steps=40)
    keys = {"reward.overlong_buffer": 0, "rollout.max_turns": 16, "steps": 20, "limit": 8}
    other = metrics_run(tmp_path / "b", 0, 0.5, {"rollout.max_response_tokens": 500} | keys, steps=20)
    cells = differences(tmp_path, a=[usual], b=[other])
    found = {name: (a, b) for name, a, b in zip(cells[::3], cells[1::3], cells[2::3], strict=True)}
    assert found == {
        "reward.overlong_buffer (rl)": ("100", "0"),
        "steps (rl)": ("40", "20"),
        "limit (rl)": ("none", "8"),
    }
    program = {"agent.function": "agent.py:run", "agent.max_tokens": 1000, "rollout.max_response_tokens": 500}
    cells = differences(tmp_path, a=[usual], b=[metrics_run(tmp_path / "c", 0, 0.5, program, steps=40)])
    found = {name: (a, b) for name, a, b in zip(cells[::3], cells[1::3], cells[2::3], strict=True)}
    assert found["agent.max_tokens (rl)"] == ("500", "1000") and found["reward.overlong_buffer (rl)"] == ("100", "200")
    # The penalty does begin that many tokens before the end.
    penalties = [reward_parts(Trajectory(ids=[0] * n), config.RewardConfig(), 500)["overlong"] for n in (400, 401)]
    assert penalties == [0, -0.01]


@pytest.mark.long
def test_real_runs_keep_their_reports_up_to_date_and_can_be_compared(models, tmp_path, monkeypatch):
    keys, refresh, seen = tiny_rl_keys(models(), tmp_path), log.refresh_report, []

    def refresh_and_look(out, tokenizer):
        refresh(out, tokenizer)
        seen.append((out / "report.html").read_text().count('class="page"'))

    monkeypatch.setattr(log, "refresh_report", refresh_and_look)
    validation = [keys[1].replace("data", "validation.data", 1), "validation.n=2"]
    train_rl.main(parse(RlConfig, [*keys, *validation, "steps=2", "log.report_seconds=0", f"out={tmp_path}/rl"]))
    assert seen == [1, 2, 2]
    evaluate.main(parse(EvalConfig, [*keys[:5], "rollout.max_response_tokens=4", "n=2", f"out={tmp_path}/eval"]))
    write_comparison(tmp_path / "both.html", {"first": {0: [tmp_path / "rl"]}, "second": {0: [tmp_path / "eval"]}})

    with chromium() as browser, visiting(browser, (tmp_path / "rl/report.html").as_uri()) as page:
        assert "Your own metrics" not in texts(page, "summary")  # each of the trainer's has its place
        accuracy = read_jsonl(tmp_path / "rl/metrics.jsonl")[-1]["validation/problems/avg@2"]
        assert texts(page, "#scores td")[1].startswith(f"{accuracy:.1%}") and chart(page, "reward/outcome").is_visible()
        first = read_jsonl(tmp_path / "rl/trajectories/step_000002.jsonl")[0]
        tips = page.locator(".written span").evaluate_all("spans => spans.map(span => span.title)")
        assert sum(float(tip.split()[1]) for tip in tips) == approx(-sum(first["logprobs"]), abs=0.05)
        assert facts(page)["True answer"] == str(first["index"] + first["index"] % 3)

        page.goto((tmp_path / "both.html").as_uri())
        assert chart(page, "entropy").is_visible() and chart(page, "problems pass@k").is_visible()
        page.click("text=Each run's report")
        page.click("text=eval/report.html")
        page.wait_for_url("**/eval/report.html")
        scores = json.loads((tmp_path / "eval/summary.json").read_text())["problems"]
        assert f"{scores['score']:.3f} ± {1.95996 * scores['standard_errors']['score']:.3f}" in texts(
            page, "#scores td"
        )
        assert len(texts(page, "#list tbody tr")) == 14
        assert "From an evaluation" in texts(page, "#use")[0] and not texts(page, ".trained")


def test_a_report_that_cannot_be_written_is_no_error_during_training(tmp_path, capsys):
    (metrics_run(tmp_path / "rl", 0, 0.5) / "report.html").mkdir()
    refresh_report(tmp_path / "rl")
    assert "report.html" in capsys.readouterr().err


def wandb_history(path):
    """The rows in an offline run's file, which is a LevelDB log of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, body = path.read_bytes(), 7, b""
    while place + 7 <= len(data):
        if (room := 32768 - place % 32768) < 7:
            place += room
            continue
        _, length, kind = struct.unpack_from("<IHB", data, place)
        body, place = body + data[place + 7 : place + 7 + length], place + 7 + length
        if kind in (1, 4):  # whole, or the last part
            record, body = Record.FromString(body), b""
            if record.HasField("history"):
                yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}


@pytest.mark.long
def test_the_trackers_get_every_step_and_follow_a_resume(models, tmp_path, monkeypatch):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    wandb = pytest.importorskip("wandb")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb"))
    out = tmp_path / "rl"
    keys = [*tiny_rl_keys(models(), tmp_path), f"out={out}", "log.tensorboard=true", "log.wandb=tests"]
    try:
        train_rl.main(parse(RlConfig, [*keys, "steps=2", "checkpoint.every=1"]))
        shutil.rmtree(max((out / "checkpoints").glob("step_*")))  # as after a crash: step 2 is taken again
        train_rl.main(parse(RlConfig, [*keys, "steps=3"]))
    finally:
        wandb.teardown()
    entropies = [row["entropy"] for row in read_jsonl(out / "metrics.jsonl")]

    board = events.EventAccumulator(str(out / "tensorboard")).Reload().Scalars("entropy")
    assert [event.step for event in board] == [1, 2, 3] and [event.value for event in board] == approx(entropies)
    files = sorted(out.glob("wandb/offline-run-*/*.wandb*"))
    assert {path.name.split(".")[0] for path in files} == {f"run-{(out / 'wandb_id').read_text()}"}
    assert {row["step"]: row["entropy"] for path in files for row in wandb_history(path)} == dict(
        enumerate(entropies, 1)
    )


def test_a_missing_tracker_is_named_at_once(monkeypatch):
    monkeypatch.setattr(config, "find_spec", lambda name: None)
    with pytest.raises(UserError, match="pip install wandb"):
        parse(RlConfig, ["log.wandb=project"])
