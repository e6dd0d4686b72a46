"""The model that is trained: loaded, given an adapter, sharded over the ranks, and asked for logprobs."""

import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from nanoagentrl.config import PolicyConfig
from nanoagentrl.errors import UserError
from nanoagentrl.policy import export, lora
from nanoagentrl.policy.attention import OWN_ATTENTION, using
from nanoagentrl.policy.cpu_kernels import is_large, is_small, keep_only_products, use_cpu_layers
from nanoagentrl.policy.logprobs import Scorer
from nanoagentrl.policy.models import ModelSpec, load_model
from nanoagentrl.policy.packing import Pack, make_packs
from nanoagentrl.policy.padding import can_continue, can_pad, make_padded_packs
from nanoagentrl.policy.rounding import spread_out
from nanoagentrl.policy.trial import choose_attention
from nanoagentrl.support import distributed
from nanoagentrl.support.console import notice
from nanoagentrl.support.files import Row, flushed_folder
from nanoagentrl.trajectory import Trajectory, by_trajectory, sequences_of

# For the size of a micro-batch, if policy.micro_batch_tokens is null.
_MOST_TOKENS = 2048
_LEAST_TOKENS = 512
_TINY_WIDTH = 256
_PROMPTS_IN_A_PASS = 5
_MOST_COMPILED_TOKENS = 2**15  # longer passes would get the same kernels
# The longest trajectory of a model that only the plain path suits, and whose memory may grow with its square.
_LONGEST_EAGER = 2**13  # eager attention holds tokens x tokens scores for each head
_LONGEST_MASKED = 2**15  # any other holds at most a mask of that size
_ROUNDING = {torch.float32: 1e-4, torch.bfloat16: 0.02}  # as a share of a logprob


def check_fusing(model_config: Any, config: PolicyConfig) -> None:
    """Only in a pack's layers do we know which parts to leave out of the compiling."""
    if config.fuse and not (config.share_prefixes and choose_attention(model_config) == OWN_ATTENTION):
        raise UserError("policy.fuse needs policy.share_prefixes=true, and a family that can share them. Remove it.")


