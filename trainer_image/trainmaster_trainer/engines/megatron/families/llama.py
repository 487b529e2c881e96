"""Llama and Qwen2."""

from collections.abc import Iterator
from typing import Any

from trainmaster.api.base import Json
from trainmaster.planning.shapes import MEGATRON_ROPES
from trainmaster_trainer.engines.megatron.families.base import MegatronFamily, activation, unsupported
from trainmaster_trainer.engines.megatron.naming import WeightMap, module_maps


class Llama(MegatronFamily):
    has_rope = True

    def __init__(self, has_qkv_bias: bool = False) -> None:
        self._has_qkv_bias = has_qkv_bias

    def settings(self, config: Any, fused: bool) -> Json:
        if (rope := config.rope_parameters["rope_type"]) not in MEGATRON_ROPES:
            raise unsupported(f"RoPE of type {rope}")
        return {
            "activation_func": activation(config.hidden_act),
            "ffn_hidden_size": config.intermediate_size,
            "num_query_groups": config.num_key_value_heads,
            "kv_channels": getattr(config, "head_dim", None),
            "normalization": "RMSNorm",
            "layernorm_epsilon": config.rms_norm_eps,
            "gated_linear_unit": True,
            "bias_activation_fusion": fused and config.hidden_act == "silu",
            "add_bias_linear": False,
            "add_qkv_bias": self._has_qkv_bias,
            "hidden_dropout": 0.0,
            "attention_dropout": config.attention_dropout,
        }

    def weight_maps(self, config: Any, tensor_size: int) -> Iterator[WeightMap]:
        yield from module_maps("embedding.word_embeddings", "model.embed_tokens", split="vocabulary")
        for number in range(config.num_hidden_layers):
            ours, theirs = f"decoder.layers.{number}", f"model.layers.{number}"
            projections = (f"{theirs}.self_attn.{part}_proj" for part in "qkv")
            yield from module_maps(f"{ours}.input_layernorm", f"{theirs}.input_layernorm")
            yield from module_maps(
                f"{ours}.self_attention.linear_qkv", *projections, split="rows", groups=config.num_key_value_heads
            )
            yield from module_maps(f"{ours}.self_attention.linear_proj", f"{theirs}.self_attn.o_proj", split="columns")
            yield from module_maps(f"{ours}.pre_mlp_layernorm", f"{theirs}.post_attention_layernorm")
            gated = (f"{theirs}.mlp.{part}_proj" for part in ("gate", "up"))
            yield from module_maps(f"{ours}.mlp.linear_fc1", *gated, split="rows", groups=tensor_size)
            yield from module_maps(f"{ours}.mlp.linear_fc2", f"{theirs}.mlp.down_proj", split="columns")
        yield from module_maps("decoder.final_layernorm", "model.norm")
        yield from module_maps("output_layer", "lm_head", split="vocabulary")
