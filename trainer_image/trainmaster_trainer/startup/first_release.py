"""Resumes runs of the first release, which chose a folder's files and a chat's targets by other rules."""

from trainmaster.api.base import Json
from trainmaster_trainer.data.files.source import FileSource
from trainmaster_trainer.data.files.types import TYPES
from trainmaster_trainer.startup.inputs import Input
from trainmaster_trainer.storage.layout import CACHED
from trainmaster_trainer.storage.markers import read_commit
from trainmaster_trainer.storage.paths import StoragePath
from trainmaster_trainer.training.corpus import Corpus

_PASSED_OVER = (".", "_", "~$", "readme", "license", "dataset_info", "dataset_dict.json", "state.json")
_TOKEN_FILES = ("tokens", "trained", "ends", "text.bin")


def _was_read(file: StoragePath, folder: StoragePath, has_stated_type: bool) -> bool:
    parts = file.path.removeprefix(f"{folder.path}/").lower().split("/")
    parents = (StoragePath("/".join(file.path.split("/")[:-up]), "") for up in range(1, len(parts)))
    is_linked = file.is_local and any(parent.is_link() for parent in parents)
    is_known = has_stated_type or parts[-1].removesuffix(".gz").rpartition(".")[2] in TYPES
    return is_known and not is_linked and not any(part.startswith(_PASSED_OVER) for part in parts)


def as_this_release_sees_it(earlier: Json, fingerprint: Json, inputs: list[Input]) -> Json:
    """The record, with today's fingerprint if only the choice among unchanged files differs."""
    if "reading" in earlier or earlier.get("fingerprint") in (None, fingerprint):
        return earlier
    then = {key: value for key, value in fingerprint.items() if not key.startswith("the content of ")}
    for item in inputs:
        contents = item.contents
        if isinstance(item.source, FileSource) and (folder := item.source.selection.folder):
            files = (*item.source.files, *item.source.selection.left_out)
            contents = {
                file.location: file.digest() for file in files if _was_read(file, folder, bool(item.entry.file_type))
            }
        then |= {f"the content of {name}": digest for name, digest in contents.items()}
    return earlier | {"fingerprint": fingerprint} if then == earlier["fingerprint"] else earlier


def reading_warning(earlier: Json, corpus: Corpus, root: StoragePath) -> str | None:
    """By comparing the tokens in its cache with today's."""
    if earlier.get("reading") == corpus.reading or not earlier.get("history"):
        return None
    old, new = list[list[int]](), list[list[int]]()
    for folder in (folder for folder in (root / "cache").children() if CACHED.fullmatch(folder.name)):
        if (record := read_commit(folder)) and (
            "checksums" not in record or folder.name.startswith(tuple(corpus.keys))
        ):
            tokens = [(folder / name).checksum() for name in _TOKEN_FILES if name in record["files"]]
            (new if "checksums" in record else old).append(tokens)
    counts_differ = earlier.get("data") not in (None, corpus.counts.to_json())
    if counts_differ or (old and any(tokens not in old for tokens in new)):
        verdict = "reads them differently"
    elif not old and ("reading" in earlier or {"chat", "alpaca"} & set(corpus.formats)):
        verdict = "may read them differently"
    else:
        return None
    return (
        f"An earlier release began this run on the same rows, and this one {verdict}. Any further steps use the new "
        "reading, which `trainmaster preview` shows. For one reading throughout, give output.location a new folder."
    )
