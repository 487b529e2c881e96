"""The files that a config names: where they are, and what the rows of those at hand hold."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from trainmaster.api.base import Json
from trainmaster.api.documents import InvalidManifest, load_documents
from trainmaster.api.locations import BUCKET_FORMS, BUCKET_SCHEMES
from trainmaster.api.manifest import read_bounded
from trainmaster.importing.keys import Keys

DATA_FILE = re.compile(r"\.(jsonl?|csv|tsv|parquet|arrow|txt|gz|zst)$")
_REPOSITORY = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_BETWEEN_ROWS = re.compile(r"[\s,\[\]]*")
_OTHER_SPELLINGS = {"gcs": "gs", "abfs": "az"}
_SAMPLE = 32 << 20  # characters


def read_mapping(file: Path) -> Json:
    """Of YAML or JSON."""
    content = read_bounded(file, "config")
    try:
        found = [json.loads(content)]  # YAML does not take all JSON, such as that with tabs
    except (ValueError, RecursionError):
        found = [each for each in load_documents(content, str(file)) if each is not None]
    if len(found) != 1 or not isinstance(found[0], dict):
        raise InvalidManifest(f"{file}: it must hold one mapping of keys to values")
    return found[0]


def find(keys: Keys, name: str) -> Path | None:
    """Both tools start from the working folder. That is often one above the config, so those are tried next."""
    path = Path(os.path.expanduser(name))
    places = (path, *(folder / path for folder in keys.draft.file.absolute().parents))
    return next((place for place in places if os.path.exists(place)), None)


def local(path: Path | str) -> str:
    """A location cannot have `..` in it."""
    text = os.path.normpath(os.path.expanduser(path))
    return os.path.abspath(text) if text.startswith("..") else text


def location(keys: Keys, key: str, name: str) -> str:
    """As in both tools, a name is on the hub unless there is such a file or folder."""
    scheme, is_url, rest = name.partition("://")
    if is_url:
        scheme = _OTHER_SPELLINGS.get(scheme, scheme)
        if scheme in BUCKET_SCHEMES and re.fullmatch(r"[^@?]+", rest):  # an account or a token has no place in ours
            if scheme == "az":
                keys.draft.to_check.append("az://: name the storage account in env, as AZURE_STORAGE_ACCOUNT_NAME.")
            return f"{scheme}://{rest}"
        keys.refuse(key, f"only the hub, files and buckets are read. Give a path, or one of {BUCKET_FORMS}.")
        return "refused"
    # A folder above the config may well be called gpt2 or json by chance.
    if (path := find(keys, name)) and ("/" in name or "." in name or os.path.exists(name)):
        return local(path)
    return f"hf://{name}" if _REPOSITORY.fullmatch(name) and not DATA_FILE.search(name) else local(name)


@dataclass(frozen=True)
class Rows:
    """The first rows of a file."""

    rows: list[Json]
    is_all: bool

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row))

    def may_fill(self, column: str) -> bool:
        return not self.is_all or any(row.get(column) for row in self.rows)


def first_rows(source: str) -> Rows | None:
    """Of a JSON array or JSON lines. None for any other source, which preparation will judge."""
    if not (source.endswith((".json", ".jsonl")) and os.path.isfile(source)):
        return None
    try:
        with open(source, encoding="utf-8-sig") as file:
            text = file.read(_SAMPLE)
    except (OSError, UnicodeError):
        return None
    rows, place, decoder = [], 0, json.JSONDecoder()
    while (gap := _BETWEEN_ROWS.match(text, place)) and (place := gap.end()) < len(text):
        try:
            row, place = decoder.raw_decode(text, place)
        except (ValueError, RecursionError):
            break
        rows.append(row)
    is_all = place == len(text) < _SAMPLE
    return Rows(rows, is_all) if rows and all(isinstance(row, dict) for row in rows) else None


def with_columns(source: Json, columns: dict[str, str], rows: Rows | None, also_read: tuple[str, ...] = ()) -> Json:
    """The other tool reads only the columns that it is told to. Ours would use some others, and refuse the rest."""
    renamed = {ours: theirs for ours, theirs in columns.items() if ours != theirs}
    unread = [name for name in (rows.columns if rows else ()) if name not in (*columns.values(), *also_read)]
    return source | ({"columns": renamed} if renamed else {}) | ({"ignoreColumns": unread} if unread else {})
