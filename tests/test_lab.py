"""The lab: its world, what is built from it, its controls, its questions and its notebook."""

import asyncio
import importlib
import json
import random
import shutil
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from helpers import ROOT, read_jsonl, run

import demo
import sweep
import train_rl
from examples.real import gsm8k
from nanoagentrl.config import JOBS, RlConfig
from nanoagentrl.policy.models import read_model
from nanoagentrl.protocol.schemas import schema_of
from nanoagentrl.report.comparison import compare
from nanoagentrl.support.files import read_summary
from nanoagentrl.support.options import parse, settings_of
from nanoagentrl.support.statistics import Measured
from nanoagentrl.support.user_code import load_function
from nanoagentrl.tools import ToolFailure
from nanoagentrl.trajectory import Problem

QUESTIONS = sorted(path.stem for path in ROOT.glob("configs/lab/*.yaml"))


@pytest.fixture(scope="module")
def world():
    return sys.modules[load_function(f"{ROOT}/examples/lab/world.py:check", "").__module__]


def solutions(question):
    return [x for x in range(-100, 100) if eval(question.replace("=", "=="), {"x": x})]


def test_each_problem_has_its_answer_as_its_one_solution(world):
    draw = random.Random(0)
    for family in list(world.FAMILIES) * 40:
        problem = world.make_problem(family, draw)
        assert solutions(problem["question"]) == [problem["answer"]]


@pytest.mark.parametrize(
    ("equation", "verdict"), [("5*3+4=19", "right"), ("6*3+4=19", "too high"), ("(1-4)*2=3", "too low")]
)
def test_the_tool_compares_the_sides(world, equation, verdict):
    assert asyncio.run(world.check(equation)) == verdict


@pytest.mark.parametrize("equation", ["x+1=2", "(1+2=3", "1+2)=3", "9**9**9=1", "1+1", "exit()=1", "01+1=2"])
def test_the_tool_fails_on_all_that_is_no_equation_of_numbers(world, equation):
    with pytest.raises(ToolFailure):
        asyncio.run(world.check(equation))


def test_the_teachers_differ_as_the_questions_need(world):
    draw, seen = random.Random(0), {name: Counter() for name in world.TEACHERS}
    for problem in (world.make_problem(family, draw) for family in list(world.FAMILIES) * 1000):
        for name, teacher in world.TEACHERS.items():
            turns = teacher(problem, draw)
            results = [turn["content"] for turn in turns if turn["role"] == "tool"]
            calls = [call["function"]["arguments"] for turn in turns for call in turn.get("tool_calls", [])]
            assert results == [world.compare_sides(call["equation"]) for call in calls]  # none is made up
            is_right = turns[-1]["content"] == f"\\boxed{{{problem['answer']}}}"
            thinks = "<think>" in turns[0]["content"]
            seen[name].update(calls=len(calls), right=is_right, thinks=thinks, recovers=is_right and "error" in results)
    assert (seen["stitched"]["calls"], seen["stitched"]["recovers"]) == (3000, 0) and seen["real"]["recovers"] > 0
    assert [seen[name]["thinks"] for name in ("reactive", "deliberate", "stitched")] == [0, 3000, 3000]
    assert all(abs(own["right"] / 3000 - 0.5) < 0.03 for own in seen.values())  # three standard deviations
    assert seen["reactive"]["calls"] > seen["deliberate"]["calls"]


def test_no_test_problem_is_ever_trained_on(lab, world):
    test = [row["question"] for row in read_jsonl("runs/lab/data/test.jsonl")]
    met = {row["question"] for row in read_jsonl("runs/lab/data/train.jsonl")}
    for name in world.TEACHERS:
        met |= {row["messages"][0]["content"] for row in read_jsonl(f"runs/lab/data/{name}.jsonl")}
    assert len(set(test)) == len(test) >= 256 and met.isdisjoint(test)


def test_a_prompt_of_few_long_tokens_fits_a_small_limit(lab, world):
    protocol = read_model("runs/lab/untrained", [schema_of(world.check)]).protocol
    messages = [{"role": "user", "content": "x*3+4=19"}]
    assert protocol.prompt(messages, limit=16) == protocol.prompt(messages) and protocol.prompt_fits(messages, 16)


