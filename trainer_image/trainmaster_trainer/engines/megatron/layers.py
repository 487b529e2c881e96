"""The layers that go into Megatron's models: Transformer Engine's, or Megatron's own with torch's attention."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from megatron.core.transformer.transformer_layer import TransformerLayer
from megatron.core.utils import make_viewless_tensor
from torch.nn.attention.bias import causal_lower_right

from trainmaster_trainer.engines.attention import Pack, attend
from trainmaster_trainer.engines.megatron.families import megatron_family
from trainmaster_trainer.models.description import ModelDescription


@dataclass
class PackParams(PackedSeqParams):
    """Carries a Pack to our attention. Without a qkv_format, Megatron passes it on and does nothing else with it."""

    pack: Pack | None = None


def context_chunks(rank: int, size: int) -> tuple[int, int]:
    """A sequence is cut into 2 x size chunks. Each rank takes an early and a late one, for equal work."""
    return rank, 2 * size - 1 - rank


class Norm:
    """Torch's norms. Megatron's own wrapper refuses sequence parallelism, though all that it needs is this mark."""

    def __new__(cls, config: Any, hidden_size: int, eps: float, **_: Any) -> Any:
        norm = (torch.nn.RMSNorm if config.normalization == "RMSNorm" else torch.nn.LayerNorm)(hidden_size, eps=eps)
        for parameter in norm.parameters():
            vars(parameter)["sequence_parallel"] = config.sequence_parallel
        return norm


class TorchAttention(torch.nn.Module):
    """In place of Megatron's local attention, which holds the whole score matrix and knows no packs."""

    def __init__(self, config: Any, attn_mask_type: AttnMaskType, **_: Any) -> None:
        super().__init__()
        self._dropout, self._context = config.attention_dropout, config.context_parallel_size
        self._causal = attn_mask_type == AttnMaskType.causal

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        *_: Any,
        packed_seq_params: Any = None,
        **__: Any,
    ) -> torch.Tensor:
        """From (tokens, rows, heads, size) to (tokens, rows, heads x size)."""
        dropout = self._dropout if self.training else 0.0
        # Each tensor rank has other heads, and so needs other random numbers.
        with tensor_parallel.get_cuda_rng_tracker().fork() if dropout else contextlib.nullcontext():
            if self._context > 1:
                output = self._across_ranks(query, key, value, dropout)
            else:
                query, key, value = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
                pack = packed_seq_params.pack if packed_seq_params else None
                output = attend(query, key, value, pack, self._causal, None, dropout, None)
        return output.transpose(0, 1).flatten(2).contiguous()

    def _across_ranks(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, dropout: float
    ) -> torch.Tensor:
        group, size = parallel_state.get_context_parallel_group(), self._context
        held = [chunk for rank in range(size) for chunk in context_chunks(rank, size)]

        def whole(tensor: torch.Tensor) -> torch.Tensor:
            chunks = tensor_parallel.gather_from_sequence_parallel_region(tensor.contiguous(), group=group).chunk(
                2 * size
            )
            ordered = torch.cat([chunks[held.index(number)] for number in range(2 * size)])
            return ordered.permute(1, 2, 0, 3).repeat_interleave(query.shape[2] // tensor.shape[2], dim=1)

        keys, values, outputs = whole(key), whole(value), []
        for number, part in zip(
            context_chunks(group.rank(), size), query.permute(1, 2, 0, 3).chunk(2, dim=2), strict=True
        ):
            seen = (number + 1) * part.shape[2]
            mask = causal_lower_right(part.shape[2], seen)
            outputs.append(F.scaled_dot_product_attention(part, keys[:, :, :seen], values[:, :, :seen], mask, dropout))
        return torch.cat(outputs, dim=2).transpose(1, 2)


class PostNormLayer(TransformerLayer):
    """BERT's original layer. Each norm is counted to the sublayer after it, so the modules are a pre-norm layer's."""

    def forward(
        self, hidden_states: torch.Tensor, packed_seq_params: Any = None, **_: Any
    ) -> tuple[torch.Tensor, None]:
        add = self.mlp_bda(self.training, self.config.bias_dropout_fusion)
        hidden = self.input_layernorm(hidden_states)
        if self.layer_number == 1:  # that was the embeddings' norm, which their dropout follows
            hidden = F.dropout(hidden, self.hidden_dropout, self.training)
        attended = self.self_attention(hidden, attention_mask=None, packed_seq_params=packed_seq_params)
        hidden = self.pre_mlp_layernorm(add(attended, hidden, self.hidden_dropout))
        hidden = add(self.mlp(hidden), hidden, self.hidden_dropout)
        return make_viewless_tensor(hidden, requires_grad=hidden.requires_grad, keep_graph=True), None


def block_spec(
    config: Any, model: ModelDescription, has_engine: bool, packed: bool, chunk: int | None
) -> TransformerBlockSubmodules:
    norm: Any = Norm
    is_post_norm = megatron_family(model.config).is_post_norm
    layer = gpt_layer_specs.get_gpt_layer_local_spec()
    if has_engine:
        from megatron.core.extensions import transformer_engine

        norm, local = transformer_engine.TENorm, layer
        layer = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec()
        if is_post_norm:  # its residual needs the norm's output, which the fused layers keep to themselves
            layer.submodules.self_attention.submodules.linear_qkv = transformer_engine.TEColumnParallelLinear
            layer.submodules.mlp.submodules.linear_fc1 = transformer_engine.TEColumnParallelLinear
            layer.submodules.sharded_state_dict_keys_map = local.submodules.sharded_state_dict_keys_map
    parts = layer.submodules
    if not has_engine or is_post_norm:
        parts.input_layernorm = parts.pre_mlp_layernorm = norm
    if not has_engine or packed:
        parts.self_attention.submodules.core_attention = TorchAttention
    if model.is_encoder:
        parts.self_attention.params["attn_mask_type"] = AttnMaskType.no_mask
    if is_post_norm:
        layer.module = PostNormLayer
    return TransformerBlockSubmodules([layer] * get_num_layers_to_build(config, chunk), layer_norm=norm)
