"""Reads a chat template from where `data.chatTemplate` points."""

import json

from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.models.files import ModelFiles
from trainmaster_trainer.storage.locations import locate
from trainmaster_trainer.storage.paths import StoragePath, describe_missing

_FIELD = "spec.data.chatTemplate"
_NAMES = ("chat_template.jinja", "chat_template.json", "tokenizer_config.json")
_MOST_BYTES = 16 << 20


def read_chat_template(files: ModelFiles) -> str:
    if files.location.startswith("hf://") or (file := locate(files.location, files.volumes)).is_folder():
        folder = StoragePath(str(files.fetch_description()), files.location)
        file = next((folder / name for name in _NAMES if (folder / name).exists()), folder / _NAMES[0])
    if not file.exists():
        raise Failure(
            Reason.DATA_NOT_FOUND, f"{_FIELD}: it has no Jinja in it, so it is a location. {describe_missing(file)}"
        )
    return read_template_file(file)


def read_template_file(file: StoragePath) -> str:
    try:
        with file.open() as content:
            text = content.read(_MOST_BYTES).decode("utf-8-sig").replace("\r\n", "\n")
        template = json.loads(text)["chat_template"] if file.name.endswith(".json") else text
        if isinstance(template, str) and "{" in template:
            return template
    except (ValueError, LookupError, TypeError):
        pass
    raise Failure(
        Reason.INVALID_SPEC, f"{_FIELD}: {file.location} holds no chat template in UTF-8. Name a .jinja file."
    )
