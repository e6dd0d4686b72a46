"""The families that take padded batches, in training and in the PyTorch engine.

They are listed, since padding changes some models' results without an error: those that count positions by themselves,
for example. tests/test_families.py compares each one here with transformers on one sequence at a time.
"""

from typing import Any

# By the model_type of the text model. These read several further tokens at once from where their cache left off.
_CONTINUING = {
    *("gemma", "gemma2", "gemma3_text", "gemma4_text", "gemma4_unified_text", "gpt_oss"),
    *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"),
    *("mistral", "ministral", "mixtral", "olmo2", "olmo3", "olmoe", "phi3", "smollm3"),
    *("cohere", "cohere2", "deepseek_v3", "glm4_moe_lite", "granite", "lfm2", "lfm2_moe"),
    *("gpt2", "gpt_neox", "opt"),
}
# These go on from their cache a token at a time, but start from nothing when given several.
_RESTARTING = {"falcon_h1", "falcon_mamba", "granitemoehybrid", "mamba", "mamba2", "nemotron_h"}


def can_pad(model_config: Any) -> bool:
    text = model_config.get_text_config()
    # LongRoPE, as in Phi-3, chooses its frequencies by the longest row of the batch.
    is_longrope = (getattr(text, "rope_parameters", None) or {}).get("rope_type") == "longrope"
    return text.model_type in _CONTINUING | _RESTARTING and not is_longrope


def can_continue(model_config: Any) -> bool:
    return model_config.get_text_config().model_type in _CONTINUING
