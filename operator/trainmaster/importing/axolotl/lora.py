"""Axolotl's adapters, and which weights it trains."""

import re

from trainmaster.importing import recipe
from trainmaster.importing.files import location
from trainmaster.importing.keys import Keys, Known
from trainmaster.planning.lora_names import ALL_LINEAR

_EVERY_LAYER = re.compile(
    r"((model|language_model|text_model)\\?\.)+layers\\?\.(\[\\d\]|\\d|\[0-9\])\+\\?\.(?P<rest>.+)"
)
_GROUP = re.compile(r"\(([^()]*)\)(\??)")
# Such expressions cross every block with every projection, and so spell layers that no model has.
_NO_LAYER = re.compile(r"cross_attn\.|_checkpoint_wrapped|mlp\.[qkvo]_proj|self_attn\.(up|down|gate)_proj")
_TEXT_MODEL = re.compile(r"\^?(model\.language_model|lm_head|embed_tokens)(\.\*)?")
_MOST_ENDINGS = 256


def endings_of(expression: str) -> list[str] | None:
    """The names that a regular expression spells out below each layer of the text model. None if it says more."""
    if not (found := _EVERY_LAYER.fullmatch(expression)):
        return None
    pending, endings = [found["rest"].replace("\\.", ".")], list[str]()
    while pending and len(pending) + len(endings) < _MOST_ENDINGS:
        if group := _GROUP.search(text := pending.pop(0)):
            choices = [*group[1].split("|"), *[""] * len(group[2])]
            pending += [text[: group.start()] + choice + text[group.end() :] for choice in choices]
        else:
            endings.append(text)
    if pending or not all(re.fullmatch(r"[\w.]+", ending) for ending in endings):
        return None
    return [ending for ending in dict.fromkeys(endings) if not _NO_LAYER.search(ending)] or None


def _miss_the_tower(keys: Keys, names: list[str]) -> bool:
    """No layer of these families' towers has a name that ends in _proj."""
    is_known = re.match(r"hf://Qwen/Qwen(2-VL|3-VL|3\.5)-", keys.draft.get("model.source"))
    return bool(is_known) and all(name.endswith("_proj") for name in names)


def _targets(keys: Keys, has_images: bool) -> None:
    key, names = "lora_target_modules", list[str]()
    reaches_towers = has_images and not keys.get("freeze_mm_modules", bool)
    if keys.get("lora_target_linear", bool):
        # A name that is no linear layer's, such as embed_tokens, is added to those.
        names = [ALL_LINEAR, *(name for name in keys.names(key) if re.search("embed|lm_head", name))]
        if reaches_towers:
            keys.put("lora_target_linear", "training.vision", "train")
    elif isinstance(stated := keys.get(key), str) and stated != ALL_LINEAR:
        if not (names := endings_of(stated) or []):
            keys.refuse(key, "this expression is not a set of names in every layer. List the layers' names instead.")
    elif (names := keys.names(key)) and reaches_towers and not _miss_the_tower(keys, names):
        keys.refuse(
            key,
            "these names may also select a part of the vision tower, which is adapted whole or not at all here. "
            "Set freeze_mm_modules: true, or lora_target_linear: true.",
        )
    if names := names + keys.names("lora_target_parameters"):
        if names != [ALL_LINEAR]:
            keys.draft.put("lora.targetModules", names, key)
    elif not keys.has(key):
        keys.refuse(key, "without it PEFT chooses layers by the model's type. List them, such as [q_proj, v_proj].")


def _in_full(keys: Keys, has_images: bool) -> None:
    for key in ("load_in_4bit", "load_in_8bit"):
        if keys.get(key, bool):
            keys.refuse(key, "a quantized model is trained only through an adapter. Set adapter, or remove this.")
    keys.skip("lora_* peft_use_* bnb_config_kwargs", "there is no adapter")
    patterns = keys.values.get("unfrozen_parameters")
    is_text_model = isinstance(patterns, list) and all(_TEXT_MODEL.fullmatch(str(each)) for each in patterns)
    if is_text_model and all(part in str(patterns) for part in ("language_model", "lm_head")):
        keys.skip("unfrozen_parameters", "towers are frozen by default")
    elif has_images and not keys.get("freeze_mm_modules", bool):
        keys.put("freeze_mm_modules", "training.vision", "train")


def translate(keys: Keys, has_images: bool) -> None:
    if not has_images:
        keys.skip("freeze_mm_modules", "towers are frozen by default")
    if not keys.has("adapter"):
        _in_full(keys, has_images)
        return
    adapter = keys.choice("adapter", ("lora", "qlora"))
    if start := keys.get("lora_model_dir", str):
        keys.put("lora_model_dir", "lora.from", location(keys, "lora_model_dir", start))
        keys.skip("lora_r lora_alpha lora_target_* lora_modules_to_save peft_use_*", "the adapter has its own")
    else:
        keys.draft.put("lora.rank", keys.require("lora_r", int), "lora_r")
        keys.draft.put("lora.alpha", keys.require("lora_alpha", float), "lora_alpha")
        _targets(keys, has_images)
        keys.copy("lora_modules_to_save", "lora.alsoTrain", list)
        recipe.variant(keys, dora="peft_use_dora", rslora="peft_use_rslora")
    if keys.draft.get("task") in ("preference", "reward", "grpo"):
        keys.skip("lora_dropout", "neither tool has dropout in this task")
    else:
        keys.copy("lora_dropout", "lora.dropout", float)
    if keys.get("load_in_4bit", bool):
        keys.put("load_in_4bit", "lora.quantize", "nf4")
        keys.differs("load_in_4bit", recipe.FOUR_BITS)
    elif adapter == "qlora":
        keys.refuse("adapter", "qlora needs load_in_4bit: true. Set that, or adapter: lora.")
    if keys.get("load_in_8bit", bool):
        keys.differs("load_in_8bit", recipe.EIGHT_BITS)
    settings = keys.section("bnb_config_kwargs")
    settings.choice("bnb_4bit_quant_type", ("nf4",))
    settings.settle(Known({"it changes only how weights are rounded": "bnb_4bit_* llm_int8_has_fp16_weight"}))
