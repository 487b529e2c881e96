"""Tiny vision-language models with their real processors, and plain transformers on their rows."""

import contextlib
import json

import numpy as np
import torch
import transformers
from PIL import Image

from tests.support.models import roughened, tiny_tokenizer
from trainmaster_trainer.models.images.processor import processor_class

_TEXT = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4}
_TEXT |= {"num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 512, "initializer_range": 0.1}
_TEXT |= {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 1}
_TOWER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
_QWEN_TOWER = {
    "depth": 2,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_heads": 2,
    "patch_size": 4,
    "out_hidden_size": 32,
}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}
_QWEN_TOKENS = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
_QWEN_TOKENS |= {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
_QWEN = (
    _QWEN_TOKENS,
    "<|vision_start|><|image_pad|><|vision_end|>",
    "Qwen2VL",
    {"patch_size": 4, "min_pixels": 64, "max_pixels": 1024},
    {},
)
_TILES = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
_SMOL_TOKENS = {
    "image_token": "<image>",
    "fake_image_token": "<fake_token_around_image>",
    "global_image_token": "<global-img>",
}
_SMOL_TOKENS |= {"end_of_utterance_token": "<end_of_utterance>"}
_SQUARE = {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}
_RECURRENT = {
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_HYBRID = _RECURRENT | {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"] * 2}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_DEEP = _QWEN_TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}

# The text model, the tower, the rest of the config; the tokens, what the template writes, the image processor and its
# settings, and the processor's own.
VISION_FAMILIES = {
    "idefics3": (
        {},
        _TOWER | {"image_size": 16},
        {"scale_factor": 2},
        _SMOL_TOKENS,
        "<image>",
        "Idefics3",
        _TILES,
        {"image_seq_len": 4},
    ),
    "smolvlm": (
        {},
        _TOWER | {"image_size": 16},
        {"scale_factor": 2},
        _SMOL_TOKENS,
        "<image>",
        "SmolVLM",
        _TILES,
        {"image_seq_len": 4},
    ),
    "gemma3": (
        {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"] * 2},
        _TOWER | {"image_size": 32, "vision_use_head": False},
        {"mm_tokens_per_image": 16},
        {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        "<start_of_image>",
        "Gemma3",
        {"size": {"height": 32, "width": 32}},
        {"image_seq_length": 16},
    ),
    "qwen2_vl": (_MROPE, {"depth": 2, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 4}, {}, *_QWEN),
    "qwen2_5_vl": (_MROPE, _QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]}, {}, *_QWEN),
    "qwen3_vl": (_MROPE, _DEEP, {}, *_QWEN),
    "qwen3_vl_moe": (_MROPE | _EXPERTS, _DEEP, {}, *_QWEN),
    "qwen3_5": (_MROPE | _HYBRID, _QWEN_TOWER | {"num_position_embeddings": 16}, {}, *_QWEN),
    "qwen3_5_moe": (
        _MROPE | _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 16},
        _QWEN_TOWER | {"num_position_embeddings": 16},
        {},
        *_QWEN,
    ),
    "mistral3": (
        {},
        _TOWER | {"image_size": 32, "head_dim": 8},
        {},
        {"image_token": "[IMG]", "image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"},
        "[IMG]",
        "Pixtral",
        {"size": {"longest_edge": 32}, "patch_size": 4},
        {"patch_size": 4, "spatial_merge_size": 2},
    ),
    "llava": (
        {},
        _TOWER | {"image_size": 16},
        {},
        {"image_token": "<image>"},
        "<image>\n",
        "CLIP",
        _SQUARE,
        {"patch_size": 4, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"},
    ),
}
_TEMPLATE = (
    "{%% for m in messages %%}{{ m.role }}:\n"
    "{%% for part in ([{'text': m.content}] if m.content is string else m.content) %%}"
    "{{ '%s' if part.type == 'image' else part.text }}{%% endfor %%}{{ eos_token }}{%% endfor %%}"
    "{{ 'assistant:\n' if add_generation_prompt }}"
)


def _tokenizer(kind):
    plain = tiny_tokenizer()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=plain.backend_tokenizer,
        **dict.fromkeys(("eos_token", "pad_token"), plain.eos_token),
        extra_special_tokens=VISION_FAMILIES[kind][3],
    )


def processor_of(kind, config):
    *_, written, name, of_images, own = VISION_FAMILIES[kind]
    kind_of_processor = processor_class(config.model_type)
    parts = {
        "image_processor": getattr(transformers, f"{name}ImageProcessorPil")(**of_images),
        "tokenizer": _tokenizer(kind),
    }
    parts |= dict.fromkeys({"video_processor"} & {*kind_of_processor.get_attributes()})  # which needs torchvision
    return kind_of_processor(**parts, chat_template=_TEMPLATE % written, **own)


def save_vision_model(kind, folder):
    text, tower, more, tokens = VISION_FAMILIES[kind][:4]
    tokenizer, defaults = _tokenizer(kind), transformers.AutoConfig.for_model(kind)
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in tokens.items()}
    parts = {"text_config": _TEXT | {"vocab_size": len(tokenizer) + 3} | text, "vision_config": tower}
    parts = {name: {"model_type": getattr(defaults, name).model_type} | own for name, own in parts.items()}
    stated = {name: value for name, value in ids.items() if hasattr(defaults, name)} | {"pad_token_id": 1}
    config = transformers.AutoConfig.for_model(kind, **parts, **more, **stated)
    torch.manual_seed(0)
    model = roughened(transformers.AutoModelForImageTextToText.from_config(config))
    with contextlib.suppress(AttributeError), torch.no_grad():
        model.model.multi_modal_projector.mm_input_projection_weight.normal_(std=0.1)  # Gemma's starts as zeros
    model.save_pretrained(folder)
    processor = processor_of(kind, config)
    processor.image_processor.save_pretrained(folder)
    processor.tokenizer.chat_template = processor.chat_template
    processor.tokenizer.save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(VISION_FAMILIES[kind][-1]))
    return str(folder)


def noise(seed, size=(24, 16)):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(size[1], size[0], 3), dtype=np.uint8))


def user(*parts):
    return {
        "role": "user",
        "content": [{"type": "text", "text": each} if each else {"type": "image"} for each in parts],
    }


def assistant(text):
    return {"role": "assistant", "content": [{"type": "text", "text": text}]}


def plain_inputs(processor, messages, images, generation_prompt=False):
    options = {"chat_template": processor.chat_template, "add_generation_prompt": generation_prompt}
    text = processor.tokenizer.apply_chat_template(messages, tokenize=False, **options)
    return processor(text=[text], images=[images] if images else None, return_tensors="pt", add_special_tokens=False)


def plain_log_probs(model, processor, messages, images):
    """Of the last turn's tokens, by the model's own forward pass on one row."""
    start = plain_inputs(processor, messages[:-1], images, True)["input_ids"].shape[1]
    inputs = plain_inputs(processor, messages, images)
    logits = model(**inputs, use_cache=False).logits[0, start - 1 : -1]
    return -torch.nn.functional.cross_entropy(logits, inputs["input_ids"][0, start:], reduction="none")


def plain_answer(model, processor, messages, images, limit):
    inputs = plain_inputs(processor, messages, images, True)
    written = model.generate(**inputs, max_new_tokens=limit, do_sample=False, eos_token_id=0)[
        0, inputs["input_ids"].shape[1] :
    ]
    return processor.tokenizer.decode(written[:-1] if written[-1] == 0 else written).strip()
