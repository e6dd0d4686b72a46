"""One set of checks for both engines, against transformers. `make test-vllm` runs them on a real vLLM."""

import asyncio
import math
import random
import shutil
from collections import Counter
from dataclasses import replace

import pytest
import torch
from helpers import SCHEMAS, VOCABULARY, plain_logprobs, plain_model
from test_policy import FAMILIES
from transformers import GenerationConfig

from nanoagentrl import engines
from nanoagentrl.config import RlConfig, RolloutConfig, VllmConfig
from nanoagentrl.engines import Completion, Request, cached_attention, start_engine
from nanoagentrl.engines.torch_engine import TorchEngine, sample
from nanoagentrl.errors import UserError
from nanoagentrl.policy import cpu_kernels
from nanoagentrl.policy.models import read_model

PROMPT = list(range(10, 310))  # longer than two of vLLM's cache blocks


def started(name, folder, training=True, precision="float32"):
    config = RlConfig(engine=name, rollout=RolloutConfig(max_prompt_tokens=512, max_response_tokens=512))
    config = replace(config, vllm=VllmConfig(memory_share=0.2, eager=True))
    return start_engine(config, read_model(folder, SCHEMAS, precision), training)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((name, tied), id=f"{name}-{'tied' if tied else 'untied'}", marks=marks)
        for name, marks in (("torch", ()), ("vllm", pytest.mark.vllm))
        for tied in (True, False)
    ],
)
def engine_and_folder(request, models, tmp_path_factory):
    name, tied = request.param
    folder = shutil.copytree(models(tie_word_embeddings=tied), tmp_path_factory.mktemp("engine") / "model")
    # Trap 16: none of the checkpoint's own sampling defaults may apply.
    GenerationConfig(do_sample=True, repetition_penalty=1.5, top_k=3, temperature=0.2).save_pretrained(folder)
    return started(name, str(folder)), str(folder)


@pytest.fixture
def ready(engine_and_folder):
    engine, folder = engine_and_folder
    model = plain_model(folder)
    sync(engine, model)
    return engine, model


def sync(engine, model):
    engine.sleep()
    engine.load_weights(iter(model.state_dict().items()))
    engine.wake()


def generate(engine, *requests):
    async def together():
        return await asyncio.gather(*map(engine.generate, requests))

    return asyncio.run(together())


def gap(model, request, completion):
    expected = plain_logprobs(model, request.ids + completion.ids, request.temperature)[0][-len(completion.ids) :]
    return (expected - torch.tensor(completion.logprobs)).abs().max().item()


def test_logprobs_match_while_requests_come_and_go(ready):
    engine, model = ready

    async def episode(number):
        draw, worst = random.Random(number), 0.0
        ids = PROMPT[: draw.choice([1, 20, 140])] + [VOCABULARY - 1] * (number % 3)
        for turn in range(3):
            await asyncio.sleep(draw.random() / 50)
            request = Request(ids, draw.randint(1, 60), [], draw.choice([0.6, 1.0, 1.5]), seed=number + turn)
            completion = await engine.generate(request)
            assert len(completion.ids) == request.max_tokens and not completion.stopped
            worst = max(worst, gap(model, request, completion))
            ids = ids + completion.ids + [draw.randrange(300) for _ in range(draw.randint(0, 9))]
        return worst

    async def together():
        return await asyncio.gather(*map(episode, range(10)))

    assert max(asyncio.run(together())) < 2e-4


def test_new_weights_reach_the_head_and_clear_the_cache(ready):
    engine, model = ready
    request = Request(PROMPT, 8, [])
    for asleep in (True, False, True):
        (before,) = generate(engine, request)
        for parameter in model.parameters():
            parameter.data += 0.05 * torch.randn_like(parameter)
        assert gap(model, request, before) > 0.1
        sync(engine, model) if asleep else engine.load_weights(iter(model.state_dict().items()))
        (after,) = generate(engine, request)
        assert after.cached_tokens == 0 and gap(model, request, after) < 2e-4


def test_nothing_follows_a_stop_token_and_greedy_is_greedy(ready):
    engine, model = ready
    ids = list(PROMPT)
    for _ in range(6):
        ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
    greedy = ids[len(PROMPT) :]
    end = greedy.index(greedy[3]) + 1
    free, stopped, just = generate(
        engine,
        Request(PROMPT, 6, [], 0.0),
        Request(PROMPT, 6, [greedy[3]], 0.0),
        Request(PROMPT, end, [greedy[3]], 0.0),
    )
    assert (free.ids, free.stopped) == (greedy, False)
    assert (stopped.ids, stopped.stopped) == (just.ids, just.stopped) == (greedy[:end], True)