class Policy:
    def __init__(
        self, spec: ModelSpec, config: PolicyConfig, temperature: float = 1.0, seed: int = 0, frozen: bool = False
    ) -> None:
        self.spec, self.config, self.temperature = spec, config, temperature
        self.device = distributed.device()
        attention = distributed.from_first_rank(spec.attention)  # ranks pack together, so they must take one path
        self._packed = config.share_prefixes and attention == OWN_ATTENTION
        self._padded = config.share_prefixes and not self._packed and can_pad(spec.config)
        check_fusing(spec.config, config)
        if config.share_prefixes and not self._packed:
            path = "padded batches" if self._padded else "the plain path, one trajectory at a time"
            notice(f"This {spec.config.model_type} model takes {path}.")
        self.model = load_model(spec.name, spec.dtype, attention, as_stored=True)
        if getattr(self.model, "is_quantized", False):
            raise UserError(f"model={spec.name} is quantised, and cannot be trained. Give its unquantised version.")
        self.model.requires_grad_(not frozen)
        self._adapter: Any = lora.add_adapter(self.model, config, seed) if config.lora_rank and not frozen else None
        if config.fuse:
            self._fuse()
        if config.gradient_checkpointing and not frozen:
            self._recompute_activations()
        elif self.device.type == "cpu" and self._packed and not config.fuse and is_large(spec.config):
            keep_only_products(self._blocks())
        self.scorer = self._make_scorer()
        if self.device.type == "cpu":
            use_cpu_layers(self.scorer)
        self._place()
        # Adapters, sharding, recomputation and fusing all hook into the model's own layers.
        has_hooks = self._adapter or distributed.RANKS > 1 or config.gradient_checkpointing or config.fuse
        is_float32 = spec.dtype == torch.float32
        self.scorer.is_small = self._packed and is_float32 and not has_hooks and is_small(self.model)
        self.parameters = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        if config.fuse:
            self._compile_at_full_size()

    def pack(self, trajectories: list[Trajectory]) -> list[Pack]:
        """This rank's share, as micro-batches. The plain path takes one trajectory at a time."""
        self._check_length(max((len(trajectory.ids) for trajectory in trajectories), default=0))
        prompts = [trajectory.mask.index(1) for trajectory in trajectories if any(trajectory.mask)]
        budget = self.micro_batch_tokens(prompt_tokens=min(prompts, default=0))
        rank, ranks = distributed.RANK, distributed.RANKS
        if not self._padded:
            return make_packs(trajectories, budget if self._packed else 0, self.device, rank, ranks)
        # A stem is a further pass, which all ranks would have to take together, and fills a cache, which a layer that
        # is recomputed would fill twice.
        with_stems = can_continue(self.spec.config) and ranks == 1 and not self.config.gradient_checkpointing
        return make_padded_packs(trajectories, budget, self.device, rank, ranks, with_stems)

    def micro_batch_tokens(self, prompt_tokens: int) -> int:
        """The key of that name. If it is null, a CPU takes only as many as pay."""
        if self.config.micro_batch_tokens or self.device.type != "cpu":
            return self.config.micro_batch_tokens or _MOST_TOKENS
        # There a larger pass takes more memory and no less time, with two exceptions. A tiny model's pass is mostly
        # overhead. And each pass computes the prompt again, which should stay a small part of it.
        if self.spec.config.get_text_config().hidden_size <= _TINY_WIDTH:
            return _MOST_TOKENS
        return min(_MOST_TOKENS, max(_LEAST_TOKENS, _PROMPTS_IN_A_PASS * prompt_tokens))

    def logprobs(self, pack: Pack, entropy: bool = False) -> tuple[Tensor, Any]:
        """The logprob of each trained token, in the shape of `pack.mask` and 0 outside it.

        The second result is the entropy over the vocabulary at each of those tokens, or None if it was not asked for.
        """
        with self._autocast():  # FSDP searches the inputs for tensors, and would go through every trajectory's lists
            logprobs, entropies = self.scorer(replace(pack, trajectories=[]), self.temperature, entropy)
        entropies = entropies[pack.predictions] * pack.mask if entropy else None
        return logprobs[pack.predictions] * pack.mask, entropies

    def token_logprobs(self, trajectories: list[Trajectory]) -> list[list[float]]:
        """For each trajectory, the logprobs of its trained tokens. All ranks must ask together, and each gets all."""
        return self._for_each_token(trajectories, entropy=False)

    def token_entropies(self, trajectories: list[Trajectory]) -> list[list[float]]:
        """The same for the entropy at each of those tokens."""
        return self._for_each_token(trajectories, entropy=True)

    def backward(self, loss: Tensor) -> None:
        (loss * distributed.RANKS).backward()  # FSDP averages over the ranks, and their shares should add up

    def reference(self) -> "Policy":
        """What holds the starting weights, for `starting_logprobs`: a frozen copy, or with LoRA this very model."""
        return self if self._adapter else Policy(self.spec, self.config, self.temperature, frozen=True)

    @torch.no_grad()
    def starting_logprobs(self, pack: Pack) -> Tensor:
        with lora.switched_off(self.model):
            return self.logprobs(pack)[0]

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """As an engine or a file takes them. All ranks must go through them together."""
        return export.plain_weights(self.model, self.spec.dtype)

    def save(self, out: Path, label: Row | None = None) -> None:
        """Writes OUT/model, ready for any Hugging Face tool, and for LoRA also OUT/adapter. All ranks must call it."""
        first, tied = distributed.RANK == 0, export.tied_names(self.model)
        weights = {name: tensor.cpu() for name, tensor in self.weights() if first and name not in tied}
        adapter = {name: lora.whole(p).cpu() for name, p in self.parameters.items() if self._adapter}
        if first and self._adapter:
            with flushed_folder(out / "adapter", label) as folder:
                export.write_adapter(folder, self.spec, self._adapter, adapter)
        if first:  # the model comes last, since it marks the save as done
            with flushed_folder(out / "model", label) as folder:
                export.write_model(folder, self.spec, self.model, weights)

    def check_saving(self, out: Path) -> None:
        """Raises now what `save` would raise after training, and leaves nothing behind. All ranks must call it."""
        self._check_against_eager()
        shapes, tied = {name: tensor.to("meta") for name, tensor in self.weights()}, export.tied_names(self.model)
        export.check_names(self.spec, self.model, shapes)
        size = sum(tensor.nbytes for name, tensor in shapes.items() if name not in tied)
        disk = next(folder for folder in [out, *out.absolute().parents] if folder.exists())
        total, _, free = shutil.disk_usage(disk)
        if total and free < size:  # some network file systems tell no sizes
            raise UserError(f"The model takes {size / 1e9:.3g} GB, and {out} has {free / 1e9:.3g} GB free. Make room.")
        try:
            with tempfile.TemporaryDirectory(dir=disk, prefix="saving_") as scratch:
                if not all(distributed.gather([Path(distributed.from_first_rank(scratch)).exists()])):
                    raise UserError(f"The ranks do not see the same {out}. Put `out` on a disk that all nodes share.")
                if distributed.RANK == 0:
                    export.write_description(Path(scratch), self.spec, self.model)
        except (OSError, ValueError) as error:
            raise UserError(f"The model could not be saved in {out}, so training does not start: {error}") from error

    @torch.no_grad()
    def _for_each_token(self, trajectories: list[Trajectory], entropy: bool) -> list[list[float]]:
        sequences = sequences_of(trajectories)
        places = {id(sequence): place for place, sequence in enumerate(sequences)}
        mine = []
        for pack in self.pack(sequences):
            rows = self.logprobs(pack, entropy)[1 if entropy else 0].tolist()
            mine += [(places[id(t)], row[: t.trained_tokens]) for t, row in zip(pack.trajectories, rows, strict=True)]
        found = dict(distributed.gather(mine))
        # One without a trained token is in no pack.
        return by_trajectory(trajectories, [found.get(places[id(sequence)], []) for sequence in sequences])

    def _check_length(self, tokens: int) -> None:
        attention = self.model.config._attn_implementation
        most = _LONGEST_EAGER if attention == "eager" else _LONGEST_MASKED
        if tokens > most and attention != OWN_ATTENTION and not can_pad(self.spec.config):
            raise UserError(
                f"model={self.spec.name} is trained on at most {most} tokens, since its memory may grow with their "
                f"square, and a trajectory has {tokens}. Lower rollout.max_response_tokens, or in SFT batch.max_tokens."
            )

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.spec.dtype == torch.bfloat16)

    @torch.no_grad()
    def _check_against_eager(self) -> None:
        """Our attention and our way through the head must agree with transformers' plainest, which share neither."""
        # In bfloat16 eager attention rounds its scores, which spoils large ones such as Qwen2.5's. There only the head
        # is checked, and our attention rests on the trial, which is in float32.
        attention = "eager" if self.spec.dtype == torch.float32 else self.model.config._attn_implementation
        pack = self._made_up_pack(prompt=1, trained=15)
        register_fsdp_forward_method(self.scorer, "plain_logits")
        with self._autocast():
            try:
                ours = self.logprobs(pack)[0][0]
                with using(self.model, attention), torch.compiler.set_stance("force_eager"):
                    logits = self.scorer.plain_logits(pack)
            except (AttributeError, TypeError) as error:
                raise UserError(f"model={self.spec.name} fails in a pass ({error}). Try policy.lora_rank=0.") from error
        theirs = (logits.float() / self.temperature).log_softmax(dim=-1).gather(1, pack.targets[:, None])[:, 0]
        # The median, since rounding can send a single token to another expert.
        gap = ((ours - theirs).abs() / (1 + theirs.abs())).median().item()
        if gap > _ROUNDING[self.spec.dtype]:
            raise UserError(
                f"model={self.spec.name} would not be saved as it is trained: it does something in its attention, or "
                "around its output layer, that attention.py and logprobs.py in nanoagentrl/policy do not. Add that "
                "there, or choose another model."
            )

    def _made_up_pack(self, prompt: int, trained: int) -> Pack:
        """Of `prompt + trained - 1` tokens, since the last is only predicted."""
        trajectory = Trajectory()
        trajectory.append([10] * prompt)
        trajectory.append(list(range(11, 11 + trained)), [0.0] * trained)
        return make_packs([trajectory], 0, self.device)[0]

    def _fuse(self) -> None:
        """torch.compile joins the many small operations between a layer's products into a few kernels.

        Norms, the rotary embedding, the activation and the casts compute little, and so go over their memory only once.
        The first layer's kernels serve all the others, and every number of tokens, so compiling happens at the start.
        Attention over the tree, and experts, are left as they are, because their shapes depend on the data.
        """
        for layer in self._blocks():
            for part in layer.children():
                if hasattr(part, "experts"):
                    part.forward = torch.compiler.disable(part.forward)
            layer.forward = torch.compile(layer.forward, dynamic=True)

    def _compile_at_full_size(self) -> None:
        """The compiler tunes its kernels for the first sizes that it sees, with a gradient and without."""
        most = min(max(self.micro_batch_tokens(0), _LEAST_TOKENS), self.spec.context, _MOST_COMPILED_TOKENS)
        # An odd number, since one that equals a layer's width would be taken to equal it always.
        pack = self._made_up_pack(prompt=most - 1 + most % 2, trained=1)
        with torch.no_grad():
            self.logprobs(pack)
        if self.parameters:
            self.backward(self.logprobs(pack)[0].sum())
            self.model.zero_grad()

    def _recompute_activations(self) -> None:
        # transformers' own switch works only in train mode, which would bring dropout back.
        layers = [m for m in self.model.modules() if isinstance(m, GradientCheckpointingLayer)] or self._blocks()
        if not layers:
            raise UserError("This model does not support policy.gradient_checkpointing. Set it to false.")
        for layer in layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)

    def _make_scorer(self) -> Scorer:
        if self._adapter:  # here, since a critic has another head and ends no turns
            lora.refuse_untrained_end(self.model, self.spec.protocol)
        return Scorer(self.model)

    def _blocks(self) -> list[Any]:
        return [m for m in self.model.modules() if type(m).__name__ in (self.model._no_split_modules or ())]

    def _place(self) -> None:
        """Casts and shards layer by layer, so that no rank ever holds the whole model in float32."""
        mesh = init_device_mesh(self.device.type, (distributed.RANKS,)) if distributed.RANKS > 1 else None
        # The rotary tables are float32 inputs of each layer, and should stay so.
        precision = MixedPrecisionPolicy(self.spec.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for block in [*self._blocks(), self.scorer]:
            for parameter in block.parameters():
                if isinstance(parameter, DTensor):
                    continue
                if parameter.requires_grad and self.spec.dtype == torch.bfloat16:  # which would round updates away
                    parameter.data = spread_out(parameter.data.to(self.device))
                else:
                    parameter.data = parameter.data.to(self.device, self.spec.dtype)
            if mesh:
                fully_shard(block, mesh=mesh, mp_policy=precision, reshard_after_forward=True)
        if not mesh:
            self.scorer.to(self.device)
