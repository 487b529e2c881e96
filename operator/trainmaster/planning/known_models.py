"""The hub's most fine-tuned models, so that a job is checked without a network. Only sizes are given here."""

import functools
import json
import re
from pathlib import Path

from trainmaster.api.base import Json
from trainmaster.api.inputs import Model
from trainmaster.planning.measured import MeasuredShape, Measurement
from trainmaster.planning.presets import PRESETS, decoder
from trainmaster.planning.shapes import Shape

MEASUREMENTS = Path(__file__).with_name("measurements.json")  # written by `make generate`
_CHANGES_NO_SIZE = re.compile(r"rope_|max_position_embeddings|router_aux_loss_coef|output_router_logits|use_cache")
_TIED: Json = {"tie_word_embeddings": True}
_QWEN3: Json = {"head_dim": 128}
_GEMMA: Json = _TIED | {"head_dim": 256}
_GPT_OSS: Json = {"head_dim": 64, "num_experts_per_tok": 4}
_META = "(meta-llama|NousResearch|unsloth)"


def _sized(kind: str, *sizes: int, **more: object) -> Json:
    """Layers, width, feed-forward width, heads, key-value heads and vocabulary."""
    layers, hidden, ffn, heads, kv_heads, vocabulary = sizes
    return decoder(kind, layers, hidden, ffn, heads, kv_heads, vocab_size=vocabulary, **more)


def _gemma3(*sizes: int, head: int) -> Json:
    vision = {"num_hidden_layers": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16}
    vision |= {"image_size": 896, "patch_size": 14, "vision_use_head": False}
    text = _sized("gemma3_text", *sizes, 262208, head_dim=head, **_TIED)
    return {"model_type": "gemma3", "text_config": text, "vision_config": vision}


