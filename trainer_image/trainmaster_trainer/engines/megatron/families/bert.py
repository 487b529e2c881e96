"""BERT, post-norm and pre-norm."""

from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F

from trainmaster.api.base import Json
from trainmaster_trainer.engines.megatron.families.base import MegatronFamily, unsupported
from trainmaster_trainer.engines.megatron.naming import WeightMap, module_maps


class Bert(MegatronFamily):
    def __init__(self, is_post_norm: bool) -> None:
        self.is_post_norm = is_post_norm

    def settings(self, config: Any, fused: bool) -> Json:
        if config.hidden_act != "gelu":
            raise unsupported(f"BERT with activation {config.hidden_act}")
        return {
            "activation_func": F.gelu,
            "ffn_hidden_size": config.intermediate_size,
            "layernorm_epsilon": config.layer_norm_eps,
            "hidden_dropout": config.hidden_dropout_prob,
            "attention_dropout": config.attention_probs_dropout_prob,
        }

    def embedding_dropout(self, config: Any) -> float | None:
        return 0.0 if self.is_post_norm else None  # the first layer applies it, after the embeddings' norm

    def weight_maps(self, config: Any, tensor_size: int) -> Iterator[WeightMap]:
        post_norm, last_norm = self.is_post_norm, "bert.embeddings.LayerNorm"
        yield from module_maps("embedding.word_embeddings", "bert.embeddings.word_embeddings", split="vocabulary")
        yield from module_maps("embedding.position_embeddings", "bert.embeddings.position_embeddings")
        yield from module_maps("embedding.tokentype_embeddings", "bert.embeddings.token_type_embeddings")
        for number in range(config.num_hidden_layers):
            ours, theirs = f"encoder.layers.{number}", f"bert.encoder.layer.{number}"
            projections = (f"{theirs}.attention.self.{part}" for part in ("query", "key", "value"))
            yield from module_maps(f"{ours}.input_layernorm", last_norm if post_norm else f"{theirs}.attention.ln")
            yield from module_maps(
                f"{ours}.self_attention.linear_qkv", *projections, split="rows", groups=config.num_attention_heads
            )
            yield from module_maps(
                f"{ours}.self_attention.linear_proj", f"{theirs}.attention.output.dense", split="columns"
            )
            yield from module_maps(
                f"{ours}.pre_mlp_layernorm", f"{theirs}.attention.output.LayerNorm" if post_norm else f"{theirs}.ln"
            )
            yield from module_maps(f"{ours}.mlp.linear_fc1", f"{theirs}.intermediate.dense", split="rows")
            yield from module_maps(f"{ours}.mlp.linear_fc2", f"{theirs}.output.dense", split="columns")
            last_norm = f"{theirs}.output.LayerNorm"
        yield from module_maps("encoder.final_layernorm", last_norm if post_norm else "bert.encoder.ln")
        yield from module_maps("lm_head.dense", "cls.predictions.transform.dense")
        yield from module_maps("lm_head.layer_norm", "cls.predictions.transform.LayerNorm")
        yield WeightMap("output_layer.weight", ("cls.predictions.decoder.weight",), "vocabulary")
        yield WeightMap("output_layer.bias", ("cls.predictions.bias",), "vocabulary")
        yield from module_maps("pooler.dense", "bert.pooler.dense")
        yield from module_maps("binary_head", "cls.seq_relationship")
