"""LLaMA-Factory's data sets, which dataset_info.json describes, and its template."""

import os
from dataclasses import replace
from pathlib import Path

from trainmaster.api.base import Json
from trainmaster.api.documents import InvalidManifest
from trainmaster.importing import recipe, templates
from trainmaster.importing.files import Rows, find, first_rows, local, location, read_mapping, with_columns
from trainmaster.importing.keys import LOADING, Keys, Known
from trainmaster.importing.llama_factory.formats import FORMATS
from trainmaster.importing.roles import CONTENT_KEYS, ROLE_KEYS, ROLES

_CATALOGUE = "dataset_info.json"
_OF_AN_ENTRY = Known(
    {LOADING: "ms_hub_url om_hub_url file_sha1"},
    {"num_samples": "it draws rows at random", "folder": "it reads one folder of a hub data set"},
)
_OF_COLUMNS = Known(
    {"the task does not read it": "prompt query response messages chosen rejected kto_tag system history images"},
    {"videos audios": "it trains on video or sound", "tools": "it writes tools in LLaMA-Factory's own words"},
)
_TAGS = {
    "role_tag": ROLE_KEYS,
    "content_tag": CONTENT_KEYS,
    **{f"{role}_tag": ROLES[role] for role in ("user", "assistant", "system")},
    "observation_tag": ROLES["tool"],
    "function_tag": ("function_call", "tool_call", "function"),
}
_USUAL_COLUMNS = {"prompt": "instruction", "query": "input", "response": "output", "messages": "conversations"}
_AS_CHATS = "Save the rows as chats, with formatting: sharegpt."


class Datasets:
    def __init__(self, keys: Keys, stage: str) -> None:
        self._keys, self._stage = keys, stage
        self.has_instructions = self.has_images = False
        self._folder = keys.get("dataset_dir", str, "data")
        self._catalogue = None if self._folder == "ONLINE" else self._read_catalogue()

    def _read_catalogue(self) -> Json:
        if not (file := find(self._keys, os.path.join(self._folder, _CATALOGUE))):
            self._keys.refuse(
                "dataset_dir",
                f"its {_CATALOGUE}, which describes each dataset, is not at hand. Import from the folder in which "
                "LLaMA-Factory runs, or set this to a folder that has the file.",
            )
            return {}
        self._folder = str(file.parent)
        try:
            return read_mapping(file)
        except InvalidManifest as problem:
            self._keys.refuse("dataset_dir", f"{problem}. Mend the file.")
            return {}

    def _place(self, entry: Keys, is_validation: bool) -> tuple[Json, Rows | None]:
        most, split = self._keys.get("max_samples", int, least=1), entry.get("split", str, "train")
        if name := entry.get("hf_hub_url", str):
            place = {"source": f"hf://{name}"} | ({"subset": subset} if (subset := entry.get("subset", str)) else {})
        elif name := entry.get("cloud_file_name", str):
            place = {"source": location(entry, "cloud_file_name", name)}
        else:
            if not entry.has("file_name"):
                entry.refuse(
                    "file_name", "only the Hugging Face hub, buckets and files are read. Download it, and set this."
                )
                entry.skip("script_url subset", LOADING)
            place = {"source": local(Path(self._folder, entry.get("file_name", str, "missing")))}
        rows = first_rows(place["source"])
        if entry.has("hf_hub_url") or os.path.isdir(place["source"]):
            if most and "[" in split:
                self._keys.refuse("max_samples", "a split that is a slice cannot be sliced again. Narrow the split.")
            if most or split != "train" or (is_validation and entry.has("hf_hub_url")):
                place["split"] = f"{split}[:{most}]" if most else split
        elif split != "train":
            entry.refuse("split", "a single file cannot be sliced here. Put it in a folder of its own, and name that.")
        elif most and not (rows and rows.is_all and len(rows.rows) <= most):
            self._keys.refuse(
                "max_samples",
                "a single file cannot be sliced here, and one has more rows, or they cannot be counted. Remove this "
                "key, or put the file in a folder of its own and make that its file_name.",
            )
        return place, rows

    def _instructions(self, columns: Keys, rows: Rows | None) -> dict[str, str]:
        """For Alpaca's columns, which LLaMA-Factory makes a chat of: the instruction, a line break and the input."""
        task, given, system, history = (columns.get(key, str) for key in ("prompt", "query", "system", "history"))
        given, system, history = (
            name if not rows or rows.may_fill(name) else None for name in (given, system, history)
        )
        if not task:
            columns.refuse("prompt", "it is missing. Name the column of the instruction.")
        if history:
            columns.refuse("history", f"its answers would not be trained on here. {_AS_CHATS}")
        if self._stage in ("dpo", "rm"):  # our pairs join the two in the same way
            self.has_instructions |= not system
            return {"instruction": task, "system": system or task} | ({"input": given} if given else {})
        if system and given:
            columns.refuse("system", f"a system message, an instruction and an input cannot be joined. {_AS_CHATS}")
        elif system and not (rows and any(row.get(system) for row in rows.rows)):
            columns.refuse("system", f"if it is empty in all rows, they would get no chat template. {_AS_CHATS}")
        elif given and rows and not all(given in row for row in rows.rows):
            columns.refuse("query", "some rows lack this column. Give it to all, empty where there is no input.")
        self.has_instructions |= not system
        found = {"system": system or task} | ({"context": task, "prompt": given} if given else {"prompt": task})
        return found | {"completion": columns.require("response", str)}

    def _source(self, entry: Keys, is_validation: bool) -> Json:
        place, rows = self._place(entry, is_validation)
        # Once an entry has `columns`, LLaMA-Factory reads no column that is not named there.
        columns = entry.section("columns")
        columns.values = columns.values or dict(_USUAL_COLUMNS)
        formatting = entry.choice("formatting", ("alpaca", "sharegpt", "openai"), "alpaca")
        if entry.get("ranking", bool, False) != (is_pair := self._stage in ("dpo", "rm")):
            entry.refuse(
                "ranking", "the stages dpo and rm need pairs, and the others take none. Choose another dataset."
            )
        if self._stage == "pt":
            mapping, rows = {"text": columns.require("prompt", str)}, rows if self._keys.has("packing") else None
        elif formatting == "alpaca":
            mapping = self._instructions(columns, rows)
        else:
            mapping = {"prompt" if is_pair else "messages": columns.require("messages", str)}
            mapping |= {"system": columns.get("system", str)}
        tags = entry.section("tags")
        for tag, spellings in _TAGS.items():
            tags.choice(tag, spellings)
        rated = {"chosen": "chosen", "rejected": "rejected"} if is_pair else {"label": "kto_tag"}
        mapping |= {ours: columns.require(key, str) for ours, key in rated.items() if is_pair or self._stage == "kto"}
        if images := columns.get("images", str):
            self.has_images, mapping["images"] = True, images
            if formatting == "alpaca":
                columns.refuse("images", f"an instruction with images cannot be joined to its input. {_AS_CHATS}")
            if not entry.has("hf_hub_url"):
                folder = self._keys.get("media_dir", str)
                place["imageFolder"] = local(find(entry, folder) or folder if folder else self._folder)
        if not entry.has("columns"):
            columns.values.clear()
        for section, known in ((columns, _OF_COLUMNS), (tags, Known()), (entry, _OF_AN_ENTRY)):
            section.settle(known)
        return with_columns(place, {ours: theirs for ours, theirs in mapping.items() if theirs}, rows)

    def sources(self, key: str) -> list[Json]:
        found, keys = [], self._keys
        for number, name in enumerate(keys.names(key), 1):
            entry = {"hf_hub_url": name} if self._catalogue is None else self._catalogue.get(name)
            if isinstance(entry, dict):
                found.append(self._source(Keys(entry, keys.draft, f"{key}[{keys.name(name)}]."), key != "dataset"))
            elif "dataset_dir" not in keys.draft.refusals:
                keys.refuse(key, f"its name number {number} is not in {_CATALOGUE}. Describe it there.")
        keys.skip("max_samples" * (not found) + " media_dir" * (not self.has_images), "no rows need it")
        return found


