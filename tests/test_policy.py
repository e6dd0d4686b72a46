"""Packed training against transformers run on one trajectory at a time."""

import json
import math
from dataclasses import replace
from statistics import fmean, stdev

import pytest
import torch
from helpers import (
    SCHEMAS,
    GradientRecorder,
    gradients,
    load_policy,
    long_group,
    mini_batches_of,
    plain_logprobs,
    plain_model,
    random_groups,
    relative_error,
    trained,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from nanoagentrl.config import LossConfig, OptimizerConfig
from nanoagentrl.methods.aepo import weigh_by_entropy
from nanoagentrl.policy import attention, logprobs, packing
from nanoagentrl.policy.audit import Audit
from nanoagentrl.policy.optimizer import Optimizer
from nanoagentrl.policy.packing import make_packs
from nanoagentrl.policy.rounding import spread_out
from nanoagentrl.trajectory import Trajectory
from nanoagentrl.update import update
from train_sft import cross_entropy

CPU = torch.device("cpu")
FAMILIES = {
    "qwen3": {},
    "qwen2": {"tie_word_embeddings": False},
    "llama": {},
    "mistral": {"sliding_window": None},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "gemma2": {"sliding_window": 4, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 0.3},
    "granite": {"logits_scaling": 3.0},
    "cohere": {"logit_scale": 0.5},
    "lfm2": {"layer_types": ["conv", "full_attention"]},  # this one takes padded batches
    "gpt2": {},
}


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.integers(0, 10**6), st.integers(0, 200), st.integers(1, 5))
def test_packs_hold_every_trajectory_once_and_each_prefix_once(seed, budget, ranks):
    trajectories = random_groups(seed)
    shares = [make_packs(trajectories, budget, CPU, rank, ranks) for rank in range(ranks)]
    packs = [pack for share in shares for pack in share]
    assert len({len(share) for share in shares}) == 1  # under FSDP, every pass is a collective call
    assert sorted(id(t) for pack in packs for t in pack.trajectories) == sorted(map(id, trajectories))
    for pack in packs:
        assert len(pack.ids) <= budget or len(pack.trajectories) <= 1
        prefixes = {tuple(t.ids[:i]) for t in pack.trajectories for i in range(1, len(t.ids)) if any(t.mask[i:])}
        assert len(pack.ids) == (len(prefixes) or 2)  # an empty pack has two idle tokens
        for row, t in enumerate(pack.trajectories):
            targets = pack.targets[pack.predictions[row][pack.mask[row]]]
            assert targets.tolist() == trained(torch.tensor(t.ids[1:]), t).tolist()


def test_ranks_get_about_the_same_number_of_tokens():
    trajectories = random_groups(0, groups=16, samples=16, longest=300)
    loads = [sum(len(pack.ids) for pack in make_packs(trajectories, 4096, CPU, rank, 8)) for rank in range(8)]
    assert max(loads) < 1.1 * min(loads)


@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_and_entropy_match_transformers(models, family, monkeypatch):
    monkeypatch.setattr(attention, "_QUERY_CHUNK", 5)
    monkeypatch.setattr(packing, "_BLOCK_TOKENS", 20)  # so that there are both blocks and long trajectories
    monkeypatch.setattr(logprobs, "_LOGITS_AT_ONCE", 7 * 512)
    folder = models(family, **FAMILIES[family])
    policy, plain = load_policy(folder, temperature=0.6), plain_model(folder)
    packs = policy.pack(random_groups(1))
    assert len(packs) == 1 if family != "lfm2" else len(packs) < 6
    for pack in packs:
        actual = policy.logprobs(pack, entropy=True)
        for row, trajectory in enumerate(pack.trajectories):
            for ours, theirs in zip(actual, plain_logprobs(plain, trajectory.ids, 0.6), strict=True):
                torch.testing.assert_close(ours[row][pack.mask[row]], trained(theirs, trajectory), atol=5e-5, rtol=0)


def perturb(model, seed, size):
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += size * torch.randn(parameter.shape, generator=generator).to(parameter.device)


