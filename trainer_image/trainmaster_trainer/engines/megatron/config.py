"""A Hugging Face config and a plan, as Megatron's TransformerConfig."""

from typing import Any

import torch
from megatron.core.transformer import TransformerConfig

from trainmaster.api.base import Json
from trainmaster.planning.shapes import MEGATRON_NEEDS
from trainmaster_trainer.engines.base import EngineInputs
from trainmaster_trainer.engines.megatron.families import megatron_family
from trainmaster_trainer.engines.megatron.families.base import unsupported


def _architecture(config: Any, fused: bool) -> Json:
    for key, value in MEGATRON_NEEDS.items():
        if getattr(config, key, value) != value:
            raise unsupported(f"{key}: {getattr(config, key)}")
    return megatron_family(config).settings(config, fused) | {
        "num_layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        "num_attention_heads": config.num_attention_heads,
    }


def transformer_config(inputs: EngineInputs, has_engine: bool) -> TransformerConfig:
    """`has_engine`: whether Transformer Engine's layers are used."""
    plan, interleaved = inputs.plan, inputs.plan.virtual_pipeline > 1
    recomputation: dict[str, Json] = {
        "none": {},
        "selective": {"recompute_granularity": "selective", "recompute_modules": ["core_attn", "mlp"]},
        "full": {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1},
    }
    # Scaling by each tensor's present maximum keeps no history, so a resumed run needs none.
    fp8 = {"fp8": "hybrid", "fp8_recipe": "tensorwise"} if plan.precision == "fp8-mixed" else {}
    return TransformerConfig(
        **_architecture(inputs.model.config, inputs.compiled),
        **recomputation[plan.activation_checkpointing],
        **fp8,
        tensor_model_parallel_size=plan.tensor,
        pipeline_model_parallel_size=plan.pipeline,
        virtual_pipeline_model_parallel_size=plan.virtual_pipeline if interleaved else None,
        context_parallel_size=plan.context,
        sequence_parallel=plan.sequence,
        # Batched sends cannot tell the two neighbours apart when an interleaved pipeline has two stages.
        overlap_p2p_comm=interleaved,
        batch_p2p_comm=not interleaved,
        batch_p2p_sync=False,  # it would wait for the GPU after each send, to spare old releases of torch a race
        params_dtype=inputs.dtype,
        pipeline_dtype=inputs.dtype,
        bf16=inputs.dtype == torch.bfloat16,
        fp16=inputs.dtype == torch.float16,
        bias_dropout_fusion=inputs.compiled,
        apply_rope_fusion=has_engine,
        perform_initialization=False,
        # With this, Megatron neither averages over micro-batches nor over ranks; the loss brings its own factor.
        calculate_per_token_loss=True,
    )
