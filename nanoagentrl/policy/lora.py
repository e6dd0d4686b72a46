"""LoRA: peft adds the adapter. Merging it and switching it off are done here, since peft's ways upset FSDP."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from nanoagentrl.config import PolicyConfig
from nanoagentrl.errors import UserError
from nanoagentrl.policy.rounding import spread_out
from nanoagentrl.protocol import ChatProtocol

# As a share of the usual distance between rows of the head. The end token of SmolLM2-135M lies 0.016 from its nearest
# neighbour in the base model, and 0.15 in the instruct model.
_TWIN_DISTANCE = 0.05


def add_adapter(model: Any, config: PolicyConfig, seed: int) -> Any:
    """Wraps the model's layers in place, and gives peft's view of the result."""
    from peft import LoraConfig, get_peft_model  # slow to import, and only LoRA needs it

    torch.manual_seed(seed)  # all ranks must draw the same adapter
    rank, alpha = config.lora_rank, config.lora_alpha
    lora = LoraConfig(r=rank, lora_alpha=alpha, target_modules="all-linear", task_type="CAUSAL_LM")
    try:
        return get_peft_model(model, lora)
    except ValueError as error:
        raise UserError(f"peft cannot add LoRA to this model. Set policy.lora_rank=0. {error}") from error


def in_adapter(name: str) -> bool:
    return ".lora_A." in name or ".lora_B." in name


@contextmanager
def switched_off(model: Any) -> Iterator[None]:
    # The adapter is scaled to nothing, because peft's own switch also freezes parameters, behind FSDP's back.
    scales = {layer: layer.scaling["default"] for layer in model.modules() if hasattr(layer, "lora_A")}
    for layer in scales:
        layer.scaling["default"] = 0.0
    try:
        yield
    finally:
        for layer, scale in scales.items():
            layer.scaling["default"] = scale


def merged(model: Any, name: str, tensor: Tensor) -> tuple[str, Tensor]:
    """One of the model's tensors as it would be without peft: under its plain name, and with its update."""
    path, _, attribute = name.rpartition(".")
    # A wrapper keeps what it wraps as `base_layer`. Experts have several matrices, and a wrapper for each.
    while path.endswith(".base_layer"):
        path = path.removesuffix(".base_layer")
        wrapper = model.get_submodule(path)
        if attribute == getattr(wrapper, "parameter_name", "weight"):
            update = _update(wrapper).view(tensor.shape)
            # A pass keeps a linear layer's update apart, and loses none of it. That of experts is added to their
            # weights and plainly rounded, and the engine must get what the pass computes with.
            is_kept_apart = not hasattr(wrapper, "parameter_name")
            tensor = (spread_out(tensor) if is_kept_apart and tensor.dtype == torch.bfloat16 else tensor) + update
    return name.replace(".base_layer", ""), tensor


def whole(tensor: Tensor) -> Tensor:
    """Gathers a sharded tensor, which all ranks must do together."""
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def refuse_untrained_end(model: Any, protocol: ChatProtocol) -> None:
    """Tokens that pretraining never saw have nearly the same row in the head, and so nearly the same probability."""
    head, end = model.get_output_embeddings().weight, protocol.end_id
    distances = torch.cat([(rows.float() - head[end]).norm(dim=1) for rows in head.split(4096)])
    twins = int((distances <= _TWIN_DISTANCE * distances.median()).sum()) - 1
    if twins:
        raise UserError(
            f"LoRA leaves the output layer as it is, and there the end token {protocol.decode([end])} looks untrained: "
            "the model could not learn to stop. Take an instruct model, or do the cold start with policy.lora_rank=0."
        )


def _update(wrapper: Any) -> Tensor:
    """B A for each expert, scaled. A plain layer counts as one expert."""
    experts = getattr(wrapper, "num_experts", 1)
    a = whole(wrapper.lora_A["default"].weight).unflatten(0, (experts, -1))  # [experts, rank, inputs]
    b = whole(wrapper.lora_B["default"].weight).unflatten(1, (-1, experts))  # [outputs, rank, experts]
    update = wrapper.scaling["default"] * (b.permute(2, 0, 1) @ a)
    inputs_first = wrapper.fan_in_fan_out or getattr(wrapper.get_base_layer(), "is_transposed", False)
    return update.mT if inputs_first else update