def worked_loss(model, old_model, trajectories, config):
    """The loss from its formulas, a token at a time. `old_model` is also the reference."""
    total = 0
    entropies = [trained(plain_logprobs(old_model, t.ids)[1], t).detach() for t in trajectories]
    mean, deviation = torch.cat(entropies).mean(), torch.cat(entropies).std()
    for t, old_entropy in zip(trajectories, entropies, strict=True):
        new, entropy = (trained(values, t) for values in plain_logprobs(model, t.ids))
        old = trained(plain_logprobs(old_model, t.ids)[0], t).detach()
        sampler, losses = trained(torch.tensor(t.logprobs[1:]), t), []
        for i in range(len(new)):
            ratio = (new - old).mean().exp() if config.ratio == "sequence" else (new[i] - old[i]).exp()
            advantage = t.advantage * (1 + config.entropy_advantage * (old_entropy[i] - mean) / deviation)
            loss = max(-advantage * ratio, -advantage * ratio.clamp(1 - config.clip_low, 1 + config.clip_high))
            if advantage < 0 and config.dual_clip:
                loss = min(loss, -advantage * config.dual_clip)
            if config.importance_cap:
                loss = loss * min(math.exp(old[i] - sampler[i]), config.importance_cap)
            d = old[i] - new[i]
            losses.append(loss + config.kl * (d.exp() - d - 1) - config.entropy * entropy[i])
        if config.average == "sequence":
            total = total + sum(losses) / len(losses) / len(trajectories)
        else:
            total = total + sum(losses) / sum(config.fixed_length or t.trained_tokens for t in trajectories)
    return total


LOSSES = {
    "tcr": LossConfig(dual_clip=1.3),
    "kl and entropy": LossConfig(kl=0.3, entropy=0.2, average="sequence"),
    "entropy-aware": LossConfig(entropy_advantage=0.2),
    "dr. grpo": LossConfig(fixed_length=50),
    "gspo": LossConfig(ratio="sequence", average="sequence", clip_high=0.05, dual_clip=None, importance_cap=None),
}
LOSSES = {name: replace(config, max_logprob_gap=100) for name, config in LOSSES.items()}  # no sampler made the data
LAYOUTS = [
    {},
    {"micro_batch_tokens": 60},
    {"micro_batch_tokens": 1},
    {"share_prefixes": False},
    {"gradient_checkpointing": True, "micro_batch_tokens": 100},
]


@pytest.mark.parametrize("name", LOSSES)
def test_rl_gradient_matches_the_formula_however_it_is_batched(models, name, monkeypatch):
    monkeypatch.setattr(packing, "_BLOCK_TOKENS", 20)
    config, trajectories, plain = LOSSES[name], random_groups(2), plain_model(models())
    for trajectory in [] if config.entropy_advantage else trajectories[3:6]:
        trajectory.advantage = 0.0
    perturb(plain, 0, 0.01)  # as if earlier mini-batches had moved the weights
    expected = worked_loss(plain, plain_model(models()), trajectories, config)
    expected.backward()
    masked = Trajectory(advantage=5.0)
    masked.append([1, 2, 3])
    for layout in LAYOUTS:
        policy = load_policy(models(), **layout)
        scored = mini_batches_of(
            policy, policy.reference() if config.kl else None, [[], [*trajectories, masked]], config
        )
        if config.entropy_advantage:
            weigh_by_entropy(scored[0], config.entropy_advantage)
        perturb(policy.model, 0, 0.01)
        recorder = GradientRecorder(policy)
        measured = update(policy, recorder, *scored, config, 0.0)
        assert 2 * measured["loss"] == pytest.approx(expected.item(), abs=1e-5)
        assert relative_error(recorder.steps[1], gradients(plain)) < 3e-5
        assert measured["clip_low"] + measured["clip_high"] > 0 and (name != "tcr" or measured["clip_dual"] > 0)


def test_passes_that_change_nothing_are_left_out_and_the_gradient_stays(models):
    config, trajectories, plain = LOSSES["tcr"], random_groups(2), plain_model(models())
    for trajectory in trajectories[4:]:
        trajectory.advantage = 0.0
    worked_loss(plain, plain, trajectories, config).backward()
    policy, passes = load_policy(models()), []
    policy.scorer.register_forward_hook(lambda *_: passes.append(torch.is_grad_enabled()))
    recorder = GradientRecorder(policy)
    measured = update(policy, recorder, *mini_batches_of(policy, None, [trajectories], config), config, 0.0)
    assert relative_error(recorder.steps[0], gradients(plain)) < 2e-5
    assert passes == [False, True]  # the sample of those left out, and the update
    assert measured["trained_tokens"] == sum(t.trained_tokens for t in trajectories[:4])


def test_a_mini_batch_with_no_gradient_still_takes_the_optimisers_step(models):
    def weights_after(advantage):
        policy, config, idle = load_policy(models()), LOSSES["tcr"], random_groups(1)
        for trajectory in idle:
            trajectory.advantage = advantage
        optimizer = Optimizer(policy.parameters, OptimizerConfig())
        update(policy, optimizer, *mini_batches_of(policy, None, [random_groups(0), idle], config), config, 0.01)
        return dict(policy.weights())

    assert relative_error(weights_after(0.0), weights_after(1e-30)) < 1e-7


