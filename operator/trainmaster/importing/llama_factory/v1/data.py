"""The data sets of LLaMA-Factory's v1 trainer, which go through the model's own chat template."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from trainmaster.api.base import Json
from trainmaster.api.documents import InvalidManifest
from trainmaster.importing import templates
from trainmaster.importing.files import Rows, find, first_rows, local, location, read_mapping, with_columns
from trainmaster.importing.keys import Keys, Known
from trainmaster.importing.templates import CHATML

_KEY = "train_dataset"
_AS_CHATS = "Save the rows as conversations, with converter: sharegpt."
_MEDIA = {"images", "videos", "audios"}
# A hub model's template cannot be read offline. For one question and its answer, these give the same text.
FAMILIES = {
    r"Qwen/Qwen2\.5-[\d.]+B-Instruct": replace(CHATML, default_system=templates.QWEN_SYSTEM),
    r"Qwen/Qwen3-[\d.]+B(-A\d+B)?": replace(CHATML, thinks=True),
    r"Qwen/Qwen3-[\d.]+B(-A\d+B)?-Instruct-2507": CHATML,
    r"Qwen/Qwen3\.5-[\d.]+B(-A\d+B)?": replace(CHATML, thinks=True, trims=True),
}


@dataclass(frozen=True)
class _Dataset:
    entry: Keys
    source: Json
    has_instructions: bool
    drawn: int | None  # the rows of one of its epochs, if they can be counted
    is_sampled: bool


def _entries(keys: Keys) -> list[Keys]:
    name, described = keys.require(_KEY, str) or "missing", {}
    file = find(keys, name)
    if not name.endswith(".yaml"):
        return [Keys({"path": name, "source": "local" if file else "hf_hub"}, keys.draft, f"{_KEY}.")]
    if not file:
        keys.refuse(_KEY, "this file, which describes the data sets, is not at hand. Import from its folder.")
        return []
    try:
        described = read_mapping(file)
    except InvalidManifest as problem:
        keys.refuse(_KEY, f"{problem}. Mend the file.")
    if not (described and all(isinstance(each, dict) for each in described.values())):
        keys.refuse(_KEY, "each name in its file must have a mapping with a path.")
        return []
    return [Keys(each, keys.draft, f"{_KEY}[{keys.name(str(name))}].") for name, each in described.items()]


def _place(entry: Keys) -> Json:
    name, split = entry.require("path", str) or "missing", entry.get("split", str, "train")
    if entry.choice("source", ("hf_hub", "local"), "hf_hub") != "local":
        source = location(entry, "path", name)
    else:
        source = local(find(entry, name) or name)
        if split != "train" and not Path(source).is_dir():
            entry.refuse("split", "a single file cannot be sliced here. Put it in a folder of its own, and name that.")
    return {"source": source} | ({"split": split} if split != "train" else {})


def _instructions(entry: Keys, rows: Rows | None) -> dict[str, str]:
    """As a chat of the instruction with its input right behind it. See templates.of_instructions."""
    if not rows:
        entry.refuse("converter", templates.UNSEEN_SYSTEM)
        return {}
    if "system" in rows.columns:
        entry.refuse("converter", f"a system message, an instruction and an input cannot be joined. {_AS_CHATS}")
    has_input = "input" in rows.columns and rows.may_fill("input")
    if has_input and not all("input" in row for row in rows.rows):
        entry.refuse("converter", "some rows have no input. Give that column to all, empty where there is none.")
    asked = {"context": "instruction", "prompt": "input"} if has_input else {"prompt": "instruction"}
    return {"system": "instruction", **asked, "completion": "output"}


def _chats(entry: Keys, rows: Rows | None, column: str) -> dict[str, str]:
    """Their batch counts answers, and ours chats. Under max_steps that decides how much is trained on."""
    chats = [chat for row in (rows.rows if rows else ()) if isinstance(chat := row.get(column), list)]
    turns = [[turn for turn in chat if isinstance(turn, dict)] for chat in chats]
    contents = (turn.get("content") for chat in turns for turn in chat)
    parts = (part for content in contents if isinstance(content, list) for part in content)
    if any(isinstance(part, dict) and part.get("type") not in ("text", "reasoning") for part in parts):
        entry.refuse("path", "its images, video, sound or calls are spelled as only v1 reads them. See docs/chats.md.")
    if rows and len(chats) < len(rows.rows):
        entry.refuse("converter", f"the rows have no list of {column}. Only v1's fine-tuning is imported.")
    answering = ("assistant", "gpt", "function_call")
    has_several = any(sum(turn.get("role", turn.get("from")) in answering for turn in chat) > 1 for chat in turns)
    if has_several and entry.draft.get("training.maxSteps"):
        entry.refuse("path", "v1's steps count answers, and ours whole chats. Set num_train_epochs, not max_steps.")
    elif has_several or not (rows and rows.is_all):
        entry.differs("path", "a batch counts chats. There it counts answers, so longer chats take more steps.")
    return {"messages": column, "tools": "tools"}


def _dataset(entry: Keys) -> _Dataset:
    place = _place(entry)
    rows, converter = first_rows(place["source"]), entry.choice("converter", ("alpaca", "sharegpt"))
    if converter == "alpaca":
        columns = _instructions(entry, rows)
    else:
        columns = _chats(entry, rows, "conversations" if converter else "messages")
    if rows and _MEDIA & set(rows.columns):
        entry.refuse("path", "v1's rows with images, video or sound are not imported. Leave those columns out.")
    size, weight = entry.get("size", int, least=1), entry.get("weight", float, least=0)
    drawn = size or (len(rows.rows) if rows and rows.is_all else None)
    entry.settle(Known(no_equal={"streaming": "it takes 1,000 rows for an epoch"}))
    return _Dataset(
        entry,
        with_columns(place, columns, rows),
        converter == "alpaca",
        int(drawn * weight) if drawn and weight else drawn,
        bool(size or weight),
    )


def _mixed(keys: Keys, datasets: list[_Dataset]) -> list[Json]:
    """v1 draws `size` rows once, with repeats. Until its first epoch ends, that is a mix in those proportions."""
    if not (sampled := [each.entry for each in datasets if each.is_sampled]):
        return [each.source for each in datasets]
    counts, steps = [each.drawn or 0 for each in datasets], keys.draft.get("training.maxSteps")
    is_a_mix = all(counts) and steps and steps * keys.draft.get("training.globalBatchSize") <= sum(counts)
    for entry in sampled:
        key = "size" if entry.has("size") else "weight"
        if is_a_mix:
            entry.differs(key, "its share of the rows is the same, but none repeats before all have been seen.")
        else:
            entry.refuse(
                key,
                "it trains on a random draw of the rows. That has an equal only if all data sets can be counted, and "
                "max_steps ends within the first epoch. Save the draw as a file, and name that.",
            )
    return [each.source | ({"weight": each.drawn} if is_a_mix and counts[1:] else {}) for each in datasets]


def _stored_template(folder: str) -> str:
    with suppress(OSError, UnicodeError):
        return Path(folder, "chat_template.jinja").read_text(encoding="utf-8")
    with suppress(InvalidManifest):
        if isinstance(stored := read_mapping(Path(folder, "tokenizer_config.json")).get("chat_template"), str):
            return stored
    return ""


def _template(keys: Keys, kinds: set[bool]) -> None:
    """`kinds`: for the data sets, whether they have instructions. v1 turns thinking off for an answer without any."""
    draft, key, source = keys.draft, "custom_chat_template", keys.draft.get("model.source")
    text = keys.get(key, str, "") or _stored_template(source)
    form = next((form for names, form in FAMILIES.items() if re.fullmatch(f"hf://{names}", source)), None)
    can_think = "enable_thinking" in text if text else bool(form and form.thinks)
    keys.differs(_KEY, "training ends at an answer's stop token. Any line break after it is trained on there.")
    if True not in kinds:
        keys.copy(key, "data.chatTemplate", str)
    elif text:
        keys.put(key, "data.chatTemplate", templates.of_instructions("") + text)
    elif form and False not in kinds:
        keys.put(key, "data.chatTemplate", templates.of_instructions("") + templates.jinja(form, thinking=False))
        keys.differs(_KEY, "The exported template has no place for tools or reasoning, unlike the model's own.")
        can_think = False
    else:
        keys.refuse(key, "alpaca rows need the template's text. Give it here, or download the model and name its path.")
    if True in kinds:
        draft.to_check.append(templates.KEEP_THE_COLUMNS)
    if can_think:
        draft.put_default("data.formatOptions", {"enable_thinking": False}, key)
        keys.differs(_KEY, "Thinking is off, also in the export. If rows have reasoning, remove data.formatOptions.")
    elif not (text or form):
        draft.to_check.append("data.formatOptions: v1 sets enable_thinking: false. Do so if the template has it.")


def translate(keys: Keys) -> None:
    datasets = [_dataset(entry) for entry in _entries(keys)]
    keys.draft.put("data.train", _mixed(keys, datasets) or [{"source": "refused"}], _KEY)
    keys.draft.put_default("data.overlong", "truncate", "cutoff_len")
    _template(keys, {each.has_instructions for each in datasets})
