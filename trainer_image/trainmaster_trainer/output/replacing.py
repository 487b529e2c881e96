"""Replaces model/ or adapter/ so that it loads at every moment, and keeps what the user has put or changed there.

The new files are written and committed in a folder beside it, and then moved in one by one, since a bucket cannot
rename a folder. New shards have names of their own, so the switch is the move of one file: the index, or the only
weights. A later launch finishes what a kill has cut short.
"""

import contextlib
import re
from collections.abc import Callable, Iterator

from trainmaster.api.base import Json
from trainmaster_trainer.output.folder import OutputFolder
from trainmaster_trainer.output.scores import digest
from trainmaster_trainer.runtime.world import World
from trainmaster_trainer.storage.layout import NEXT_EXPORT
from trainmaster_trainer.storage.markers import (
    MARKER,
    MARKER_FILES,
    UNFINISHED_MARKER,
    commit,
    read_marker,
    write_versioned,
)
from trainmaster_trainer.storage.paths import StoragePath
from trainmaster_trainer.storage.signed import beside, is_ours

Warn = Callable[[str], None]
_LOADED_FIRST = ("model.safetensors", "model.safetensors.index.json")
_SAMPLE_BYTES = 32 << 20  # all of any file but the weights


def is_weights(name: str) -> bool:
    return name.endswith((".safetensors", ".safetensors.index.json", "prompts.json"))


def file_digests(folder: StoragePath) -> dict[str, str]:
    return {file: (folder / file).sampled_digest(_SAMPLE_BYTES) for file in folder.sizes()}


def commit_digest(marker: Json) -> str:
    """What another job pins of an export."""
    return digest(
        marker.get("weightsStep"), {name: each for name, each in marker.get("digests", {}).items() if is_weights(name)}
    )


def unchanged_files(folder: StoragePath, marker: Json) -> list[str]:
    """Those of the marker's that are still as they were written."""
    sizes, digests = folder.sizes(), marker.get("digests", {})
    same_size = (name for name, size in marker.get("files", {}).items() if sizes.get(name) == size)
    return [
        name
        for name in same_size
        if name not in digests or (folder / name).sampled_digest(_SAMPLE_BYTES) == digests[name]
    ]


def read_export(folder: StoragePath) -> Json | None:
    """None unless its weights are whole. Its other files are the user's to edit."""
    marker = read_marker(folder)
    weights = {name for name in marker["files"] if is_weights(name)} if marker else set()
    return marker if marker and weights <= set(unchanged_files(folder, marker)) else None


def missing_from(folder: StoragePath) -> list[str]:
    return [f"{folder.name}/{file}" for file in (read_marker(folder) or {})["files"].keys() - folder.sizes().keys()]


@contextlib.contextmanager
def replacing(output: OutputFolder, name: str, record: Json, world: World, warn: Warn) -> Iterator[StoragePath]:
    """Entered by all ranks. Gives the folder to write the new files in."""
    staged, target = output.root / f".next-{name}-w{output.writer}", output.root / name

    def finish() -> None:
        staged.publish()
        digests = file_digests(staged)
        output.check_lock()
        commit(staged, record | {"digests": digests, "replaces": unchanged_files(target, read_marker(target) or {})})
        _switch(output, staged, target, warn)

    try:
        yield staged
        world.on_leader(finish)
    except BaseException:
        with contextlib.suppress(OSError):  # half a model may be what fills the disk
            if world.is_leader and not (staged / MARKER).exists():
                staged.remove_files(".*")
        raise


def recover_renames(output: OutputFolder, warn: Warn) -> None:
    named = [(match, folder) for folder in output.root.children() if (match := NEXT_EXPORT.fullmatch(folder.name))]
    for match, staged in sorted(named, key=lambda item: int(item[0][2])):
        output.check_lock()
        _switch(output, staged, output.root / match[1], warn)


def _switch(output: OutputFolder, staged: StoragePath, target: StoragePath, warn: Warn) -> None:
    if marker := read_marker(staged):
        if target.is_folder():  # a kill may have cut the last write of its marker short
            target.remove_files(UNFINISHED_MARKER)
        ours, present = marker.pop("replaces"), target.sizes()
        waiting = marker["files"].keys() & staged.sizes().keys()
        for name in sorted(waiting, key=lambda name: (name in _LOADED_FIRST, name)):
            file = target / name
            if name in present and name not in ours and file.sampled_digest(_SAMPLE_BYTES) != marker["digests"][name]:
                file = _beside_the_users(output, file, warn)
            (staged / name).move_to(file)
        for name in present.keys() - marker["files"].keys():
            if name in _LOADED_FIRST and name in ours:
                (target / name).remove()
            elif name in _LOADED_FIRST:  # it would be loaded in place of the new weights
                _beside_the_users(output, target / name, warn)
        write_versioned(target / MARKER, marker)
        if stale := set(ours) - marker["files"].keys():
            target.remove_files("|".join(map(re.escape, stale)))
        (staged / MARKER).remove()
    staged.remove_files(".*")


def _beside_the_users(output: OutputFolder, file: StoragePath, warn: Warn) -> StoragePath:
    """Where to put our file, now that the user's has its name. Only weights must have it."""
    if is_weights(file.name):
        file.move_to(kept := output.name_beside(file, "before"))
        warn(f"{file.location} was not as Trainmaster had written it. It is kept as {kept.name}.")
        return file
    ours = output.name_beside(file, "new")
    warn(f"{file.location} is yours, or was edited, and is left as it is. The new one is {ours.name}.")
    return ours


def retire(output: OutputFolder, name: str, marker: Json, warn: Warn) -> None:
    """Moves an export that this spec no longer writes out of the way, so that it is not taken for the result."""
    folder = output.root / name
    target = output.root / f"{name}-step-{marker['weightsStep']}"
    if target.exists():
        target = output.name_beside(target, "again")
    output.check_lock()
    cards = [file.name for file in (folder / "README.md", beside(folder / "README.md")) if is_ours(file)]
    for file in (*unchanged_files(folder, marker), *cards, MARKER):
        (folder / file).move_to(target / file)
    folder.remove_files(MARKER_FILES)
    warn(f"{folder.location} was of step {marker['weightsStep']}, and is no longer written. It is now {target.name}/.")
