"""Known architectures, as the keys of their Hugging Face config.json."""

from dataclasses import dataclass

from trainmaster.api.base import Json
from trainmaster.api.inputs import Model, PresetName


@dataclass(frozen=True)
class Preset:
    config: Json
    tokenizer: str
    has_weights: bool = True  # at the tokenizer's location


def decoder(kind: str, layers: int, hidden: int, ffn: int, heads: int, kv_heads: int, **more: object) -> Json:
    return {
        "model_type": kind,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": ffn,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "tie_word_embeddings": False,
    } | more


_LLAMA3: Json = {
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
    "rms_norm_eps": 1e-5,
    "bos_token_id": 128000,
    "eos_token_id": 128001,
}
_LLAMA32: Json = _LLAMA3 | {
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
_QWEN25: Json = {
    "vocab_size": 152064,
    "max_position_embeddings": 131072,
    "rope_theta": 1000000.0,
    "rms_norm_eps": 1e-6,
    "bos_token_id": 151643,
    "eos_token_id": 151643,
}
_GPT2 = {"model_type": "gpt2", "n_layer": 12, "n_embd": 768, "n_head": 12, "n_positions": 1024, "vocab_size": 50257}
_BERT = {
    "num_hidden_layers": 12,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_attention_heads": 12,
    "max_position_embeddings": 512,
    "vocab_size": 30522,
}

PRESETS: dict[PresetName, Preset] = {
    "llama3-8b": Preset(decoder("llama", 32, 4096, 14336, 32, 8, **_LLAMA3), "hf://meta-llama/Meta-Llama-3-8B"),
    "llama3-70b": Preset(decoder("llama", 80, 8192, 28672, 64, 8, **_LLAMA3), "hf://meta-llama/Meta-Llama-3-70B"),
    "llama3.2-1b": Preset(decoder("llama", 16, 2048, 8192, 32, 8, **_LLAMA32), "hf://meta-llama/Llama-3.2-1B"),
    "qwen2.5-7b": Preset(decoder("qwen2", 28, 3584, 18944, 28, 4, **_QWEN25), "hf://Qwen/Qwen2.5-7B"),
    "gpt-124m": Preset(_GPT2, "hf://openai-community/gpt2"),
    "bert-110m": Preset({"model_type": "bert"} | _BERT, "hf://google-bert/bert-base-uncased"),
    "bert-110m-megatron": Preset(
        {"model_type": "megatron-bert"} | _BERT, "hf://google-bert/bert-base-uncased", has_weights=False
    ),
}


def model_location(model: Model) -> str | None:
    """Where the config, and any weights, are read from. None if the preset says it all."""
    if model.source or not (model.preset and model.pretrained):
        return model.source
    return PRESETS[model.preset].tokenizer
