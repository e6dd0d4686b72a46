"""Each family's fast path against transformers on one sequence at a time, and today's families from end to end."""

import asyncio
import random
from functools import cache

import pytest
import torch
from families import RECURRENT, TEXT_MODELS, TODAY, WRAPPERS, save_family
from helpers import (
    gradients,
    in_bfloat16,
    load_policy,
    plain_logprobs,
    plain_model,
    random_groups,
    read_jsonl,
    relative_error,
    run,
    tiny_rl_keys,
    torchrun,
    trained,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from templates import tokenizer_for
from test_engines import PROMPT, gap, generate, started, sync
from test_policy import CPU, perturb
from test_saving import IDS, distance, engine_gap, logprobs_of, sft_keys
from transformers import AutoModelForCausalLM, AutoTokenizer

import eval as evaluation
import train_rl
import train_sft
from nanoagentrl.config import EvalConfig, RlConfig, SftConfig
from nanoagentrl.engines import Request
from nanoagentrl.policy import padding
from nanoagentrl.support.options import parse
from nanoagentrl.trajectory import Trajectory

_QUICK = {*TODAY, "mamba", "lfm2", "gemma2", "glm4_moe_lite"}
EVERY = [pytest.param(name, marks=() if name in _QUICK else pytest.mark.slow) for name in [*TEXT_MODELS, *WRAPPERS]]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return cache(lambda family, **changes: save_family(tmp_path_factory.mktemp(family), family, **changes))


def test_every_family_that_is_padded_is_tested_here():
    assert set(TEXT_MODELS) & RECURRENT == padding._CONTINUING | padding._MAMBAS


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.integers(0, 10**6), st.integers(0, 400), st.integers(1, 5), st.booleans())
def test_padded_packs_hold_every_trajectory_once_with_little_padding(seed, budget, ranks, with_stems):
    trajectories = random_groups(seed, longest=40)
    shares = [padding.make_padded_packs(trajectories, budget, CPU, rank, ranks, with_stems) for rank in range(ranks)]
    packs = [pack for share in shares for pack in share if pack.trajectories]
    assert len({len(share) for share in shares}) == 1  # under FSDP, every pass is a collective call
    assert sorted(id(t) for pack in packs for t in pack.trajectories) == sorted(map(id, trajectories))
    for pack in packs:
        read = [max(place for place, is_trained in enumerate(t.mask) if is_trained) for t in pack.trajectories]
        assert len(pack.ids) <= min(budget, 1.5 * sum(read)) or pack.rows == 1
        assert with_stems or not pack.stem
        stem, rows = pack.ids[: pack.stem].tolist(), pack.ids[pack.stem :].view(pack.rows, -1).tolist()
        for row, length, t in zip(rows, read, pack.trajectories, strict=True):
            assert (stem + row)[:length] == t.ids[:length]


def rollouts_with_a_stem():
    """All begin alike, partly in tokens that are trained. One has no token of its own."""
    trajectories = [Trajectory(advantage=advantage) for advantage in (1.0, -0.5, 2.0, 0.7, -1.0)]
    for trajectory, own in zip(trajectories, (0, 3, 9, 14, 15), strict=True):
        trajectory.append(PROMPT[:62])
        trajectory.append(PROMPT[62:70] + PROMPT[100 + own : 100 + 2 * own], [0.0] * (8 + own))
    return trajectories


@pytest.mark.parametrize("family", EVERY)
@pytest.mark.long
def test_batches_give_the_logprobs_and_gradient_of_one_sequence_at_a_time(tiny, family):
    trajectories, plain = rollouts_with_a_stem(), plain_model(tiny(family))
    expected = {id(t): trained(plain_logprobs(plain, t.ids)[0], t) for t in trajectories}
    sum(t.advantage * expected[id(t)].sum() for t in trajectories).backward()
    for recomputed in (False, True):  # with a stem and without
        policy = load_policy(tiny(family), gradient_checkpointing=recomputed)
        (pack,) = policy.pack(trajectories)
        assert (pack.tree is None) == (family in RECURRENT)
        is_shared = family not in RECURRENT or not (recomputed or family in padding._MAMBAS)
        assert (len(pack.ids) < 200) == is_shared
        logprobs = policy.logprobs(pack)[0]
        for row, mask, t in zip(logprobs, pack.mask, pack.trajectories, strict=True):
            torch.testing.assert_close(row[mask], expected[id(t)], atol=2e-4, rtol=0)
        sum(t.advantage * row.sum() for row, t in zip(logprobs, pack.trajectories, strict=True)).backward()
        assert relative_error(gradients(policy.model), gradients(plain)) < 1e-4


