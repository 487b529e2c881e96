"""Chooses the files of a folder. Each one is read, or left out for a reason that is shown."""

import re
from dataclasses import dataclass, field

from fsspec.utils import glob_translate

from trainmaster.api.inputs import DataSource
from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.data.files.types import TYPES, type_of
from trainmaster_trainer.storage.layout import without_outputs
from trainmaster_trainer.storage.locations import locate
from trainmaster_trainer.storage.paths import StoragePath, describe_missing

NOT_DATA, PROGRAM = "not data", "a program or its settings"
UNKNOWN_TYPE, NO_SPLIT = "of an unknown type", "of no split"
_BESIDE_DATA = re.compile(
    r"(^|/)(\.|~\$|__macosx/|((readme|licen[sc]e)(\.(md|txt|rst))?|_success|dataset_(infos?|dict)\.json)$)",
    re.IGNORECASE,
)
_NEVER_ROWS = re.compile(
    r"(\.(png|jpe?g|gif|svg|webp|bmp|tiff?|avif|md5|sha\d+|crc|lock|cff|bib|pyc)|(sha\d+|md5)sums)$", re.IGNORECASE
)
_PROGRAM = re.compile(r"\.(py|ipynb|sh|ya?ml|toml)$", re.IGNORECASE)
_SPLIT_WORD = re.compile(r"(?<![a-z])(train(ing)?|valid(ation)?|val|dev|test(ing)?|eval(uation)?)(?![a-z])")
_SHARD = re.compile(r"data/([\w.]+)-\d{5}-of-\d{5}")


@dataclass
class Selection:
    files: list[StoragePath]
    left_out: dict[StoragePath, str] = field(default_factory=dict)
    folder: StoragePath | None = None
    doubtful: list[StoragePath] = field(default_factory=list)  # left out, though they may be meant as data


def find_files(entry: DataSource, spec_field: str, role: str, volumes: dict[str, str]) -> Selection:
    path = locate(entry.source, volumes)
    if path.is_folder():
        found = _of_folder(path, entry, spec_field, role)
        problem = f"{entry.source} holds no file that ends in {', '.join(TYPES)}. For others, set fileType."
    elif entry.split:
        raise Failure(
            Reason.DATA_NOT_FOUND, f"{spec_field}.split: {entry.source} is no folder. Name one, or leave split out."
        )
    elif path.exists():
        return Selection([path])
    else:
        matches = without_outputs(path.matches(), path.before_wildcards())
        hidden = {file: NOT_DATA for file in matches if file.name.startswith(".")}
        found = Selection([file for file in matches if file not in hidden], hidden)
        problem = f"{describe_missing(path)} Fix the path."
    if not found.files:
        raise Failure(Reason.DATA_NOT_FOUND, f"{spec_field}.source: {problem}")
    return found


def _of_folder(folder: StoragePath, entry: DataSource, spec_field: str, role: str) -> Selection:
    files = {file.path.removeprefix(f"{folder.path}/"): file for file in without_outputs(folder.glob("**"), folder)}
    left_out = {name: NOT_DATA for name in files if _BESIDE_DATA.search(name)}
    for name in (name for name in files if files[name].name == "state.json"):
        if listed := (files[name].read_json() or {}).get("_data_files"):  # by save_to_disk, which leaves caches too
            prefix = name.removesuffix("state.json")
            own = {f"{prefix}{each['filename']}" for each in listed}
            left_out |= {other: NOT_DATA for other in files if other.startswith(prefix) and other not in own}
    for name in (name for name in files if name not in left_out and not (entry.file_type or type_of(files[name]))):
        left_out[name] = NOT_DATA if _NEVER_ROWS.search(name) else PROGRAM if _PROGRAM.search(name) else UNKNOWN_TYPE
    splits = _splits([name for name in files if name not in left_out], "dataset_dict.json" in files)
    wanted = _wanted_splits(set(splits.values()), entry, spec_field, role)
    left_out |= {
        name: f"of the split {split}" if split else NO_SPLIT for name, split in splits.items() if split not in wanted
    }
    chosen = [name for name in files if name not in left_out]
    is_declared = "dataset_dict.json" in files or any(map(_SHARD.match, splits))
    kin = {_apart_from_its_split(name) for name in chosen if splits[name]}

    def is_doubtful(name: str) -> bool:
        """`datasets` takes any name with such a word for a split's, as it does dev-ops.jsonl."""
        if name not in splits:
            return left_out[name] == UNKNOWN_TYPE
        if not splits[name]:
            return not (entry.split or role == "validation") or not (is_declared or "" in kin)
        is_plain = _apart_from_its_split(name) in ("", *kin)
        return not (is_declared or entry.split or (kin and is_plain))

    reasons = {files[name]: reason for name, reason in left_out.items()}
    return Selection(
        [files[name] for name in chosen], reasons, folder, [files[name] for name in filter(is_doubtful, left_out)]
    )


def _apart_from_its_split(name: str) -> str:
    """Empty for test-00.jsonl and test/any.jsonl, and alike for squad_train.json and squad_dev.json."""
    *folders, own = name.lower().split("/")
    if any(map(_SPLIT_WORD.fullmatch, folders)):
        return ""
    return re.sub(
        r"[\W\d_]|(?<![a-z])of(?![a-z])", "", _SPLIT_WORD.sub("", " ".join([*folders, own.partition(".")[0]]))
    )


def _splits(names: list[str], is_saved: bool) -> dict[str, str]:
    """Each file's split, by the patterns of `datasets`. Empty for a file that has none."""
    if is_saved:
        return {name: name.partition("/")[0] for name in names}
    if any(map(_SHARD.match, names)):
        return {name: shard[1] if (shard := _SHARD.match(name)) else "" for name in names}
    from datasets import data_files  # takes a second, which a single file need not pay

    for by_split in (data_files.DEFAULT_PATTERNS_SPLIT_IN_DIR_NAME, data_files.DEFAULT_PATTERNS_SPLIT_IN_FILENAME):
        patterns = {str(split): re.compile("|".join(map(glob_translate, globs))) for split, globs in by_split.items()}
        found = {name: next((split for split, each in patterns.items() if each.match(name)), "") for name in names}
        if any(found.values()):
            return found
    return dict.fromkeys(names, "")


def _wanted_splits(present: set[str], entry: DataSource, spec_field: str, role: str) -> set[str]:
    if entry.split:
        wanted = {name.strip() for name in entry.split.partition("[")[0].split("+")}
        if wanted == {"train"} and present == {""}:
            return present
    elif len(present) <= 1:
        return present
    else:
        # Files of no split are read rather than lost, unless they would be validated on beside a validation split.
        wanted = present & ({role} if role == "validation" and role in present else {role, ""}) or {role}
    if not wanted <= present:
        listed = ", ".join(sorted(split or "train" for split in present))
        raise Failure(Reason.DATA_NOT_FOUND, f"{spec_field}.split: {entry.source} has the splits {listed}. Name one.")
    return wanted
