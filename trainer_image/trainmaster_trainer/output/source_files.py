"""An export's config, tokenizer and processor files: the source's own bytes, except for what training changed.

Saving them through transformers would write what only its newest releases read correctly.
"""

import copy
import json
import shutil
from pathlib import Path

import tokenizers
import torch
import transformers

from trainmaster.api.base import Json
from trainmaster_trainer.data.chats.tokenizer import ChatTokenizer
from trainmaster_trainer.models.config import as_config
from trainmaster_trainer.models.description import ModelDescription, position_limit
from trainmaster_trainer.models.files import FOR_SERVING

_OF_A_TOKENIZER = (
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "vocab.json", "vocab.txt", "merges.txt"),
    *("tekken.json", "*.model", "*.tiktoken", "chat_template.j*", "additional_chat_templates/*.jinja"),
)
_OF_A_MODEL = ("*processor*.json", "generation_config.json")


def _copy(source: Path | None, folder: Path, patterns: tuple[str, ...]) -> None:
    for file in (file for pattern in patterns for file in source.glob(pattern) if file.is_file()) if source else ():
        (target := folder / file.relative_to(source or "")).parent.mkdir(exist_ok=True)
        shutil.copyfile(file, target)


def _read(file: Path) -> Json:
    return json.loads(file.read_bytes()) if file.exists() else {}


def _update(file: Path, content: Json) -> None:
    """Leaves a file alone that already says this."""
    if not file.exists() or _read(file) != json.loads(json.dumps(content)):
        file.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _with_changes(content: Json, before: Json, after: Json) -> Json:
    changed = {key: value for key, value in after.items() if before.get(key) != value}
    nested = {
        key: _with_changes(content.get(key) or {}, before[key], after[key])
        for key in changed
        if key.endswith("_config")
    }
    return content | changed | nested


def write_config(folder: Path, model: ModelDescription, dtype: torch.dtype) -> None:
    stated = {key: value for key, value in model.origin.config.items() if key != "quantization_config"}
    if model.origin.folder is None:  # a preset leaves much to defaults, which releases of transformers differ in
        stated = {key: value for key, value in model.config.to_diff_dict().items() if key != "rope_parameters"} | stated
    content = _with_changes(stated, as_config(stated).to_dict(), model.config.to_dict())
    content["architectures"] = [type(model.skeleton()).__name__]
    name = str(dtype).removeprefix("torch.")
    if not content.keys() & {"dtype", "torch_dtype"} and dtype != torch.float32:
        content["torch_dtype"] = name
    content |= dict.fromkeys(content.keys() & {"dtype", "torch_dtype"}, name)
    _copy(model.origin.folder, folder, ("config.json", *FOR_SERVING))
    _update(folder / "config.json", content)


def write_text_settings(folder: Path, model: ModelDescription) -> None:
    """The tokenizer, and generation settings that stop where training taught the model to."""
    _copy(model.origin.folder, folder, _OF_A_MODEL if model.writes_text else _OF_A_MODEL[:1])
    if model.image_processor and model.image_processor.overrides:
        _write_image_processor(folder, model.image_processor.overrides)
    if model.tokenizer is not None:
        _write_tokenizer(folder, model)
    if model.classifies:  # for an adapter, which has no config.json
        (folder / "labels.json").write_text(json.dumps(list(model.config.id2label.values())))
    if model.pooling:
        model.pooling.write(folder, model.text_config.hidden_size, _embedded_length(model))
    if model.writes_text:
        _write_generation(folder / "generation_config.json", model)


def _embedded_length(model: ModelDescription) -> int:
    """The source's, unless training has used another."""
    own = (model.pooling and model.pooling.most_tokens) or min(
        model.tokenizer.model_max_length, position_limit(model.text_config)
    )
    return model.length_limit if model.cuts_inputs or model.length_limit > own else own


def _write_image_processor(folder: Path, overrides: Json) -> None:
    """Its settings are in a file of their own, or in the whole processor's."""
    if (own := folder / "preprocessor_config.json").exists():
        _update(own, _read(own) | overrides)
    if "image_processor" in (whole := _read(file := folder / "processor_config.json")):
        _update(file, whole | {"image_processor": whole["image_processor"] | overrides})


def _write_tokenizer(folder: Path, model: ModelDescription) -> None:
    tokenizer, origin, file = model.tokenizer, model.origin, folder / "tokenizer_config.json"
    source, template = origin.tokenizer_folder, model.exported_template or tokenizer.chat_template
    if not (
        source and (source / file.name).exists() and ((source / "tokenizer.json").exists() or not model.adds_tokens)
    ):
        tokenizer = copy.copy(tokenizer)
        tokenizer.chat_template = template
        tokenizer.save_pretrained(folder)  # a bare vocabulary
        return
    _copy(source, folder, _OF_A_TOKENIZER)
    settings = _read(file)
    if not (source == origin.folder and (folder / "config.json").exists()):  # which would tell the class
        settings.setdefault("tokenizer_class", type(tokenizer).__name__)
    is_pooled = model.classifies or model.pooling
    if is_pooled and not settings.get("pad_token"):  # the one that config.json names
        settings["pad_token"] = tokenizer.pad_token or tokenizer.eos_token
    if is_pooled and tokenizer.padding_side != "right":  # which would move a row's positions
        settings["padding_side"] = "right"
    if model.classifies and model.cuts_inputs:
        settings["model_max_length"] = model.length_limit
    if template != origin.chat_template:
        settings |= _write_chat_template(folder, template, "chat_template" in settings)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")) if model.adds_tokens else None
    if backend:
        known = backend.get_added_tokens_decoder()
        added = {
            number: token for number, token in sorted(tokenizer.added_tokens_decoder.items()) if number not in known
        }
        backend.add_tokens(list(added.values()))
        backend.save(str(folder / "tokenizer.json"))
        if "added_tokens_decoder" in settings:
            settings["added_tokens_decoder"] |= {str(number): token.__getstate__() for number, token in added.items()}
    _update(file, settings)


def _write_chat_template(folder: Path, template: str | dict[str, str], is_in_settings: bool) -> Json:
    """Returns what tokenizer_config.json must say of it."""
    for name in ("chat_template.json", "chat_template.jinja"):
        (folder / name).unlink(missing_ok=True)
    shutil.rmtree(folder / "additional_chat_templates", ignore_errors=True)
    if isinstance(template, dict):
        return {"chat_template": [{"name": name, "template": text} for name, text in template.items()]}
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    return {"chat_template": template} if is_in_settings else {}


def _write_generation(file: Path, model: ModelDescription) -> None:
    generation = copy.deepcopy(model.generation) or transformers.GenerationConfig.from_model_config(model.config)
    if not file.exists():
        generation.to_json_file(file)
    stops = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
    taught = [] if model.tokenizer is None else [model.tokenizer.eos_token_id, *ChatTokenizer(model).stop_tokens()]
    if new := [token for token in taught if token not in (None, *stops)]:
        _update(
            file, _read(file) | {"eos_token_id": [each for each in dict.fromkeys([*stops, *new]) if each is not None]}
        )
