"""Finds a job's data, and refuses what would be lost of it."""

from dataclasses import dataclass, replace

from trainmaster.api.inputs import DataSource
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.spec import Spec
from trainmaster_trainer.data import pairs
from trainmaster_trainer.data.files.folders import PROGRAM, UNKNOWN_TYPE
from trainmaster_trainer.data.files.source import FileSource
from trainmaster_trainer.data.formats import shapes_of
from trainmaster_trainer.data.images.reading import digest_of_images
from trainmaster_trainer.data.rows import column_key
from trainmaster_trainer.data.sources import HubSource, Source, find_source
from trainmaster_trainer.data.tally import Tally
from trainmaster_trainer.storage.digests import Digests


@dataclass(frozen=True)
class Input:
    role: str  # train or validation
    field: str
    entry: DataSource
    source: Source
    contents: dict[str, str]

    @property
    def left_out(self) -> dict[str, str]:
        """Files of its folder that are not read, with the reason."""
        files = self.source.selection.left_out if isinstance(self.source, FileSource) else {}
        return {file.location: reason for file, reason in files.items()}

    @property
    def is_sliced(self) -> bool:
        return "[" in (self.entry.split or "")

    def check_mapping(self, tally: Tally) -> None:
        used, unused = (set(map(column_key, names)) for names in (tally.used_columns, tally.unused_columns))
        for ours, theirs in self.entry.columns.items() if used else ():
            if column_key(theirs) not in used:
                problem = (
                    f"these rows have no place for {ours}" if column_key(theirs) in unused else f"no row has {theirs}"
                )
                raise Failure(
                    Reason.INVALID_SPEC,
                    f"{self.field}.columns.{ours[:100]}: {problem}. Write ours: theirs, as in {{prompt: question}}. "
                    f"The rows have: {', '.join(tally.used_columns + tally.unused_columns)[:400]}.",
                )


def find_inputs(
    spec: Spec, volumes: dict[str, str], pins: dict[str, str], digests: Digests, is_earlier_run: bool
) -> list[Input]:
    inputs = []
    for role, entries in (("train", spec.data.train), ("validation", spec.data.validation)):
        for index, entry in enumerate(entries or ()):
            field = f"spec.data.{role}[{index}]"
            entry = entry.model_copy(update={"format": entry.format or spec.data.format})
            try:
                source = find_source(entry, field, role, volumes, pins)
                inputs.append(Input(role, field, entry, source, source.contents(digests)))
            except PermissionError as error:
                raise Failure(
                    Reason.BAD_CREDENTIALS,
                    f"{field}.source: {entry.source} may not be read ({error}). Check its permissions.",
                ) from error
    if is_earlier_run:
        return inputs
    _check_left_out(inputs, spec)
    return inputs if spec.data.allow_overlap else [_without_validation_files(item, inputs, spec) for item in inputs]


def with_images(item: Input, digests: Digests) -> Input:
    """The files that its rows name are part of its content."""
    if not (isinstance(item.source, FileSource) or item.entry.image_folder):
        return item
    digest = digest_of_images(
        item.source.rows([*shapes_of(item.entry.format), *pairs.SHAPES, ("prompt",), ("instruction",)]), digests
    )
    return replace(item, contents=item.contents | {f"the images of {item.entry.source}": digest}) if digest else item


def _check_left_out(inputs: list[Input], spec: Spec) -> None:
    sources = [item.source for item in inputs if isinstance(item.source, FileSource)]
    read = {file.path for source in sources for file in source.files}
    for source in sources:
        left_out, folder = source.selection.left_out, source.entry.source.rstrip("/")
        programs = [file for file, why in left_out.items() if why == PROGRAM and spec.kind.reads_documents]
        if lost := [file for file in (*source.selection.doubtful, *programs) if file.path not in read]:
            is_of_type = any(left_out[file] in (UNKNOWN_TYPE, PROGRAM) for file in lost)
            example = source.files[0].location.removeprefix(f"{folder}/")
            raise Failure(
                Reason.BAD_DATA,
                f"{source.field}.source: these would be left out: "
                f"{', '.join(f'{file.location} ({left_out[file]})' for file in lost[:5])[:700]}. To read all files, "
                f"set source: {folder}/**{' and fileType' * is_of_type}. To read only some, name them or a pattern, "
                f"as in source: {folder}/{example}.",
            )


def _without_validation_files(item: Input, inputs: list[Input], spec: Spec) -> Input:
    """A pattern or a folder for training often takes in the file that is named for validation."""
    if item.role != "train" or item.is_sliced:
        return item

    def parts(each: Input) -> dict[str, str]:
        """Files are the same by their content, and a hub's splits by their names."""
        return {name: name if isinstance(each.source, HubSource) else digest for name, digest in each.contents.items()}

    held = {key for each in inputs if each.role == "validation" and not each.is_sliced for key in parts(each).values()}
    kept = {name: item.contents[name] for name, key in parts(item).items() if key not in held}
    if kept and kept != item.contents and isinstance(source := item.source, FileSource):
        others = {file: "read for validation" for file in source.files if file.location not in kept}
        files = [file for file in source.files if file not in others]
        selection = replace(source.selection, files=files, left_out=source.selection.left_out | others)
        return replace(item, source=replace(source, selection=selection), contents=kept)
    if not kept and spec.kind.reads_documents:  # other tasks compare their rows
        raise Failure(
            Reason.BAD_DATA,
            f"{item.field}: {item.entry.source} is also in data.validation, so its scores would say nothing. Use "
            "data.validationFraction, or set data.allowOverlap: true.",
        )
    return item
