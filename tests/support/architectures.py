"""A tiny random model of any architecture, made by shrinking its default config."""

import itertools
import json
import struct

import torch
import transformers

from tests.support.models import VOCABULARY, roughened, tiny_tokenizer

LAYERS, WINDOW = 4, 9
FAMILIES = {
    "Llama 3": "llama",
    "Qwen2.5": "qwen2",
    "Qwen3": "qwen3",
    "Qwen3-MoE": "qwen3_moe",
    "Qwen3-Next": "qwen3_next",
    "Qwen3.5": "qwen3_5",
    "Gemma 2": "gemma2",
    "Gemma 3": "gemma3",
    "Gemma 4": "gemma4",
    "Mistral": "mistral",
    "Mistral 3": "mistral3",
    "Mixtral": "mixtral",
    "Phi-3": "phi3",
    "gpt-oss": "gpt_oss",
    "DeepSeek-V3": "deepseek_v3",
    "OLMo": "olmo3",
    "Granite": "granite",
    "Nemotron-H": "nemotron_h",
}
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    512: "max_position_embeddings n_positions max_seq_len",
    64: "intermediate_size ffn_dim n_inner ffn_hidden_size decoder_ffn_dim dff intermediate_size_mlp mamba_d_ssm",
    32: "hidden_size n_embd d_model embedding_size word_embed_proj_dim out_hidden_size lru_width",
    16: "head_dim global_head_dim v_head_dim moe_intermediate_size shared_expert_intermediate_size q_lora_rank "
    "kv_lora_rank moe_shared_expert_intermediate_size shared_intermediate_size chunk_size mamba_chunk_size "
    "mamba_head_dim mamba_d_head expert_ffn_hidden_size prefix_dense_intermediate_size",
    WINDOW: "sliding_window attention_window_size window_size",
    8: "qk_rope_head_dim qk_nope_head_dim linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input "
    "ssm_state_size mamba_d_state state_size rotary_dim",
    LAYERS: "num_hidden_layers n_layer n_layers num_layers decoder_layers depth num_attention_heads n_head n_heads "
    "num_heads decoder_attention_heads num_local_experts num_experts n_routed_experts linear_num_value_heads "
    "mamba_num_heads mamba_n_heads",
    2: "num_key_value_heads num_experts_per_tok linear_num_key_heads",
    1: "n_group topk_group n_groups first_k_dense_replace",
}
_SMALL = {key: size for size, keys in _SIZES.items() for key in keys.split()}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 10000.0}
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_GEMMA4 = {"num_kv_shared_layers": 2, "final_logit_softcapping": 3.0, "global_head_dim": 32}
# What the published models have, and the default configs do not.
_AS_PUBLISHED = {
    "llama": {"rope_parameters": _LLAMA3 | {"original_max_position_embeddings": 64}},
    "phi3": {"rope_parameters": _LONGROPE, "original_max_position_embeddings": 16, "sliding_window": WINDOW},
    "gemma4_text": _GEMMA4,
    "gemma4": {
        "vision_config": {
            "hidden_size": 32,
            "intermediate_size": 32,
            "num_hidden_layers": 1,
            "position_embedding_size": 8,
        }
    },
    "granite": {"logits_scaling": 4.0, "embedding_multiplier": 3.0, "residual_multiplier": 0.5},
    "qwen2_moe": {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 4, "layer_types": None},
    "phimoe": {"sliding_window": WINDOW},
    "qwen3_5_text": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 0]}},
}

