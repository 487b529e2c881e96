"""Resumes runs that an earlier release began, with the settings, files and tokens that they began with."""

from typing import TypeGuard

from trainmaster.api.base import Json
from trainmaster.api.spec import Spec
from trainmaster_trainer.data.corpus import Corpus
from trainmaster_trainer.data.files.source import FileSource
from trainmaster_trainer.data.files.types import TYPES
from trainmaster_trainer.output.record import RunRecord
from trainmaster_trainer.run.inputs import Input
from trainmaster_trainer.storage.layout import CACHED
from trainmaster_trainer.storage.markers import FORMAT_VERSION, read_commit
from trainmaster_trainer.storage.paths import StoragePath

_PASSED_OVER = (".", "_", "~$", "readme", "license", "dataset_info", "dataset_dict.json", "state.json")
_TOKEN_FILES = ("tokens", "trained", "ends", "text.bin")


def began_earlier(record: RunRecord | None) -> TypeGuard[RunRecord]:
    return record is not None and record.began_in_format < FORMAT_VERSION


def with_its_settings(spec: Spec, record: RunRecord) -> Spec:
    """Up to format version 2 the length did not follow the rows, and longer rows were cut without asking."""
    length = spec.training.sequence_length or record.fingerprint["training.sequenceLength"]
    overlong = spec.data.overlong or (None if spec.kind.reads_documents else "truncate")
    training, data = spec.training.model_copy(update={"sequence_length": length}), spec.data
    return spec.model_copy(update={"training": training, "data": data.model_copy(update={"overlong": overlong})})


def _was_read(file: StoragePath, folder: StoragePath, has_stated_type: bool) -> bool:
    parts = file.path.removeprefix(f"{folder.path}/").lower().split("/")
    parents = (StoragePath("/".join(file.path.split("/")[:-up]), "") for up in range(1, len(parts)))
    is_linked = file.is_local and any(parent.is_link() for parent in parents)
    is_known = has_stated_type or parts[-1].removesuffix(".gz").rpartition(".")[2] in TYPES
    return is_known and not is_linked and not any(part.startswith(_PASSED_OVER) for part in parts)


def as_this_release_sees_it(earlier: RunRecord | None, fingerprint: Json, inputs: list[Input]) -> RunRecord | None:
    """Format version 1 chose a folder's files by other rules. If only that differs, it gets today's fingerprint."""
    if not earlier or earlier.began_in_format != 1 or earlier.fingerprint == fingerprint:
        return earlier
    then = {key: value for key, value in fingerprint.items() if not key.startswith("the content of ")}
    for item in inputs:
        contents = item.contents
        if isinstance(item.source, FileSource) and (folder := item.source.selection.folder):
            files = (*item.source.files, *item.source.selection.left_out)
            contents = {
                file.location: file.sampled_digest(256 << 20)
                for file in files
                if _was_read(file, folder, bool(item.entry.file_type))
            }
        then |= {f"the content of {name}": digest for name, digest in contents.items()}
    return earlier.model_copy(update={"fingerprint": fingerprint}) if then == earlier.fingerprint else earlier


def reading_warning(earlier: RunRecord | None, corpus: Corpus, root: StoragePath) -> str | None:
    """By comparing the tokens in its cache with today's."""
    if not (began_earlier(earlier) and earlier.history) or earlier.reading == corpus.reading:
        return None
    old, new = list[list[int]](), list[list[int]]()
    for folder in (folder for folder in (root / "cache").children() if CACHED.fullmatch(folder.name)):
        if (record := read_commit(folder)) and (
            "checksums" not in record or folder.name.startswith(tuple(corpus.keys))
        ):
            tokens = [(folder / name).checksum() for name in _TOKEN_FILES if name in record["files"]]
            (new if "checksums" in record else old).append(tokens)
    counts_differ = earlier.data not in (None, corpus.counts.to_json())
    if counts_differ or (old and any(tokens not in old for tokens in new)):
        verdict = "reads them differently"
    elif not old and (earlier.reading > 1 or {"chat", "alpaca"} & set(corpus.formats)):
        verdict = "may read them differently"
    else:
        return None
    return (
        f"An earlier release began this run on the same rows, and this one {verdict}. Any further steps use the new "
        "reading, which `trainmaster preview` shows. For one reading throughout, give output.location a new folder."
    )
