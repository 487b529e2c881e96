"""A Hugging Face config and a plan, as Megatron's TransformerConfig."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig

from trainmaster.api.base import Json
from trainmaster.api.reasons import Failure, Reason
from trainmaster.planning.shapes import MEGATRON_NEEDS, MEGATRON_ROPES
from trainmaster_trainer.engines.base import EngineInputs

_TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")
_ACTIVATIONS: dict[str, Any] = {"silu": F.silu, "gelu": F.gelu, "relu": F.relu}
_ACTIVATIONS |= dict.fromkeys(_TANH_GELUS, partial(F.gelu, approximate="tanh"))


def _unsupported(what: str) -> Failure:
    return Failure(Reason.UNSUPPORTED_MODEL, f"spec.parallelism.engine: megatron has no {what}. Use fsdp2.")


def _architecture(config: Any, fused: bool) -> Json:
    for key, value in MEGATRON_NEEDS.items():
        if getattr(config, key, value) != value:
            raise _unsupported(f"{key}: {getattr(config, key)}")
    kind = config.model_type
    activation = config.activation_function if kind == "gpt2" else config.hidden_act
    if activation not in _ACTIVATIONS:
        raise _unsupported(f"activation {activation}")
    common = {
        "num_layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        "num_attention_heads": config.num_attention_heads,
        "activation_func": _ACTIVATIONS[activation],
    }
    if kind == "gpt2":
        if fused and activation in _TANH_GELUS:  # Megatron's fused GELU is the tanh form, and wants to be told F.gelu
            common |= {"activation_func": F.gelu, "bias_activation_fusion": True}
        return common | {
            "ffn_hidden_size": config.n_inner or 4 * config.n_embd,
            "layernorm_epsilon": config.layer_norm_epsilon,
            "hidden_dropout": config.resid_pdrop,
            "attention_dropout": config.attn_pdrop,
        }
    if kind in ("bert", "megatron-bert"):
        if activation != "gelu":
            raise _unsupported(f"BERT with activation {activation}")
        return common | {
            "ffn_hidden_size": config.intermediate_size,
            "layernorm_epsilon": config.layer_norm_eps,
            "hidden_dropout": config.hidden_dropout_prob,
            "attention_dropout": config.attention_probs_dropout_prob,
        }
    if (rope := config.rope_parameters["rope_type"]) not in MEGATRON_ROPES:
        raise _unsupported(f"RoPE of type {rope}")
    return common | {
        "ffn_hidden_size": config.intermediate_size,
        "num_query_groups": config.num_key_value_heads,
        "kv_channels": getattr(config, "head_dim", None),
        "normalization": "RMSNorm",
        "layernorm_epsilon": config.rms_norm_eps,
        "gated_linear_unit": True,
        "bias_activation_fusion": fused and activation == "silu",
        "add_bias_linear": False,
        "add_qkv_bias": kind == "qwen2",
        "hidden_dropout": 0.0,
        "attention_dropout": config.attention_dropout,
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