_LONG = {"max_position_embeddings": 2048}
# For `save_tiny`: the heads and windows of the real models, by which the attention kernel is chosen.
PUBLISHED_HEADS = {
    "gemma3_text": _LONG | {"head_dim": 256, "sliding_window": 512},
    "gemma4_text": _LONG | {"head_dim": 256, "global_head_dim": 512, "sliding_window": 512},
    "deepseek_v3": _LONG | {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
}


def _shrunk(config):
    content, small = config.to_dict(), {}
    layers = getattr(config, "num_hidden_layers", None)
    for key, value in content.items():
        if key in config.sub_configs and value:
            small[key] = _shrunk(getattr(config, key)) | {"model_type": value.get("model_type")}
        elif key in _SMALL and type(value) is int:
            small[key] = _SMALL[key]
        elif key.endswith(("token_id", "token_index")) and value is not None:
            small[key] = 0 if key[:3] in ("bos", "eos", "pad") else VOCABULARY - 1
        elif isinstance(value, list) and len(value) == layers and not isinstance(value[0], list | dict):
            kinds = list(itertools.islice(itertools.cycle(dict.fromkeys(value)), LAYERS))
            small[key] = [_SMALL[key]] * LAYERS if key in _SMALL else kinds
        elif type(value) is float and any(part in key for part in ("drop", "jitter")):
            small[key] = 0.0
    if "qk_rope_head_dim" in small:
        small |= {"num_key_value_heads": LAYERS}
        small.pop("head_dim", None)
    return small | {"initializer_range": 0.1} | _AS_PUBLISHED.get(config.model_type, {})


def own_class(config):
    is_multimodal = (
        "text_config" in config.sub_configs and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    )
    return transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM


def load(folder):
    """In the source's own class, with nothing missing."""
    auto = own_class(transformers.AutoConfig.from_pretrained(folder))
    model, found = auto.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not found["missing_keys"]
    return model


def save_tiny(kind, folder, **changes):
    config = transformers.AutoConfig.for_model(kind, **_shrunk(transformers.AutoConfig.for_model(kind)) | changes)
    with torch.device("meta"):
        assert own_class(config).from_config(config).num_parameters() < 30e6, "it cannot be made tiny"
    torch.manual_seed(0)
    model = roughened(own_class(config).from_config(config))
    for name, buffer in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "layer_scalar")):  # stored, and easily forgotten
            buffer += 0.1 * torch.rand_like(buffer)
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def token_rows(lengths=(40, 12, 25, 33)):
    """Some are longer than the window and RoPE's threshold, and they share a prefix."""
    rolls = torch.Generator().manual_seed(0)
    rows = [[5, 6, 7, *torch.randint(1, 300, (length - 3,), generator=rolls).tolist()] for length in lengths]
    return [{"input_ids": tokens, "labels": [-100] * 4 + tokens[4:]} for tokens in rows]


def plain_loss(model, rows):
    """One row at a time, from the model's own logits."""
    logits = [model(input_ids=torch.tensor([row["input_ids"][:-1]]), use_cache=False).logits[0] for row in rows]
    return torch.nn.functional.cross_entropy(
        torch.cat(logits), torch.tensor([each for row in rows for each in row["labels"][1:]])
    )


def on_rows(source, rows_file, steps=3):
    training = {"maxSteps": steps, "globalBatchSize": 4, "sequenceLength": 64}
    return {"model": {"source": source}, "data": {"train": [{"source": rows_file}]}, "training": training}


def write_empty_model(folder, config):
    """Sparse files of zeros, so that loading is real and the disk is not."""
    config = transformers.AutoConfig.for_model(**config)
    config.save_pretrained(folder)
    with torch.device("meta"):
        tensors = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    # In shards, as on the hub: Linux may refuse to map one file that is larger than its memory.
    files, total = {}, 0
    for name, tensor in tensors.items():
        files[name] = f"model-{total // 5_000_000_000:05d}.safetensors"
        total += 2 * tensor.numel()
    for shard in set(files.values()):
        header, end = {}, 0
        for name, tensor in ((name, each) for name, each in tensors.items() if files[name] == shard):
            offsets = [end, end := end + 2 * tensor.numel()]
            header[name] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": offsets}
        text = json.dumps(header).encode()
        with (folder / shard).open("wb") as file:
            file.truncate(file.write(struct.pack("<Q", len(text)) + text) + end)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return str(folder)
