"""Axolotl's data sets and their prompt strategies."""

import os

from trainmaster.api.base import Json
from trainmaster.importing import recipe, templates
from trainmaster.importing.axolotl import chats
from trainmaster.importing.axolotl.known import OF_A_DATASET
from trainmaster.importing.files import DATA_FILE, Rows, find, first_rows, location, with_columns
from trainmaster.importing.keys import Keys, Known
from trainmaster.importing.roles import CONTENT_KEYS, ROLE_KEYS, ROLES

_FILE_TYPES = {"json": "json", "csv": "csv", "parquet": "parquet", "arrow": "arrow", "text": "text"}
_REASONING = ("reasoning_content", "thinking", "reasoning")
_FORMATS = {"chatml": templates.CHATML, "llama3": templates.LLAMA3}
# For each of their layouts of pairs, the column of the prompt. All have a system column, or sides that are chats.
_PAIR_PROMPTS = {"intel": "question", "icr": "input", "ultra": "prompt", "argilla_chat": None}
_RATED_PROMPTS = {"argilla": "instruction", "intel": "question", "prompt_pairs": "prompt", "ultra": "prompt"}


def _places(entry: Keys, default_split: str) -> list[Json]:
    name, files = entry.require("path", str) or "missing", entry.names("data_files")
    source, split = location(entry, "path", name), entry.get("split", str)
    kind = entry.choice("ds_type", _FILE_TYPES)
    if source.startswith("hf://") and not (files and (name in _FILE_TYPES or all(find(entry, each) for each in files))):
        if files:
            entry.refuse("data_files", "single files of a hub data set cannot be chosen. Download them, and name them.")
        chosen = {"subset": entry.get("name", str), "revision": entry.get("revision", str)}
        chosen["split"] = split or (default_split if default_split != "train" else None)
        return [{"source": source} | {field: value for field, value in chosen.items() if value}]
    found = []
    for each in files or [name]:
        inside = os.path.join(name, each)
        named = inside if files and find(entry, inside) else each
        source = location(entry, "data_files" if files else "path", named).removeprefix("hf://")
        is_file = bool(DATA_FILE.search(source) or os.path.isfile(source) or "*" in source)
        if is_file and split not in (None, "train"):
            entry.refuse("split", "a single file cannot be sliced here. Put it in a folder of its own, and name that.")
        more = {"split": split} if split and not is_file else {}
        found.append({"source": source} | more | ({"fileType": kind} if kind and not DATA_FILE.search(source) else {}))
    return found


def _check_turns(entry: Keys) -> None:
    """Our reader knows the usual spellings of a turn, and trains on every answer through its stop token."""
    mapping = entry.section("message_property_mappings")
    for ours, spellings in (("role", ROLE_KEYS), ("content", CONTENT_KEYS)):
        mapping.choice(ours, spellings)
        entry.choice(f"message_field_{ours}", spellings)
    mapping.settle(Known())
    roles = entry.section("roles")
    for role in roles.values:
        if any(name not in ROLES.get(role, ()) for name in roles.names(role)):
            entry.refuse("roles", "other names of roles cannot be mapped. Write system, user or assistant in the rows.")
    if any(name not in ROLES["assistant"] for name in entry.names("roles_to_train")):
        entry.refuse("roles_to_train", "only the assistant's turns are trained on here. Set it to [assistant].")
    entry.choice("train_on_eos", ("turn",))
    entry.choice("train_on_eot", ("turn",))
    entry.choice("message_field_training", ("train", "training", "weight"))
    entry.choice("field_thinking", _REASONING)
    entry.choice("template_thinking_key", _REASONING)


def _plain_fields(entry: Keys, columns: dict[str, str], texts: dict[str, str], is_stated: bool) -> dict[str, str]:
    """Of a `type` that is a mapping. `texts`: its formats, as they are if they add no text around a column."""
    settings = entry.section("type")
    for key, plain in texts.items():
        if settings.get(key, str, None if is_stated else plain) != plain:
            settings.refuse(key, f"no text can be put around a column here. Write it into the rows, and set '{plain}'.")
    found = {ours: settings.get(f"field_{theirs}", str, theirs) for ours, theirs in columns.items()}
    settings.settle(Known({"the format does not use it": "field_input field_system system_format"}, _NO_SYSTEM))
    return found


