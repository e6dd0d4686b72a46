"""Two real processes under the real launchers, against one."""

import json
import os
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, free_port, in_bfloat16, plain_model, read_jsonl, relative_error, run, tiny_rl_keys, torchrun
from one_update import SETTINGS, update_with

import eval as eval_script
import train_rl
import train_sft
from nanoagentrl.config import EvalConfig, RlConfig, SftConfig
from nanoagentrl.support.options import parse


def accelerate():
    address = ["--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"]
    return [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2", *address]


def two_nodes(*arguments):
    port = free_port()
    nodes = [
        subprocess.Popen(
            [*torchrun("--nnodes=2", f"--node-rank={node}", "--nproc-per-node=1", port=port), *arguments],
            cwd=ROOT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for node in range(2)
    ]
    try:
        return [(node.communicate(timeout=300)[0], node.returncode) for node in nodes]
    finally:
        for node in nodes:
            node.terminate()


def weights(out):
    return plain_model(out / "model").state_dict()


@pytest.fixture(scope="module")
def model(models, tmp_path_factory):
    return in_bfloat16(models(), tmp_path_factory.mktemp("ranks") / "model")


@pytest.fixture(scope="module")
def on_two_ranks(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("ranks") / "results.pt"
    run(*torchrun("--nproc-per-node=2"), "tests/one_update.py", model, path, env=os.environ | {"PYTHONPATH": ROOT})
    return torch.load(path)


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.long
def test_two_ranks_update_as_one_does(on_two_ranks, model, name):
    one, two = update_with(model, SETTINGS[name]), on_two_ranks[name]
    rounding = 0.05 if "bfloat16" in name else 1e-4
    assert len(two["gradients"]) == 3
    for ours, theirs in zip(two["gradients"], one["gradients"], strict=True):
        assert relative_error(ours, theirs) < rounding
    for work in ("packed_tokens", "predictions"):  # a prefix is shared within a rank only
        assert two["metrics"].pop(work) >= one["metrics"].pop(work)
    assert two["metrics"] == pytest.approx(one["metrics"], rel=rounding, abs=rounding / 10)
    assert torch.equal(two["weights"]["lm_head.weight"], two["weights"]["model.embed_tokens.weight"])
    if "bfloat16" not in name:
        start = plain_model(model).state_dict()
        moved = [{key: result["weights"][key] - start[key] for key in start} for result in (two, one)]
        assert relative_error(*moved) < 0.002


@pytest.mark.parametrize(
    ("engine", "extra"),
    [
        ("torch", []),
        pytest.param("torch", ["policy.lora_rank=4", "policy.offload=true", "loss.kl=0.1"], marks=pytest.mark.slow),
        pytest.param("vllm", [], marks=pytest.mark.vllm),
        pytest.param("vllm", ["policy.lora_rank=4", "batch.problems=1", "batch.updates=1"], marks=pytest.mark.vllm),
    ],
)
@pytest.mark.long
def test_rl_on_two_ranks_resumes_on_one_and_ends_where_one_rank_does(models, tmp_path, engine, extra):
    keys = [*tiny_rl_keys(models(), tmp_path), "batch.problems=3", f"engine={engine}", *extra]
    keys += [f"validation.data={tmp_path / 'problems.jsonl'}"]
    result = run(*accelerate(), "train_rl.py", *keys, "steps=3", f"out={tmp_path / 'two'}")
    assert "Traceback" not in result.stdout + result.stderr and "Failed to load" not in result.stdout + result.stderr
    for name in ("two", "one"):
        train_rl.main(parse(RlConfig, [*keys, "steps=4", f"out={tmp_path / name}"]))
    two, one = (read_jsonl(tmp_path / name / "metrics.jsonl") for name in ("two", "one"))
    assert [row["reward"] for row in two] == [row["reward"] for row in one]
    assert max(row["logprob_gap"] for row in two) < 1e-4 and "validation/problems/avg@1" in two[2]
    assert relative_error(weights(tmp_path / "two"), weights(tmp_path / "one")) < 1e-4


@pytest.mark.slow
def test_partial_rollouts_and_refills_on_two_ranks_resume_on_one(models, tmp_path):
    keys = [*tiny_rl_keys(models(), tmp_path), "collect.spare_groups=3", "collect.max_refills=1", f"out={tmp_path}/run"]
    run(*accelerate(), "train_rl.py", *keys, "rollout.max_in_flight=10", "steps=3")
    train_rl.main(parse(RlConfig, [*keys, "steps=4"]))
    rows = read_jsonl(tmp_path / "run/metrics.jsonl")
    assert rows[3]["stale_tokens"] > 0 and rows[0]["passed_over_groups"] > 0
    assert max(row["logprob_gap"] for row in rows) < 1e-4


@pytest.mark.long
def test_with_spare_groups_no_sample_is_lost_or_trained_twice_across_ranks_and_a_resume(models, tmp_path):
    keys = [*tiny_rl_keys(models(), tmp_path), "data=demo:train", "limit=40", "rollout.max_prompt_tokens=1024"]
    keys += ["collect.spare_groups=3", "rollout.max_in_flight=3", f"out={tmp_path}/run"]
    run(*torchrun("--nproc-per-node=2"), "train_rl.py", *keys, "steps=3")
    train_rl.main(parse(RlConfig, [*keys, "steps=5"]))
    rows = [row for path in (tmp_path / "run/trajectories").iterdir() for row in read_jsonl(path)]
    backlog = json.loads((tmp_path / "run/checkpoints/step_000005/checkpoint.json").read_text())["backlog"]
    left = [(group["index"], t["sample"]) for group in backlog["groups"] for t in group["trajectories"]]
    seen = [(row["index"], row["sample"]) for row in rows] + left
    assert len(rows) == 5 * 4 * 4 and len(seen) == len(set(seen)) == 4 * backlog["drawn"] == 4 * (5 * 4 + 3)
    metrics = read_jsonl(tmp_path / "run/metrics.jsonl")
    assert metrics[3]["stale_tokens"] > 0 and max(row["logprob_gap"] for row in metrics) < 1e-4


@pytest.mark.long
def test_sft_on_two_nodes(models, tmp_path):
    keys = [f"model={models()}", "data=demo:sft", "limit=8", "batch.size=3", "optimizer.lr=0.001", "policy.lora_rank=4"]
    for output, status in two_nodes("train_sft.py", *keys, f"out={tmp_path / 'two'}"):
        assert status == 0, output
    train_sft.main(parse(SftConfig, [*keys, f"out={tmp_path / 'one'}"]))
    assert relative_error(weights(tmp_path / "two"), weights(tmp_path / "one")) < 1e-5
    assert (tmp_path / "two/adapter/adapter_model.safetensors").exists()


@pytest.mark.long
def test_a_failure_on_one_node_ends_the_other_with_its_error(models, tmp_path):
    keys = [*tiny_rl_keys(models(), tmp_path), f"grader.function={ROOT}/tests/plugins.py:fail_on_rank_one"]
    for output, status in two_nodes("train_rl.py", *keys, f"out={tmp_path / 'run'}"):
        assert status != 0 and "the reward of rank one broke" in output


@pytest.mark.parametrize("engine", ["torch", pytest.param("vllm", marks=pytest.mark.vllm)])
@pytest.mark.long
def test_sharded_evaluation_gives_the_same_files(models, tmp_path, engine):
    keys = [
        f"model={models()}",
        "data=demo:test",
        "limit=3",
        "n=2",
        "rollout.max_response_tokens=8",
        f"engine={engine}",
    ]
    run(*torchrun("--nproc-per-node=2"), "eval.py", *keys, f"out={tmp_path / 'two'}")
    eval_script.main(parse(EvalConfig, [*keys, f"out={tmp_path / 'one'}"]))
    for name in ("trajectories.jsonl", "summary.json"):
        assert (tmp_path / "two" / name).read_text() == (tmp_path / "one" / name).read_text()
    assert not list(tmp_path.glob("two/*rank*"))


@pytest.mark.vllm
def test_tensor_parallel_evaluation_from_one_driver(models, tmp_path):
    keys = [f"model={models()}", "data=demo:test", "limit=2", "rollout.max_response_tokens=8", "rollout.temperature=0"]
    run(sys.executable, "eval.py", *keys, "engine=vllm", "vllm.tensor_parallel=2", f"out={tmp_path / 'two'}")
    eval_script.main(parse(EvalConfig, [*keys, "engine=torch", f"out={tmp_path / 'one'}"]))
    assert read_jsonl(tmp_path / "two/trajectories.jsonl") == read_jsonl(tmp_path / "one/trajectories.jsonl")


@pytest.mark.slow
@pytest.mark.parametrize("check", ["null", "preflight"])
def test_rl_on_two_nodes(models, tmp_path, check):
    keys = [*tiny_rl_keys(models(), tmp_path), "steps=1", f"check={check}", f"out={tmp_path / 'run'}"]
    (output, first), (_, second) = two_nodes("train_rl.py", *keys)
    assert first == second == 0 and ("Preflight passed" if check == "preflight" else "step 1/1") in output