def test_a_prefix_is_reused_across_a_group_and_across_turns(ready):
    engine, _ = ready
    group = generate(engine, *(Request(PROMPT, 100, [], seed=seed) for seed in range(4)))
    assert sorted(completion.cached_tokens for completion in group)[1] >= 256
    (later,) = generate(engine, Request(PROMPT + group[0].ids + [1, 2, 3], 1, []))
    assert later.cached_tokens >= 384


def test_a_seed_decides_the_sample_whoever_else_is_in_the_batch(ready):
    engine, _ = ready
    requests = [Request(PROMPT[:20], 12, [], seed=seed) for seed in range(4)]
    together = [completion.ids for completion in generate(engine, *requests)]
    assert len({tuple(ids) for ids in together}) == 4
    assert generate(engine, requests[2])[0].ids == together[2]


def test_a_cancelled_request_keeps_its_tokens_and_can_go_on(ready):
    engine, model = ready
    request, completion = Request(PROMPT, 30, []), Completion()

    async def abandon():
        task = asyncio.create_task(engine.generate(request, completion))
        while len(completion.ids) < 5:
            await asyncio.sleep(0)
        task.cancel()

    asyncio.run(abandon())
    begun = list(completion.ids)
    sync(engine, model)
    asyncio.run(engine.generate(request, completion))
    assert len(begun) < len(completion.ids) == 30 and completion.ids[: len(begun)] == begun
    assert gap(model, request, completion) < 2e-4


def test_a_request_stops_when_its_own_test_says_so(ready):
    engine, _ = ready
    (free,) = generate(engine, Request(PROMPT, 12, []))
    stopped, other = generate(
        engine, Request(PROMPT, 12, [], stop_when=lambda ids: ids[-2:] == free.ids[4:6]), Request(PROMPT, 12, [])
    )
    assert (stopped.ids, stopped.stopped, other.ids) == (free.ids[:6], True, free.ids)


def test_the_highest_logprobs_are_reported_where_asked_for(ready):
    engine, model = ready
    asked, other = generate(engine, Request(PROMPT, 6, [], 0.7, top_logprobs=10), Request(PROMPT, 6, []))
    logits = model(torch.tensor([PROMPT + asked.ids])).logits[0, -7:-1] / 0.7
    assert torch.allclose(torch.tensor(asked.top_logprobs), logits.log_softmax(-1).topk(10).values, atol=2e-4)
    assert other.top_logprobs == []


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {}),
        ("qwen2", {}),
        ("gemma2", {"sliding_window": 4}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
        ("mamba", {}),
    ],
)
def test_the_torch_engine_on_other_families(models, monkeypatch, family, changes):
    monkeypatch.setattr(cpu_kernels, "_SMALLEST_WEIGHT", 0)
    folder = models(family, **changes)
    requests = [Request(PROMPT[: 5 * length], length, [], seed=length) for length in (9, 3, 6)]
    completions = generate(started("torch", folder, training=False), *requests)
    assert max(gap(plain_model(folder), *pair) for pair in zip(requests, completions, strict=True)) < 1e-3


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "qwen3_moe"])
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.long
def test_the_cpus_shortcuts_change_no_logprob_and_follow_a_sync(models, monkeypatch, family, tied):
    monkeypatch.setattr(cpu_kernels, "_SMALLEST_WEIGHT", 0)
    monkeypatch.setattr(cached_attention, "_WORTH_SHARING", 0)
    folder = models(family, **FAMILIES[family] | {"tie_word_embeddings": tied})
    engine, model = started("torch", folder, training=False), plain_model(folder)
    requests = [Request(PROMPT[:40] + PROMPT[:n], 12 - n, [], seed=n) for n in range(5)] + [Request([7], 3, [])]
    for _ in range(2):
        assert max(gap(model, *pair) for pair in zip(requests, generate(engine, *requests), strict=True)) < 2e-4
        for parameter in model.parameters():
            parameter.data += 0.05 * torch.randn_like(parameter)
        sync(engine, model)