@pytest.mark.long
def test_a_rebuild_follows_the_world_and_loses_no_edit_to_the_data(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples/lab")
    build = importlib.import_module("build")
    train, test = tmp_path / "data/train.jsonl", tmp_path / "data/test.jsonl"

    def build_with(held_out):
        build.main(build.BuildConfig(str(tmp_path), conversations=5, problems=2, held_out=held_out))

    build_with(2)
    train.write_text("mine")
    test.write_text("mine too")
    build_with(2)
    assert "built already" in capsys.readouterr().out
    build_with(3)
    assert train.read_text() == "mine" and len(read_jsonl(test)) == 9
    assert [path.read_text() for path in tmp_path.glob("data/test.jsonl.*")] == ["mine too"]


def test_the_random_reward_does_not_know_the_answer():
    reward = load_function("examples/lab/controls.py:random_reward", "")
    problems = [Problem("", index, "custom", "", [], 5) for index in range(1000)]
    for answer in (5, 6):
        grades = [reward(problem, f"\\boxed{{{answer}}}") for problem in problems]
        assert {grade.correct for grade in grades} == {answer == 5}
        assert abs(sum(grade.score for grade in grades)) < 100  # three standard deviations


def test_the_unmasked_control_trains_on_all_that_follows_the_prompt(lab, tmp_path):
    keys = ["advantage.function=examples/lab/controls.py:train_on_tool_output", "loss.max_logprob_gap=100"]
    train_rl.main(parse(RlConfig, [*lab, *keys, "steps=1", "batch.stored_groups=16", f"out={tmp_path}"]))
    [step], rows = read_jsonl(tmp_path / "metrics.jsonl"), read_jsonl(tmp_path / "trajectories/step_000001.jsonl")
    assert step["trained_tokens"] > 1.1 * step["generated_tokens"]
    assert all(row["mask"] == [place >= row["prompt_tokens"] for place in range(len(row["ids"]))] for row in rows)


@pytest.mark.parametrize("name", QUESTIONS)
def test_each_question_is_a_valid_sweep_and_is_on_the_findings_page(name):
    config = parse(sweep.SweepConfig, [f"configs/lab/{name}.yaml"])
    jobs = [seeds[0][0].config for seeds in sweep.plan(replace(config, seeds=[0])).values()]
    assert len({json.dumps(settings_of(job) | {"out": ""}) for job in jobs}) == len(jobs) > 1
    assert len(config.seeds) >= 5 and {job.if_changed for job in jobs} == {"redo"}
    assert f"| `{name}`" in (ROOT / "docs/lab.md").read_text()


@pytest.fixture
def findings(tmp_path):
    """findings.py, with a copy of the page and its figures in `tmp_path`."""
    for name in ("lab.md", "lab_findings.json"):
        shutil.copy(ROOT / "docs" / name, tmp_path)
    return sys.modules[load_function(f"{ROOT}/examples/lab/findings.py:main", "").__module__]


def test_the_findings_page_shows_the_stored_figures(findings, tmp_path):
    findings.main(findings.FindingsConfig([], str(tmp_path)))
    assert (tmp_path / "lab.md").read_text() == (ROOT / "docs/lab.md").read_text()


@pytest.mark.parametrize(("gain", "verdict"), [(0.02, "within noise"), (0.2, "**real is higher**")])
def test_a_finding_is_corrected_for_all_questions(findings, tmp_path, monkeypatch, gain, verdict):
    measure, noise = "validation/test/avg@4", [-0.01, -0.01, 0, 0.01, 0.01]
    scores = {"stitched": [0.5] * 5, "real": [0.5 + gain + error for error in noise]}
    results = {name: {seed: {measure: Measured(x)} for seed, x in enumerate(own)} for name, own in scores.items()}
    rows = compare(results, True, measure)
    assert not rows[1]["difference"]["within_noise"]  # by itself, each gain passes
    (tmp_path / "results.json").write_text(json.dumps({"rows": rows}))
    monkeypatch.setattr(findings, "ask", lambda name: tmp_path)

    findings.main(findings.FindingsConfig(["stitched"], str(tmp_path)))
    page = (tmp_path / "lab.md").read_text()
    # The margin is Student's 2.776 times 0.01 over the root of 5.
    assert f"| stitched 50.0%, real {0.5 + gain:.1%} | {gain:+.1%} ± 1.2% | {verdict} |" in page
    assert "**masked is higher**" in page and page.endswith((ROOT / "docs/lab.md").read_text()[-200:])


@pytest.mark.parametrize(("keys", "kept"), [([], ["sft"]), (["keep_checkpoints=true"], ["rl", "sft"])])
def test_the_demo_writes_where_it_is_told_and_removes_only_checkpoints_that_it_has_just_made(
    tmp_path, monkeypatch, keys, kept
):
    def run_script(command, arguments):
        if command in ("sft", "rl"):
            config = parse(JOBS[command], arguments)
            assert config.engine == "auto" and config.if_changed == "redo"
            assert command == "sft" or config.sandbox.unguarded
            Path(config.out, "checkpoints/step_000001").mkdir(parents=True, exist_ok=True)
        return int(any(argument.endswith("eval_rl") for argument in arguments))

    monkeypatch.chdir(tmp_path)
    Path("runs/demo/sft/checkpoints/step_000001").mkdir(parents=True)  # from an earlier day
    monkeypatch.setattr(demo, "run_script", run_script)
    monkeypatch.setattr(demo, "has_ended", lambda out: True)
    monkeypatch.setattr(demo, "remove_checkpoints", lambda out: shutil.rmtree(out / "checkpoints", ignore_errors=True))
    with pytest.raises(SystemExit):
        demo.main(parse(demo.DemoConfig, ["task=lab", "out=runs/demo", "engine=auto", "sandbox.unguarded=true", *keys]))
    assert sorted(path.parent.name for path in tmp_path.glob("runs/demo/*/checkpoints")) == kept


def test_the_notebook_runs_and_its_agent_learns(lab):
    import nbformat
    from nbclient import NotebookClient

    notebook = nbformat.read(ROOT / "examples/lab/lab.ipynb", as_version=4)
    NotebookClient(notebook, timeout=900, resources={"metadata": {"path": str(Path.cwd())}}).execute()
    shown = {kind for cell in notebook.cells for output in cell.get("outputs", []) for kind in output.get("data", {})}
    assert {"image/png", "image/svg+xml", "text/markdown"} <= shown
    before, after = (read_summary(Path("runs/lab", run))["test"] for run in ("eval_sft", "notebook/eval"))
    assert 0.25 < before["avg@4"] < 0.45 and after["avg@4"] > before["avg@4"] + 0.1


@pytest.mark.long
def test_the_real_task_runs_to_its_end_on_a_tiny_model(models, tmp_path):
    pytest.importorskip("reasoning_gym")
    own = tmp_path / "configs/real"  # a file in the working folder comes before the shipped one
    own.mkdir(parents=True)
    task = yaml.safe_load((ROOT / "configs/real/task.yaml").read_text())
    task |= {"model": str(models()), "limit": 8, "rollout": {"max_response_tokens": 8}, "engine": "torch"}
    (own / "task.yaml").write_text(yaml.safe_dump(task))
    printed = run(sys.executable, ROOT / "demo.py", "task=real", "seed=3", "out=mine", cwd=tmp_path).stdout

    assert len(read_jsonl(tmp_path / "mine/rl/metrics.jsonl")) == 20
    for name in ("eval_start", "eval_rl"):
        lenient, marked = (read_jsonl(tmp_path / f"mine/{name}{end}/trajectories.jsonl") for end in ("", "_marked"))
        assert [row["messages"] for row in lenient] == [row["messages"] for row in marked]
        configs = [parse(JOBS["eval"], [str(tmp_path / f"mine/{name}{end}/config.yaml")]) for end in ("", "_marked")]
        assert [(config.grader.last_number, config.seed) for config in configs] == [(True, 3), (False, 3)]
    assert printed.count("| test avg@1") == 4  # two comparisons of two runs
    train, test = (read_jsonl(tmp_path / f"runs/real/data/{name}.jsonl") for name in ("train", "test"))
    assert len(test) == 300 and not {row["question"] for row in train} & {row["question"] for row in test}


def test_the_gsm8k_recipe_keeps_its_cold_start_out_of_the_test(public_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tora = public_data / "sft/tora_code_34b_gsm8k_sample.jsonl"
    gsm8k.main(str(tora), str(public_data / "math/gsm8k_train.jsonl"), str(public_data / "math/gsm8k_test.jsonl"))
    prompts = "\n".join(row["messages"][0]["content"] for row in read_jsonl("runs/gsm8k/data/sft.jsonl"))
    test = read_jsonl("runs/gsm8k/data/test.jsonl")
    assert len(test) == 1319 - 100 and not [row for row in test if row["question"] in prompts]
    wrong = [row["question"] for row in read_jsonl(tora) if row["pred"] != [row["gt"].replace(",", "")]]
    assert wrong and not [question for question in wrong if question in prompts]
    replies = [row["messages"][1]["content"] for row in read_jsonl("runs/gsm8k/data/sft.jsonl")]
    assert all("```output" in reply and '"""' not in reply for reply in replies)
    with pytest.raises(SystemExit, match=r"no file trian\.jsonl"):
        gsm8k.main(str(tora), "trian.jsonl", str(tora))
    recipe = parse(sweep.SweepConfig, ["configs/real/gsm8k.yaml"])
    models = [seeds[0][0].config.model for seeds in sweep.plan(recipe).values()]
    assert models == ["ibm-granite/granite-4.0-350m", "runs/gsm8k/sft/model"]