KNOWN_MODELS: dict[str, Json] = {
    rf"{_META}/(Meta-)?Llama-3(\.1)?-8B(-Instruct)?|deepseek-ai/DeepSeek-R1-Distill-Llama-8B": PRESETS[
        "llama3-8b"
    ].config,
    rf"{_META}/(Meta-)?Llama-3(\.[13])?-70B(-Instruct)?": PRESETS["llama3-70b"].config,
    rf"{_META}/Llama-3\.2-1B(-Instruct)?": PRESETS["llama3.2-1b"].config,
    rf"{_META}/Llama-3\.2-3B(-Instruct)?": _sized("llama", 28, 3072, 8192, 24, 8, 128256, **_TIED),
    rf"{_META}/Llama-2-7b(-chat)?-hf": _sized("llama", 32, 4096, 11008, 32, 32, 32000),
    rf"{_META}/Llama-2-13b(-chat)?-hf": _sized("llama", 40, 5120, 13824, 40, 40, 32000),
    r"TinyLlama/TinyLlama-1\.1B-Chat-v1\.0": _sized("llama", 22, 2048, 5632, 32, 4, 32000),
    r"HuggingFaceTB/SmolLM2-135M(-Instruct)?": _sized("llama", 30, 576, 1536, 9, 3, 49152, **_TIED),
    r"HuggingFaceTB/SmolLM2-360M(-Instruct)?": _sized("llama", 32, 960, 2560, 15, 5, 49152, **_TIED),
    r"HuggingFaceTB/SmolLM2-1\.7B(-Instruct)?": _sized("llama", 24, 2048, 8192, 32, 32, 49152, **_TIED),
    r"Qwen/Qwen2(\.5)?-0\.5B(-Instruct)?": _sized("qwen2", 24, 896, 4864, 14, 2, 151936, **_TIED),
    r"Qwen/Qwen2(\.5)?-1\.5B(-Instruct)?": _sized("qwen2", 28, 1536, 8960, 12, 2, 151936, **_TIED),
    r"deepseek-ai/DeepSeek-R1-Distill-Qwen-1\.5B": _sized("qwen2", 28, 1536, 8960, 12, 2, 151936),
    r"Qwen/Qwen2\.5-3B(-Instruct)?": _sized("qwen2", 36, 2048, 11008, 16, 2, 151936, **_TIED),
    r"Qwen/Qwen2(\.5(-Coder)?)?-7B(-Instruct)?|deepseek-ai/DeepSeek-R1-Distill-Qwen-7B": PRESETS["qwen2.5-7b"].config,
    r"Qwen/Qwen2\.5-14B(-Instruct)?": _sized("qwen2", 48, 5120, 13824, 40, 8, 152064),
    r"Qwen/Qwen2\.5-32B(-Instruct)?": _sized("qwen2", 64, 5120, 27648, 40, 8, 152064),
    r"Qwen/Qwen2\.5-72B(-Instruct)?": _sized("qwen2", 80, 8192, 29568, 64, 8, 152064),
    r"Qwen/Qwen3-0\.6B(-Base)?": _sized("qwen3", 28, 1024, 3072, 16, 8, 151936, **_QWEN3, **_TIED),
    r"Qwen/Qwen3-1\.7B(-Base)?": _sized("qwen3", 28, 2048, 6144, 16, 8, 151936, **_QWEN3, **_TIED),
    r"Qwen/Qwen3-4B(-Base|-(Instruct|Thinking)-2507)?": _sized(
        "qwen3", 36, 2560, 9728, 32, 8, 151936, **_QWEN3, **_TIED
    ),
    r"Qwen/Qwen3-8B(-Base)?": _sized("qwen3", 36, 4096, 12288, 32, 8, 151936, **_QWEN3),
    r"Qwen/Qwen3-14B(-Base)?": _sized("qwen3", 40, 5120, 17408, 40, 8, 151936, **_QWEN3),
    r"Qwen/Qwen3-32B": _sized("qwen3", 64, 5120, 25600, 64, 8, 151936, **_QWEN3),
    r"Qwen/Qwen3-30B-A3B(-Base|-(Instruct|Thinking)-2507)?": _sized(
        "qwen3_moe",
        48,
        2048,
        6144,
        32,
        4,
        151936,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        **_QWEN3,
    ),
    r"Qwen/Qwen3\.5-4B(-Base)?": _sized("qwen3_5_text", 32, 2560, 9216, 16, 4, 248320, head_dim=256, **_TIED),
    r"Qwen/Qwen3\.5-9B(-Base)?": _sized("qwen3_5_text", 32, 4096, 12288, 16, 4, 248320, head_dim=256),
    r"mistralai/Mistral-7B(-Instruct)?-v0\.[12]": _sized("mistral", 32, 4096, 14336, 32, 8, 32000),
    r"mistralai/Mistral-7B(-Instruct)?-v0\.3": _sized("mistral", 32, 4096, 14336, 32, 8, 32768),
    r"mistralai/Mixtral-8x7B(-Instruct)?-v0\.1": _sized("mixtral", 32, 4096, 14336, 32, 8, 32000, num_local_experts=8),
    r"google/gemma-2-2b(-it)?": _sized("gemma2", 26, 2304, 9216, 8, 4, 256000, **_GEMMA),
    r"google/gemma-2-9b(-it)?": _sized("gemma2", 42, 3584, 14336, 16, 8, 256000, **_GEMMA),
    r"google/gemma-3-270m(-it)?": _sized("gemma3_text", 18, 640, 2048, 4, 1, 262144, **_GEMMA),
    r"google/gemma-3-1b-(it|pt)": _sized("gemma3_text", 26, 1152, 6912, 4, 1, 262144, **_GEMMA),
    r"google/gemma-3-4b-(it|pt)": _gemma3(34, 2560, 10240, 8, 4, head=256),
    r"google/gemma-3-12b-(it|pt)": _gemma3(48, 3840, 15360, 16, 8, head=256),
    r"google/gemma-3-27b-(it|pt)": _gemma3(62, 5376, 21504, 32, 16, head=128),
    r"microsoft/Phi-3(-mini-(4|128)k|\.5-mini)-instruct": _sized("phi3", 32, 3072, 8192, 32, 32, 32064),
    r"microsoft/phi-4": _sized("phi3", 40, 5120, 17920, 40, 10, 100352),
    r"openai/gpt-oss-20b": _sized("gpt_oss", 24, 2880, 2880, 64, 8, 201088, num_local_experts=32, **_GPT_OSS),
    r"openai/gpt-oss-120b": _sized("gpt_oss", 36, 2880, 2880, 64, 8, 201088, num_local_experts=128, **_GPT_OSS),
    r"deepseek-ai/DeepSeek-(V3(\.1)?(-Base|-0324)?|R1(-0528)?)": _sized(
        "deepseek_v3", 61, 7168, 18432, 128, 128, 129280
    ),
    r"(openai-community/)?gpt2": PRESETS["gpt-124m"].config,
    r"(distilbert/)?distilgpt2": PRESETS["gpt-124m"].config | {"n_layer": 6},
    r"(google-bert/)?bert-base-uncased": PRESETS["bert-110m"].config,
}


@functools.cache
def _measurement(pattern: str) -> Measurement | None:
    stored = json.loads(MEASUREMENTS.read_bytes()).get(pattern)
    return Measurement.model_validate(stored) if stored else None


def expected_shape(model: Model) -> Shape | None:
    """What can be known without reading any file."""
    if model.preset:
        return Shape.of(PRESETS[model.preset].config, model.config)
    repository = (model.source or "").rstrip("/")
    pattern = next((each for each in KNOWN_MODELS if re.fullmatch(f"hf://({each})", repository, re.IGNORECASE)), "")
    config = KNOWN_MODELS.get(pattern, {})
    config = config.get("text_config", config)
    if (measurement := _measurement(pattern)) and all(map(_CHANGES_NO_SIZE.match, model.config)):
        return MeasuredShape.from_measurement(config, measurement)
    return Shape.of(config, model.config)