@pytest.mark.parametrize("family", EVERY)
@pytest.mark.long
def test_episodes_that_come_and_go_sample_as_each_would_alone(tiny, family):
    engine, model, passes, turns = started("torch", tiny(family), training=False), plain_model(tiny(family)), [], []
    engine._model.get_output_embeddings().register_forward_hook(lambda *_: passes.append(1))

    async def episode(number):
        draw = random.Random(number)
        ids = PROMPT[: [1, 5, 20, 70][number % 4]]  # shorter and longer than a window, and than a recurrent chunk
        for turn in range(2):
            request = Request(ids, draw.randint(2, 14), [], top_k=draw.choice([None, 2]), seed=10 * number + turn)
            turns.append((request, completion := await engine.generate(request)))
            ids = ids + completion.ids + draw.choices(range(300), k=draw.choice([0, 1, 12]))

    async def together():
        await asyncio.gather(*map(episode, range(7)))

    asyncio.run(together())
    assert len(passes) < sum(len(completion.ids) for _, completion in turns) / 2
    for request, completion in turns:
        if request.top_k is None:
            assert gap(model, request, completion) < 2e-4
    for request, completion in turns[::3]:
        sync(engine, model)  # which empties the cache
        (alone,) = generate(engine, request)
        assert completion.ids == alone.ids and completion.logprobs == pytest.approx(alone.logprobs, abs=2e-4)


@pytest.mark.parametrize("family", ["qwen3_5", "lfm2"])
def test_a_padded_batch_reads_a_groups_prompt_once_and_then_only_what_is_new(tiny, family):
    engine, read = started("torch", tiny(family), training=False), []
    engine._model.get_input_embeddings().register_forward_hook(lambda _, ids, __: read.append(ids[0].numel()))
    requests = [Request(PROMPT, 5, [], seed=seed) for seed in range(4)]
    group = generate(engine, *requests)
    assert read[0] == 300 and max(read[1:]) == 4
    read.clear()
    (later,) = generate(engine, Request(PROMPT + group[2].ids + [1, 2, 3], 1, []))
    assert read == [4] and later.cached_tokens == 304
    sync(engine, plain_model(tiny(family)))
    assert generate(engine, requests[0])[0].cached_tokens == 0


def test_a_padded_batch_keeps_no_more_caches_than_it_had_rows(tiny):
    engine = started("torch", tiny("lfm2"), training=False)
    for length in range(1, 6):
        generate(engine, *(Request([first] * length, 3, []) for first in range(3)))
    assert len(engine._padded._kept) == 3


def test_a_family_with_attention_of_its_own_goes_one_sequence_at_a_time(tiny, capsys):
    folder = tiny("bloom")
    assert len(load_policy(folder).pack(random_groups(1))) == 12 and "plain path" in capsys.readouterr().err
    requests = [Request(PROMPT[: 5 * length], length, [], seed=length) for length in (9, 3, 6)]
    completions = generate(started("torch", folder, training=False), *requests)
    assert max(gap(plain_model(folder), *pair) for pair in zip(requests, completions, strict=True)) < 2e-4


@pytest.mark.parametrize("rank", [0, 4], ids=["full", "lora"])
@pytest.mark.parametrize("family", TODAY)
@pytest.mark.long
def test_sft_then_rl_then_evaluation(tmp_path, family, rank):
    """In the family's own chat template, with a tool on offer."""
    tokenizer, lora = tokenizer_for(TODAY[family]), f"policy.lora_rank={rank}"
    given, tool = save_family(tmp_path / "given", family, tokenizer), "tools.names=[code_interpreter]"
    train_sft.main(parse(SftConfig, [*sft_keys(given, tmp_path), tool, lora, f"out={tmp_path}/sft"]))
    keys = [*tiny_rl_keys(tmp_path / "sft/model", tmp_path), tool, "rollout.max_prompt_tokens=2048", "batch.problems=2"]
    train_rl.main(parse(RlConfig, [*keys, "steps=2", lora, f"out={tmp_path}/rl"]))
    steps = read_jsonl(tmp_path / "rl/metrics.jsonl")
    assert len(steps) == 2 and all(step["logprob_gap"] < 1e-4 and step["grad_norm"] > 0 for step in steps)

    keys = [key for key in keys if key.startswith(("data", "grader", "engine", "tools", "rollout"))]
    evaluation.main(parse(EvalConfig, [*keys, f"model={tmp_path}/rl/model", "n=1", f"out={tmp_path}/eval"]))
    assert len(read_jsonl(tmp_path / "eval/trajectories.jsonl")) == 7

    assert AutoTokenizer.from_pretrained(tmp_path / "rl/model").chat_template == tokenizer.chat_template
    before = plain_logprobs(plain_model(given), IDS)[0]
    for stage in ("sft", "rl"):
        model, loaded = AutoModelForCausalLM.from_pretrained(tmp_path / stage / "model", output_loading_info=True)
        assert not any(loaded.values()) and distance(before, model) > 0.01
        before = plain_logprobs(model, IDS)[0]