def test_entropy_is_exact_without_a_sample_and_unbiased_with_one(models):
    config, trajectories, plain = LOSSES["tcr"], random_groups(4, longest=40), plain_model(models())
    policy = load_policy(models(), temperature=0.3)
    exact = torch.cat([trained(plain_logprobs(plain, t.ids, 0.3)[1], t) for t in trajectories]).mean().item()
    scored = mini_batches_of(policy, None, [trajectories[:5], trajectories[5:]], config)
    assert update(policy, GradientRecorder(policy), *scored, config, 0.0)["entropy"] == pytest.approx(exact, abs=1e-4)
    audits = [Audit() for _ in range(200)]
    for seed, audit in enumerate(audits):
        audit.add_sample(policy, trajectories, str(seed))
    estimates = [audit.check(config, torch.float32)["entropy"] for audit in audits]
    assert 0 < abs(fmean(estimates) - exact) < 3 * stdev(estimates) / math.sqrt(200)


def test_under_bfloat16_the_gradient_is_the_same_to_its_rounding(models, monkeypatch):
    monkeypatch.setattr(packing, "_BLOCK_TOKENS", 20)
    config, trajectories, plain = LOSSES["kl and entropy"], random_groups(2), plain_model(models())
    worked_loss(plain, plain, trajectories, config).backward()
    for layout in LAYOUTS:
        policy = load_policy(models(), "bfloat16", **layout)
        recorder = GradientRecorder(policy)
        update(policy, recorder, *mini_batches_of(policy, policy.reference(), [trajectories], config), config, 0.0)
        assert 1e-4 < relative_error(recorder.steps[0], gradients(plain)) < 0.04


@pytest.mark.parametrize("layout", LAYOUTS)
def test_sft_loss_and_gradient_match_transformers_own(models, layout):
    trajectories, plain, policy = random_groups(3), plain_model(models()), load_policy(models(), **layout)
    longest = max(len(t.ids) for t in trajectories)
    ids = torch.tensor([t.ids + [0] * (longest - len(t.ids)) for t in trajectories])
    mask = torch.tensor([t.mask + [0] * (longest - len(t.ids)) for t in trajectories])
    expected = plain(ids, labels=ids.masked_fill(mask == 0, -100)).loss
    expected.backward()
    assert cross_entropy(policy, trajectories, train=True) == pytest.approx(expected.item(), abs=1e-5)
    assert relative_error(gradients(policy.model), gradients(plain)) < 1e-5