@pytest.mark.parametrize("tied", [True, False])
def test_a_large_float32_model_is_decoded_from_the_policys_own_weights(models, monkeypatch, tied):
    monkeypatch.setattr(cpu_kernels, "_SMALLEST_WEIGHT", 0)
    monkeypatch.setattr(cpu_kernels, "_LARGE_WIDTH", 0)
    folder = models("qwen3_moe", **FAMILIES["qwen3_moe"] | {"tie_word_embeddings": tied})
    engine, model = started("torch", folder), plain_model(folder)
    sync(engine, model)
    for parameter in model.parameters():  # an engine that had made a copy would not see this
        parameter.data += 0.05 * torch.randn_like(parameter)
    request = Request(PROMPT, 8, [])
    assert gap(model, request, *generate(engine, request)) < 2e-4


@pytest.mark.parametrize("seed", range(4))
def test_requests_share_a_row_while_they_agree_and_sample_as_they_would_alone(models, monkeypatch, seed):
    engine, draw, rows = started("torch", models(), training=False), random.Random(seed), []
    engine._model.lm_head.register_forward_hook(lambda head, inputs, logits: rows.append(logits.shape[-2]))
    # What the engine leaves unwritten must not matter. Long requests make the cache grow under way.
    monkeypatch.setattr(torch, "empty", lambda *shape, **options: torch.zeros(*shape, **options) + math.nan)
    # Two tokens to choose from, so that requests stay together for a while. Any of them may end first.
    requests = [
        Request(PROMPT[:20], draw.choice([1, 2, 5, 140]), [], draw.choice([0.5, 1.0]), top_k=2, seed=draw.random())
        for _ in range(10)
    ]
    together = generate(engine, *requests)
    distinct = [{tuple(c.ids[:step]) for c in together if len(c.ids) > step} for step in range(len(rows))]
    assert rows == list(map(len, distinct)) and rows[0] == 1
    for request, completion in zip(requests, together, strict=True):
        (alone,) = generate(engine, request)
        assert completion.ids == alone.ids and completion.logprobs == pytest.approx(alone.logprobs, abs=2e-4)


@pytest.mark.parametrize("most_tokens", [1, 480])
def test_a_full_cache_makes_requests_wait_and_changes_no_sample(models, monkeypatch, most_tokens):
    engine, sizes = started("torch", models(), training=False), []
    requests = [Request(PROMPT[: 5 + n], 140 if n < 3 else 9, [], seed=n, priority=n) for n in range(5)]
    free = generate(engine, *requests)
    sync(engine, plain_model(models()))
    engine._most_tokens = most_tokens
    engine._model.lm_head.register_forward_hook(lambda *_: sizes.append(engine._cache.shape[2::2]))
    for bound, expected in zip(generate(engine, *requests), free, strict=True):
        assert bound.ids == expected.ids and bound.logprobs == pytest.approx(expected.logprobs, abs=2e-4)
    assert all(rows == 1 or rows * tokens <= most_tokens for rows, tokens in sizes)
    assert engine.preemptions == (2 if most_tokens > 1 else 0)


@pytest.mark.parametrize("top_p", [0.01, 0.6, 0.95, 0.999])
def test_top_p_keeps_what_sorting_every_token_would(top_p):
    logits = 3 * torch.randn(50, 2000, generator=torch.Generator().manual_seed(0))
    draws = [row / 50 for row in range(50)]
    quick, plain = (sample(logits, [Request([], 1, [], top_p=top_p, top_k=k)] * 50, draws) for k in (None, 2000))
    assert [new.ids for new in quick] == [new.ids for new in plain]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        ({"top_p": 0.6}, [0, 4 / 7, 0, 3 / 7]),
        ({"top_k": 3}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"temperature": 0.0}, [0, 1, 0, 0]),
    ],
)
def test_sampling_follows_the_distribution(options, expected):
    logits = torch.tensor([[0.1, 0.4, 0.2, 0.3]] * 1000).log()
    sampled = sample(logits, [Request([], 1, [], **options)] * 1000, [i / 1000 for i in range(1000)])
    tokens, logprobs = [new.ids[0] for new in sampled], [new.logprobs[0] for new in sampled]
    assert [Counter(tokens)[token] / 1000 for token in range(4)] == pytest.approx(expected, abs=0.002)
    assert logprobs == pytest.approx([math.log(expected[token]) for token in tokens], abs=1e-5)


def test_without_vllm_auto_takes_torch_and_says_so(models, monkeypatch, capsys):
    monkeypatch.setattr(engines, "find_spec", lambda name: None)
    assert isinstance(started("auto", models()), TorchEngine)
    assert "Engine: torch (vLLM is not installed)" in capsys.readouterr().err
    with pytest.raises(UserError, match="engine=torch"):
        started("vllm", models())
