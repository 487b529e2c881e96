"""What a model's structure tells of whether several examples can share a row."""

from typing import Any

import torch

from trainmaster_trainer.models.anatomy import text_modules

_PACKABLE_LAYERS = {"full_attention", "sliding_attention"}


def rope_depends_on_length(config: Any, length: int) -> bool:
    """LongRoPE chooses its frequencies by the longest example of a micro-batch."""
    rope = getattr(config, "rope_parameters", None) or {}
    return rope.get("rope_type") == "longrope" and length > rope.get("original_max_position_embeddings", 0)


def obstacle_to_packing(model: Any, length: int) -> str | None:
    config = model.config.get_text_config()
    if not (model._supports_attention_backend and model._supports_sdpa) or getattr(
        config, "attn_logit_softcapping", None
    ):
        return "its attention cannot be replaced"
    if others := set(getattr(config, "layer_types", None) or ()) - _PACKABLE_LAYERS:
        return f"it has layers of type {', '.join(sorted(others))}"
    if any(isinstance(module, torch.nn.Conv1d) or hasattr(module, "A_log") for module in text_modules(model).values()):
        return "it has recurrent layers"
    return (
        "its RoPE depends on the longest example of a micro-batch" if rope_depends_on_length(config, length) else None
    )