def _template(keys: Keys, stage: str, datasets: Datasets) -> None:
    draft = keys.draft
    draft.put_default("data.specialTokens", "control", "template")
    if not keys.has("template"):
        if datasets.has_instructions or keys.has("default_system"):
            keys.refuse("template", f"these rows need a named one. Choose one of: {', '.join(FORMATS)}.")
        keys.differs("template", "the tokenizer's is used as it is, and nothing after a stop token is trained on.")
        return
    form = FORMATS[keys.choice("template", FORMATS) or "chatml"]
    if keys.values.get("default_system") is not None:
        form = replace(form, default_system=keys.get("default_system", str, ""))
    thinking = keys.get("enable_thinking", bool, True) if form.thinks else True
    rates_last_turn = form.thinks and stage != "sft" and not keys.get("preserve_thinking", bool)
    keys.skip("preserve_thinking" * (stage == "sft") if form.thinks else "*_thinking", "the template does not use it")
    opening = templates.OF_PAIRS if stage in ("dpo", "rm") else templates.of_instructions("\n")
    opening *= datasets.has_instructions
    keys.put("template", "data.chatTemplate", opening + templates.jinja(form, thinking, rates_last_turn))
    if not thinking:
        keys.differs("enable_thinking", "a row with reasoning refuses the job. There, the reasoning is cut out.")
    keys.differs("template", "the model is exported with this template, which has no place for tools.")
    if form.trains_past_the_stop and stage != "rm":
        keys.differs("template", "The line break after an answer's stop token is not trained on, as it is there.")
    if datasets.has_instructions:
        draft.to_check.append(templates.KEEP_THE_COLUMNS)
    if datasets.has_images and form.image == templates.QWEN_IMAGE:
        keys.put("image_max_pixels", "model.imageProcessor.max_pixels", keys.get("image_max_pixels", int, 768 * 768))
        keys.differs("image_max_pixels", "an image is resized once, not twice, so its sides may be rounded otherwise.")
    elif datasets.has_images and not form.image:
        keys.refuse("template", "it has no place for the rows' images. Choose the one of the model's family.")


def translate(keys: Keys, stage: str) -> bool:
    """Returns whether the rows have images."""
    draft, datasets = keys.draft, Datasets(keys, stage)
    keys.require("dataset", object)
    draft.put("data.train", datasets.sources("dataset") or [{"source": "refused"}], "dataset")
    if keys.has("eval_dataset"):
        draft.put("data.validation", datasets.sources("eval_dataset"), "eval_dataset")
    recipe.hold_out(keys, "val_size")
    if draft.get("task") != "pretrain":
        draft.put_default("data.overlong", "truncate", "cutoff_len")
    if stage == "pt":
        keys.skip("template default_system *_thinking", "no rows are chats")
        keys.differs("stage", "each text has the tokenizer's own BOS and EOS. There, BOS opens each sequence.")
    else:
        keys.differs("cutoff_len", "a longer row loses its end. There, the prompt and the answer each lose a share.")
        _template(keys, stage, datasets)
    keys.skip("image_max_pixels" * (not draft.get("model.imageProcessor")), "the model's processor sizes any images")
    return datasets.has_images
