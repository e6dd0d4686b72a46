"""Hands the policy's weights to vLLM, which has its own code for each family and reads only a checkpoint's layout."""

import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import Any

from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from nanoagentrl.errors import UserError
from nanoagentrl.policy._export import empty_model
from nanoagentrl.policy.models import ModelSpec
from nanoagentrl.support import distributed

_Weights = Iterable[tuple[str, Tensor]]

# Checkpoints that wrap a text model, and vLLM's class for that text model alone.
_TEXT_CLASSES = {
    "qwen3_5": "Qwen3_5ForCausalLM",
    "qwen3_5_moe": "Qwen3_5MoeForCausalLM",
    "gemma4": "Gemma4ForCausalLM",
}


def config_for_sending(spec: ModelSpec) -> dict[str, Any]:
    """Changes to the model's config.json that make vLLM build a model for just the weights that it will be sent."""
    # A tied head would silently miss its new weights, so it becomes a tensor of its own.
    changes: dict[str, Any] = {"tie_word_embeddings": False}
    if hasattr(spec.config, "text_config"):
        changes["text_config"] = {"tie_word_embeddings": False}
    if spec.config.model_type in _TEXT_CLASSES:
        changes["architectures"] = [_TEXT_CLASSES[spec.config.model_type]]
    return changes


def send_weights(llm: Any, spec: ModelSpec, weights: _Weights) -> None:
    (model,) = llm.llm_engine.apply_model(lambda model: model)
    has_head = any("lm_head" in name for name, _ in model.named_modules())
    if getattr(spec.config, "tie_word_embeddings", False) and not has_head:
        weights = (weight for weight in weights if weight[0] != "lm_head.weight")  # as in Gemma 2, which is always tied
    if distributed.device().type == "cpu":
        _forget_expert_kernels(model)
    weights, copied = _as_in_files(spec, weights), set()
    if spec.config.model_type == "gpt_oss":
        sinks = {name: parameter for name, parameter in model.named_parameters() if name.endswith(".sinks")}
        weights, copied = _for_gpt_oss(weights, sinks), {name.removesuffix(".sinks") for name in sinks}
    refusal = f"vLLM cannot take new weights for this {spec.config.model_type} model. Set engine=torch."
    with _layers_left_out() as left_out:
        try:
            llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        except (KeyError, ValueError) as error:
            raise UserError(f"{refusal} {error}") from error
    for name, layer in model.named_modules():
        # vLLM also reports layers that hold only constants, such as rotary tables.
        if type(layer).__name__ in left_out and list(layer.parameters(recurse=False)) and name not in copied:
            raise UserError(f"{refusal} It left out {name}.")


def _as_in_files(spec: ModelSpec, weights: _Weights) -> Iterator[tuple[str, Tensor]]:
    """In memory, transformers renames some tensors and stacks the experts. This undoes that, a layer at a time."""
    model = empty_model(spec.config, spec.dtype)
    for _, layer in groupby(weights, lambda weight: re.findall(r"\.\d+\.", weight[0])[:1]):
        yield from revert_weight_conversion(model, dict(layer)).items()


def _for_gpt_oss(weights: _Weights, sinks: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """While it reloads, vLLM loses this family's attention sinks, and its experts unless they come one by one."""
    for name, tensor in weights:
        layer, _, kind = name.rpartition(".")
        if kind == "sinks":
            sinks[name.replace(".self_attn.", ".attn.")].data.copy_(tensor)
        elif layer.endswith(".experts"):
            yield from ((f"{layer}.{number}.{kind}", expert) for number, expert in enumerate(tensor))
        else:
            yield name, tensor


def _forget_expert_kernels(model: Any) -> None:
    """On a CPU, vLLM packs the experts' weights only when it builds their kernel, and would misread new ones."""
    for layer in model.modules():
        if hasattr(getattr(layer, "quant_method", None), "moe_kernel"):
            layer.quant_method.moe_kernel = None


@contextmanager
def _layers_left_out() -> Iterator[set[str]]:
    """Collects the classes of the layers that got no weights, of which vLLM only warns."""
    classes: set[str] = set()

    def note(record: logging.LogRecord) -> bool:
        name, found, _ = record.getMessage().partition(": Failed to load weights")
        if found:
            classes.add(name)
        return not found

    logger = logging.getLogger("vllm.model_executor.model_loader.reload.layerwise")
    logger.addFilter(note)
    try:
        yield classes
    finally:
        logger.removeFilter(note)
