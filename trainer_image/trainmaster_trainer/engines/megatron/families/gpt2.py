"""GPT-2."""

from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F

from trainmaster.api.base import Json
from trainmaster_trainer.engines.megatron.families.base import TANH_GELUS, MegatronFamily, activation
from trainmaster_trainer.engines.megatron.naming import WeightMap, module_maps


class Gpt2(MegatronFamily):
    def settings(self, config: Any, fused: bool) -> Json:
        # Megatron's fused GELU is the tanh form, and is chosen by passing F.gelu.
        fuses = fused and config.activation_function in TANH_GELUS
        return {
            "activation_func": F.gelu if fuses else activation(config.activation_function),
            "bias_activation_fusion": fuses,
            "ffn_hidden_size": config.n_inner or 4 * config.n_embd,
            "layernorm_epsilon": config.layer_norm_epsilon,
            "hidden_dropout": config.resid_pdrop,
            "attention_dropout": config.attn_pdrop,
        }

    def embedding_dropout(self, config: Any) -> float | None:
        return config.embd_pdrop

    def weight_maps(self, config: Any, tensor_size: int) -> Iterator[WeightMap]:
        yield from module_maps("embedding.word_embeddings", "transformer.wte", split="vocabulary")
        yield from module_maps("embedding.position_embeddings", "transformer.wpe")
        for number in range(config.n_layer):
            ours, theirs = f"decoder.layers.{number}", f"transformer.h.{number}"
            by_head = {"groups": config.n_head, "fused": 3, "transposed": True}
            yield from module_maps(f"{ours}.input_layernorm", f"{theirs}.ln_1")
            yield from module_maps(
                f"{ours}.self_attention.linear_qkv", f"{theirs}.attn.c_attn", split="rows", **by_head
            )
            yield from module_maps(
                f"{ours}.self_attention.linear_proj", f"{theirs}.attn.c_proj", split="columns", transposed=True
            )
            yield from module_maps(f"{ours}.pre_mlp_layernorm", f"{theirs}.ln_2")
            yield from module_maps(f"{ours}.mlp.linear_fc1", f"{theirs}.mlp.c_fc", split="rows", transposed=True)
            yield from module_maps(f"{ours}.mlp.linear_fc2", f"{theirs}.mlp.c_proj", split="columns", transposed=True)
        yield from module_maps("decoder.final_layernorm", "transformer.ln_f")
        yield from module_maps("output_layer", "lm_head", split="vocabulary")