_NO_SYSTEM = {"system_prompt": "it puts a text before each prompt"}


class Datasets:
    """Reads the entries of a config, which must all come to one chat template."""

    def __init__(self, keys: Keys) -> None:
        self._keys, self._draft = keys, keys.draft
        self.templates: list[str | None] = []  # for each entry; None if it has no chats
        self.has_documents = False

    def _chat_template(self, entry: Keys) -> str:
        own = chats.template_of(entry)
        return (chats.template_of(self._keys) or "") if own is None else own

    def _fine_tuning(self, entry: Keys, rows: Rows | None) -> tuple[Json, dict[str, str], str | None]:
        if isinstance(entry.values.get("type"), dict):
            texts = dict.fromkeys(("format", "no_input_format"), "{instruction}")
            columns = _plain_fields(entry, {"prompt": "instruction", "completion": "output"}, texts, is_stated=True)
            return {"format": "prompt-completion"}, columns, None
        if not entry.has("type"):
            return {"format": "tokenized"}, {name: name for name in ("input_ids", "attention_mask", "labels")}, None
        kind = entry.choice("type", ("alpaca", "chat_template", "completion"))
        if kind == "alpaca":
            return {"format": "alpaca"}, {name: name for name in ("instruction", "input", "output")}, None
        if kind == "completion":
            self.has_documents = True
            return {"format": "text"}, {"text": entry.get("field", str, "text")}, None
        _check_turns(entry)
        columns = {"messages": entry.get("field_messages", str, "messages"), "system": "system"}
        columns |= {"tools": entry.get("field_tools", str, "tools"), "images": "images", "image": "image"}
        return {"format": "chat"}, columns, self._chat_template(entry)

    def _rated(self, entry: Keys, rows: Rows | None) -> tuple[Json, dict[str, str], str | None]:
        if not (kind := entry.choice("type", [f"{name}.{layout}" for name in _FORMATS for layout in _RATED_PROMPTS])):
            return {}, {}, None
        name, layout = kind.split(".")
        columns = {"prompt": _RATED_PROMPTS[layout], "completion": "completion", "label": "label"}
        entry.differs("type", "an answer ends at its turn's closing token, and the model is exported with this format.")
        if rows and any(row.get("system") for row in rows.rows):
            return {}, columns | {"system": "system"}, templates.jinja(_FORMATS[name])
        self._draft.to_check.append(templates.KEEP_THE_COLUMNS)
        if not rows:
            entry.refuse("type", templates.UNSEEN_SYSTEM)
        return {}, columns | {"system": columns["prompt"]}, templates.OF_PAIRS + templates.jinja(_FORMATS[name])

    def _pairs(self, entry: Keys, rows: Rows | None) -> tuple[Json, dict[str, str], str | None]:
        sides = {side: side for side in ("chosen", "rejected")}
        if self._draft.get("preference.loss") == "kto":
            sides = {"completion": "completion", "label": "label"}
        if isinstance(entry.values.get("type"), dict) or not entry.has("type"):
            columns = {"prompt": "prompt"} | sides
            texts = {f"{name}_format": f"{{{name}}}" for name in columns if name != "label"}
            return {}, _plain_fields(entry, columns, texts, is_stated=False), None
        if "label" in sides:
            return self._rated(entry, rows)
        layouts = [f"{name}.{layout}" for name in _FORMATS for layout in _PAIR_PROMPTS]
        kind = entry.choice("type", ("chat_template", "chat_template.default", "chat_template.argilla_chat", *layouts))
        if kind in layouts:
            name, layout = kind.split(".")
            prompt = {"prompt": column, "system": "system"} if (column := _PAIR_PROMPTS[layout]) else {}
            return {}, prompt | sides, templates.jinja(_FORMATS[name])
        _check_turns(entry)
        columns = {side: entry.get(f"field_{side}", str, side) for side in sides}
        if kind != "chat_template.argilla_chat":
            columns["prompt"] = entry.get("field_messages", str, "messages")
        if rows and all(isinstance(rows.rows[0].get(name), str) for name in columns.values()):
            entry.refuse("type", "pairs of plain texts get no chat template here. Write the prompt as messages.")
        elif not rows:
            self._draft.to_check.append("data: a pair gets the chat template only if it has messages, not only texts.")
        return {}, columns, self._chat_template(entry)

    def _rewarded(self, entry: Keys, rows: Rows | None) -> tuple[Json, dict[str, str], str | None]:
        if not entry.has("type"):
            entry.refuse("type", "it is missing. Set bradley_terry.chat_template.")
        entry.choice("type", ("bradley_terry.chat_template",))
        columns = {"prompt": "input"} | {name: name for name in ("system", "chosen", "rejected")}
        return {}, columns, self._chat_template(entry)

    def _documents(self, entry: Keys, rows: Rows | None) -> tuple[Json, dict[str, str], str | None]:
        key = "field" if entry.choice("type", ("pretrain", "completion")) == "completion" else "text_column"
        return {}, {"text": entry.get(key, str, "text")}, None

    def _prompts(self, entry: Keys, rows: Rows | None) -> tuple[Json, dict[str, str], str | None]:
        if entry.has("type"):
            entry.refuse("type", "your own code cannot rewrite rows here. Save them with a prompt, and remove this.")
        return {}, {}, self._chat_template(entry)

    def sources(self, key: str, default_split: str = "train") -> list[Json]:
        task, found = self._draft.get("task"), []
        readers = {"preference": self._pairs, "reward": self._rewarded, "grpo": self._prompts}
        read = (readers | {"pretrain": self._documents}).get(task, self._fine_tuning)
        for entry in self._keys.entries(key):
            for place in _places(entry, default_split):
                # Reward functions are given all columns, and pre-training reads only its own.
                rows = None if task in ("grpo", "pretrain") else first_rows(place["source"])
                more, columns, template = read(entry, rows)
                self.templates.append(template)
                found.append(with_columns(place | more, columns, rows))
            if entry.name("type") not in self._draft.refusals:  # else its other keys are that type's
                entry.settle(OF_A_DATASET)
        return found