@pytest.mark.parametrize("rank", [0, 4], ids=["full", "lora"])
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe", "gemma4", "glm4_moe"])  # test_saving.py has the others
@pytest.mark.long
def test_the_saved_model_and_the_engine_equal_the_policy(tiny, tmp_path, family, rank):
    policy = load_policy(tiny(family), lora_rank=rank)
    perturb(policy.model, 0, 0.02)
    policy.save(tmp_path)
    ours, saved = logprobs_of(policy), plain_model(tmp_path / "model")
    assert distance(ours, plain_model(tiny(family))) > 0.01 and distance(ours, saved) < 2e-4
    assert engine_gap(started("torch", tiny(family)), policy, saved) < 2e-4


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4", "gpt_oss", "glm4_moe"])
@pytest.mark.long
def test_in_bfloat16_sampler_and_trainer_agree_to_its_rounding(tiny, tmp_path, family):
    model = in_bfloat16(tiny(family), tmp_path / "start")
    keys = [*tiny_rl_keys(model, tmp_path), "precision=bfloat16", "steps=1", f"out={tmp_path}/rl"]
    train_rl.main(parse(RlConfig, [*keys, "batch.problems=2"]))
    (step,) = read_jsonl(tmp_path / "rl/metrics.jsonl")
    assert step["logprob_gap"] < 0.1 and step["grad_norm"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5", "gemma4", "gpt_oss"])
def test_two_ranks_train_as_one_does(tiny, tmp_path, family):
    keys = [*sft_keys(tiny(family), tmp_path), "batch.size=3", "policy.gradient_checkpointing=true"]
    run(*torchrun("--nproc-per-node=2"), "train_sft.py", *keys, f"out={tmp_path / 'two'}")
    train_sft.main(parse(SftConfig, [*keys, f"out={tmp_path / 'one'}"]))
    one = plain_logprobs(plain_model(tmp_path / "one/model"), IDS)[0]
    assert distance(one, plain_model(tiny(family))) > 0.1 and distance(one, plain_model(tmp_path / "two/model")) < 5e-3


def for_vllm(tiny, family):
    """A model, a precision, and the largest gap that its rounding explains."""
    if family != "qwen3_5":
        return tiny(family, tie_word_embeddings=family != "gpt_oss"), "float32", 2e-4
    pytest.importorskip("torchvision", reason="vLLM's code for Qwen3.5 imports it")
    # The CPU build's recurrent layers take only bfloat16, and no small heads.
    return tiny(family, tie_word_embeddings=True, linear_key_head_dim=128, linear_value_head_dim=128), "bfloat16", 0.1


@pytest.mark.vllm
@pytest.mark.parametrize("family", ["llama", "glm4_moe", "gemma4", "gpt_oss", "qwen3_5"])  # and see test_saving.py
def test_vllm_gets_the_policy_at_every_sync(tiny, tmp_path, family):
    folder, precision, limit = for_vllm(tiny, family)
    engine = started("vllm", folder, precision=precision)
    for rank in (0, 4):
        policy = load_policy(folder, precision, lora_rank=rank)
        perturb(policy.model, rank, 0.02)
        policy.save(tmp_path)
        synced, stale = (engine_gap(engine, policy, plain_model(path)) for path in (tmp_path / "model", folder))
        assert synced < limit < stale


@pytest.mark.vllm
@pytest.mark.parametrize("family", ["gemma4", "qwen3_5"])
def test_vllm_evaluates_a_checkpoint_that_wraps_a_text_model(tiny, family):
    pytest.importorskip("torchvision", reason="vLLM's code for the wrapper imports it")
    (folder, precision, limit), request = for_vllm(tiny, family), Request(PROMPT, 6, [])
    (completion,) = generate(started("vllm", folder, training=False, precision=precision), request)
    assert gap(plain_model(folder), request, completion) < limit