def saved_for_backward(policy, tokens):
    """Bytes that autograd keeps for a pack of this size, weights aside."""
    (pack,), storages = policy.pack(long_group(tokens)), {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        kept = policy.logprobs(pack, entropy=True)
    assert kept[0].requires_grad
    weights = {parameter.untyped_storage().data_ptr() for parameter in policy.model.parameters()}
    return sum(size for address, size in storages.items() if address not in weights)


def test_autograd_keeps_one_chunk_of_logits_and_no_attention_masks(models, monkeypatch):
    monkeypatch.setattr(logprobs, "_LOGITS_AT_ONCE", 4 * 20000)
    wide = load_policy(models(vocab_size=20000), micro_batch_tokens=10**6)
    assert saved_for_backward(wide, 400) < 400 * 20000 * 4 / 4
    narrow = load_policy(models(), micro_batch_tokens=10**6)
    assert saved_for_backward(narrow, 4000) < 4.05 * saved_for_backward(narrow, 1000)


def test_a_tiny_update_moves_a_bfloat16_checkpoint(models, tmp_path):
    plain_model(models()).bfloat16().save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(models()).save_pretrained(tmp_path)
    policy = load_policy(str(tmp_path), "bfloat16")
    weight = policy.parameters["model.layers.0.mlp.up_proj.weight"]
    before = weight.detach().clone()
    cross_entropy(policy, random_groups(0), train=True)
    Optimizer(policy.parameters, OptimizerConfig()).step(1e-6)
    assert (weight - before).abs().median().item() == pytest.approx(1e-6, rel=0.05)


def test_every_bfloat16_number_is_spread_out_and_rounds_back_to_itself():
    numbers = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    weight = numbers[~numbers.isnan()].repeat(64, 1)
    spread = spread_out(weight)
    assert torch.equal(spread.bfloat16().view(torch.int16), weight.view(torch.int16))
    assert (spread != weight.float()).float().mean() > 0.99
    assert torch.equal(spread_out(spread), spread)


@pytest.mark.parametrize(("stored_as", "lora_rank"), [(torch.bfloat16, 0), (torch.float32, 0), (torch.bfloat16, 4)])
def test_a_change_far_below_bfloat16s_spacing_reaches_the_engine(models, tmp_path, stored_as, lora_rank):
    plain_model(models()).bfloat16().to(stored_as).save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(models()).save_pretrained(tmp_path)
    policy = load_policy(str(tmp_path), "bfloat16", lora_rank=lora_rank)
    stored = {name: tensor.bfloat16() for name, tensor in plain_model(str(tmp_path)).state_dict().items()}
    assert all(torch.equal(tensor, stored[name]) for name, tensor in policy.weights())

    change = 3e-6  # to each weight of each linear layer
    for name, parameter in policy.parameters.items():
        if ".lora_A." in name:
            parameter.data.fill_(1 / policy.config.lora_alpha)
        else:
            parameter.data.add_(change)
    moved = [(tensor.float() - stored[name]).flatten() for name, tensor in policy.weights() if "proj.weight" in name]
    assert torch.cat(moved).mean().item() == pytest.approx(change, rel=0.15)


def test_the_engine_gets_experts_as_peft_rounds_them_in_a_pass(models):
    policy = load_policy(models("qwen3_moe"), "bfloat16", lora_rank=4)
    for name, parameter in policy.parameters.items():
        parameter.data.fill_(1 / policy.config.lora_alpha if ".lora_A." in name else 3e-6)
    experts, seen = policy.model.model.layers[0].mlp.experts.get_base_layer(), []
    experts.register_forward_pre_hook(lambda module, _: seen.append(module.down_proj.detach().clone()))
    cross_entropy(policy, random_groups(0, 1, 1), train=False)
    sent = dict(policy.weights())["model.layers.0.mlp.experts.down_proj"]
    assert (sent.float() - seen[0].float()).mean().abs() < 1e-7


def test_the_optimiser_is_adamw_and_skips_a_gradient_that_is_not_finite():
    weight = torch.nn.Parameter(torch.tensor([1.0, -2.0]))
    optimizer = Optimizer({"w": weight}, OptimizerConfig(weight_decay=0.1, max_grad_norm=1.0))
    weight.grad = torch.tensor([math.inf, 1.0])
    assert not math.isfinite(optimizer.step(0.5)) and weight.tolist() == [1.0, -2.0] and weight.grad is None
    weight.grad = torch.tensor([3.0, -4.0])
    assert optimizer.step(0.5) == 5.0
    assert weight.tolist() == pytest.approx([1 * 0.95 - 0.5, -2 * 0.95 + 0.5])  # Adam's first step is lr times the sign
    assert optimizer.state()["w"]["exp_avg"].tolist() == pytest.approx([0.06, -0.08])


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_saved_model_has_its_weights_ties_template_and_stop_tokens(models, tmp_path, precision):
    policy = load_policy(models(eos="<|endoftext|>"), precision)
    perturb(policy.model, 0, 0.1)
    policy.save(tmp_path)
    saved, tokenizer = (kind.from_pretrained(tmp_path / "model") for kind in (AutoModelForCausalLM, AutoTokenizer))
    assert saved.lm_head.weight is saved.model.embed_tokens.weight and saved.dtype == getattr(torch, precision)
    assert all(torch.equal(saved.state_dict()[n], p.to(saved.dtype)) for n, p in policy.parameters.items())
    stops = GenerationConfig.from_pretrained(tmp_path / "model").eos_token_id
    assert tokenizer.convert_ids_to_tokens(stops) == ["<|endoftext|>", "<|im_end|>"]
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "?"}], tools=SCHEMAS, tokenize=False)
    assert json.dumps(SCHEMAS[0]) in prompt


@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_lora_saves_an_adapter_and_a_merged_model_and_is_its_own_reference(models, tmp_path, family):
    policy = load_policy(models(family), lora_rank=4, gradient_checkpointing=True)
    optimizer, trajectories = Optimizer(policy.parameters, OptimizerConfig()), random_groups(0, 1, 1)
    for _ in range(2):
        cross_entropy(policy, trajectories, train=True)
        optimizer.step(0.01)
    policy.save(tmp_path)
    (pack,), (t,) = policy.pack(trajectories), trajectories

    def agrees(ours, model):
        return torch.allclose(ours[0], trained(plain_logprobs(model, t.ids)[0], t), atol=1e-4)

    assert agrees(policy.reference().starting_logprobs(pack), plain_model(models(family)))
    now = policy.logprobs(pack)[0]
    assert not agrees(now, plain_model(models(family)))
    assert agrees(now, plain_model(tmp_path / "model"))
    assert agrees(now, PeftModel.from_pretrained(plain_model(models(family)), tmp_path / "adapter"))


def test_base_weights_are_the_same_bits_after_100_syncs(models):
    policy = load_policy(models(), "bfloat16", lora_rank=4)
    perturb(policy.model, 0, 0.1)
    base = {name: p.clone() for name, p in policy.model.named_parameters() if not p.requires_grad}
    for _ in range(100):
        sent = dict(policy.weights())
    assert sent.keys() == plain_model(models()).state_dict().keys()
    assert all(torch.equal(policy.model.get_parameter(name), before) for name, before in base.items())