def _settle_template(keys: Keys, used: set[str]) -> None:
    if len(used) > 1:
        keys.refuse("datasets", "they have different chat templates, and a job has one. Give all the same.")
    if not used:
        keys.skip("chat_template chat_template_*", "no rows are chats; the model keeps its own template")
        return
    if template := used.pop():
        keys.draft.put("data.chatTemplate", template, "chat_template")
    keys.copy("chat_template_kwargs", "data.formatOptions", dict)
    keys.draft.put_default("data.specialTokens", "control", "chat_template")
    if "chat_template" not in keys.draft.read:
        keys.skip("chat_template chat_template_jinja", "each data set has its own")


def translate(keys: Keys) -> None:
    draft, datasets = keys.draft, Datasets(keys)
    key = "pretraining_dataset" if draft.get("task") == "pretrain" else "datasets"
    if isinstance(keys.values.get(key), str):
        keys.values[key] = [{"path": keys.values[key]}]
    keys.require(key, object)
    draft.put("data.train", datasets.sources(key), key)
    if keys.has("test_datasets"):
        draft.put("data.validation", datasets.sources("test_datasets", "test"), "test_datasets")
    recipe.hold_out(keys, "val_set_size")
    strategies = {"drop": "drop", "truncate": "truncate", "raise": "error"}
    if key == "pretraining_dataset":
        keys.differs(key, "documents are joined and then cut into sequences, and the data set is downloaded whole.")
        keys.skip("pretrain_multipack_attn pretraining_sample_concatenation streaming", "documents are always joined")
    elif datasets.has_documents:
        draft.put_default("data.overlong", "error", "sequence_len")
        keys.skip("excess_length_strategy", "Axolotl splits long texts before it applies")
        draft.to_check.append(
            "data.overlong: Axolotl splits a long text into several rows. Here such a text refuses the job, so that "
            "none is cut short. If there are any, set task: pretrain, which joins the texts and then splits them."
        )
    else:
        strategy = keys.choice("excess_length_strategy", strategies, "drop")
        keys.put("excess_length_strategy", "data.overlong", strategies.get(strategy))
    keys.skip("streaming", "rows are read once, before training")
    if key == "pretraining_dataset" or {each.get("format") for each in draft.get("data.train")} == {"text"}:
        keys.skip("train_on_inputs", "all of a text is trained on")
    _settle_template(keys, {template for template in datasets.templates if template is not None})
    chats.special_tokens(keys, only_chats=None not in datasets.templates)
