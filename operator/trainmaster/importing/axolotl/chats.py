"""Axolotl's chat templates and special tokens."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from trainmaster.api.documents import InvalidManifest
from trainmaster.importing import recipe, templates
from trainmaster.importing.files import find, local, read_mapping
from trainmaster.importing.keys import Keys, Known
from trainmaster.importing.templates import CHATML, DEEPSEEK, GEMMA, LLAMA3, LLAMA4, PHI, Format

_TURN = "<|START_OF_TURN_TOKEN|><|{}_TOKEN|>"
_END = "{}<|END_OF_TURN_TOKEN|>"
FORMATS = {
    "chatml": CHATML,
    "cohere": Format(
        _TURN.format("SYSTEM") + _END, _TURN.format("USER") + _END, _TURN.format("CHATBOT"), _END, "{bos}", trims=True
    ),
    "deepseek_v2": replace(DEEPSEEK, system="{}\n\n"),
    "falcon_h1": replace(CHATML, prefix="{bos}"),
    "gemma": replace(GEMMA, trims=True),
    "gemma3": replace(GEMMA, trims=True, image="<start_of_image>"),
    "gemma3n": replace(GEMMA, trims=True),
    "llama3": replace(LLAMA3, trims=True, trims_system=True),
    "llama4": replace(LLAMA4, trims_system=True),
    "phi_3": replace(PHI, prefix="{bos}"),
    "phi_35": PHI,
    "qwen_25": replace(CHATML, default_system=templates.QWEN_SYSTEM),
    "qwen2_vl": replace(CHATML, default_system="You are a helpful assistant.", image=templates.QWEN_IMAGE),
}
# Axolotl's copies of a publisher's template: the models that have it themselves, and one to take it from.
PUBLISHED = {
    "qwen3": (r"Qwen/Qwen3-[\d.]+B(-A\d+B)?", "Qwen/Qwen3-8B"),
    "qwen3_5": (r"Qwen/Qwen3\.5-\d\d+B(-A\d+B)?", "Qwen/Qwen3.5-27B"),
    "gemma4": (r"google/gemma-4-.*-it", "google/gemma-4-31B-it"),
    "gemma4_unified": (r"google/gemma-4-.*-it", "google/gemma-4-31B-it"),
    "pixtral": (r"mistral-community/pixtral-12b", "mistral-community/pixtral-12b"),
    "llava": (r"llava-hf/llava-1\.5-.*", "llava-hf/llava-1.5-7b-hf"),
}
_DEFAULT, _FALLBACK = "tokenizer_default", "tokenizer_default_fallback_"
# The tokenizers of hub models cannot be read offline. These families' BOS, EOS and unknown tokens are known.
_OWN_TOKENS = {
    r"(meta-llama|NousResearch|codellama|TinyLlama|openlm-research|mistralai|mistral-community)/"
    r"(Llama-2|CodeLlama|TinyLlama|open_llama|Mi[sx]tral).*": ("<s>", "</s>", "<unk>"),
    r"(meta-llama|NousResearch)/(Meta-)?Llama-3\.\d-\d+B-Instruct": ("<|begin_of_text|>", "<|eot_id|>", None),
    r"(meta-llama|NousResearch)/(Meta-)?Llama-3(\.\d)?-\d+B": ("<|begin_of_text|>", "<|end_of_text|>", None),
    r"EleutherAI/(pythia|gpt-).*|(openai-community/)?gpt2.*": ("<|endoftext|>",) * 3,
    r"Qwen/Qwen[23].*-Instruct.*": (None, "<|im_end|>", None),
}
_SPECIAL = ("bos_token", "eos_token", "unk_token")


def template_of(keys: Keys) -> str | None:
    """As `data.chatTemplate` takes it, and empty for the tokenizer's. None if these keys name none."""
    if text := keys.get("chat_template_jinja", str):
        keys.choice("chat_template", ("jinja",))
        return text if "{" in text else local(find(keys, text) or text)
    if str(keys.values.get("chat_template")).startswith(_FALLBACK):
        keys.differs("chat_template", "the tokenizer's is used. If it has none, preparation asks for one.")
        return ""
    name = keys.choice("chat_template", (_DEFAULT, *FORMATS, *PUBLISHED))
    if name in PUBLISHED:
        owners, example = PUBLISHED[name]
        keys.differs(
            "chat_template",
            "the publisher's template stands for Axolotl's copy, and may trim white space that the copy keeps. All "
            "that follows its generation prompt is trained on, also an empty reasoning.",
        )
        return "" if re.fullmatch(f"hf://{owners}", keys.draft.get("model.source")) else f"hf://{example}"
    return templates.jinja(FORMATS[name]) if name in FORMATS else name and ""


def _own_tokens(source: str) -> dict[str, str | None]:
    if source.startswith("hf://"):
        known = (tokens for names, tokens in _OWN_TOKENS.items() if re.fullmatch(f"hf://({names})", source))
        return dict(zip(_SPECIAL, next(known, ()), strict=False))
    with suppress(InvalidManifest):
        stored = read_mapping(Path(source, "tokenizer_config.json"))
        return {key: each.get("content") if isinstance(each := stored.get(key), dict) else each for key in _SPECIAL}
    return {}


def special_tokens(keys: Keys, only_chats: bool) -> None:
    draft, tokens = keys.draft, keys.section("special_tokens")
    own = _own_tokens(draft.get("model.tokenizer") or draft.get("model.source"))
    template = draft.get("data.chatTemplate") or ""
    for key in filter(tokens.has, _SPECIAL):
        token = tokens.get(key, str, "")
        if token == own.get(key):
            tokens.skip(key, "the tokenizer's own")
        elif key == "eos_token" and only_chats and token in template and key not in template:
            tokens.skip(key, "the token that ends a turn becomes a stop token")
        else:
            tokens.refuse(
                key,
                "special tokens cannot be replaced here. Remove it if it is the tokenizer's own, or else save a "
                "tokenizer with it and name that in tokenizer_config.",
            )
    recipe.added_tokens(tokens, "additional_special_tokens", tokens.get("additional_special_tokens", list, []))
    recipe.added_tokens(keys, "tokens", keys.get("tokens", list, []))
    tokens.settle(Known({"rows are packed here, and never padded": "pad_token"}))
    keys.skip("eot_tokens", "the token that ends a turn becomes a stop token")
