"""What the planner knows of each `model_type`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Architecture:
    is_understood: bool = True  # its weights, memory and FLOPs can be counted
    is_gated: bool = False  # Llama's kind of block: RMS norms, RoPE and a gated feed-forward layer
    is_encoder: bool = False
    is_splittable: bool = False  # by tensor parallelism, and by Megatron
    only_classifies: bool = False
    has_qkv_bias: bool = False
    has_qk_norm: bool = False
    has_sentence_head: bool = False
    is_gpt2_style: bool = False  # Conv1D in place of Linear, and a GELU made of plain operations


ARCHITECTURES = {
    "llama": Architecture(is_gated=True, is_splittable=True),
    "mistral": Architecture(is_gated=True),
    "qwen2": Architecture(is_gated=True, is_splittable=True, has_qkv_bias=True),
    "qwen3": Architecture(is_gated=True, has_qk_norm=True),
    "gpt2": Architecture(is_splittable=True, is_gpt2_style=True),
    "bert": Architecture(is_encoder=True, is_splittable=True, has_sentence_head=True),
    "megatron-bert": Architecture(is_encoder=True, is_splittable=True),
    **dict.fromkeys(
        ("roberta", "xlm-roberta", "camembert", "mpnet"), Architecture(is_encoder=True, only_classifies=True)
    ),
}
UNKNOWN = Architecture(is_understood=False)
