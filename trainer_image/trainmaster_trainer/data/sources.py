"""Finds a data source: files, a pair of token files, or a data set on the hub."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from huggingface_hub import HfApi
from huggingface_hub.constants import HF_HUB_CACHE

from trainmaster.api.inputs import DataSource
from trainmaster.api.locations import Location
from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.data.files.folders import find_files
from trainmaster_trainer.data.files.source import FileSource
from trainmaster_trainer.data.images.paths import ImagePaths
from trainmaster_trainer.data.rows import Columns, Row, without_columns
from trainmaster_trainer.storage.digests import Digests
from trainmaster_trainer.storage.hub import hub_errors
from trainmaster_trainer.storage.locations import locate
from trainmaster_trainer.storage.paths import StoragePath, describe_missing


class Source(Protocol):
    def contents(self, digests: Digests) -> dict[str, str]:
        """For each part, by name, something that changes when its content does."""

    def rows(self, shapes: list[tuple[str, ...]], whole_texts: bool = False) -> Iterator[Row]:
        """`shapes` are the sets of columns that would do. With `whole_texts` a text file is one document."""


@dataclass(frozen=True)
class TokenSource:
    field: str
    name: str
    tokens: StoragePath
    index: StoragePath

    def contents(self, digests: Digests) -> dict[str, str]:
        return dict(
            zip((self.tokens.location, self.index.location), digests.of([self.tokens, self.index]), strict=True)
        )

    def rows(self, shapes: list[tuple[str, ...]], whole_texts: bool = False) -> Iterator[Row]:
        raise Failure(
            Reason.INVALID_SPEC, f"{self.field}: .bin and .idx files hold no rows. They are for task: pretrain."
        )


@dataclass(frozen=True)
class HubSource:
    field: str
    entry: DataSource
    split: str
    commit: str
    image_folder: StoragePath | None = None

    @property
    def _name(self) -> str:
        return f"{self.entry.source} ({self.entry.subset + ', ' if self.entry.subset else ''}{self.split})"

    def contents(self, digests: Digests) -> dict[str, str]:
        return {self._name: self.commit}

    def rows(self, shapes: list[tuple[str, ...]], whole_texts: bool = False) -> Iterator[Row]:
        import datasets  # takes a second, which jobs on files need not pay

        from trainmaster_trainer.data.files.columnar import rows_at_once, rows_of

        repository = Location.parse(self.entry.source).root
        with hub_errors(self.field, repository, Reason.DATA_NOT_FOUND):
            try:
                table = datasets.load_dataset(repository, self.entry.subset, split=self.split, revision=self.commit)
            except datasets.exceptions.DatasetNotFoundError as error:
                raise (error.__cause__ or Failure(Reason.DATA_NOT_FOUND, f"{self.field}: {error}")) from None
            except (ValueError, FileNotFoundError) as error:
                raise Failure(
                    Reason.DATA_NOT_FOUND, f"{self.field}: {self._name}: {error} Check split and subset."
                ) from error
        columns = Columns(self.entry.columns)
        found = rows_of(table.with_format("arrow").iter(rows_at_once(schema := table.features.arrow_schema)), schema)
        # A data set that keeps its images as files names them in the hub client's caches.
        caches = [StoragePath(str(each), str(each)) for each in (HF_HUB_CACHE, datasets.config.HF_DATASETS_CACHE)]
        paths = ImagePaths(self.image_folder or caches[0], (*filter(None, [self.image_folder]), *caches))
        rows = (Row(values, f"{self._name}, {place}", columns, image_paths=paths) for place, values in found)
        yield from without_columns(rows, self.entry.ignore_columns, self.field)


def find_source(
    entry: DataSource, field: str, default_split: str, volumes: dict[str, str], pins: dict[str, str]
) -> Source:
    """`pins` holds the commits that this run's branches had when it began, and gets those that it lacks."""
    location = Location.parse(entry.source)
    if entry.image_folder and Location.parse(entry.image_folder).scheme == "hf":
        raise Failure(
            Reason.INVALID_SPEC, f"{field}.imageFolder: images are not read from the hub. Copy them to a claim."
        )
    images = locate(entry.image_folder, volumes) if entry.image_folder else None
    if location.scheme == "hf":
        if entry.format == "tokens":
            raise Failure(
                Reason.INVALID_SPEC, f"{field}.source: token files are not read from the hub. Copy them to a claim."
            )
        pin = f"dataset {entry.source}@{entry.revision or 'main'}"
        if pin not in pins:
            with hub_errors(field, location.root, Reason.DATA_NOT_FOUND):
                pins[pin] = str(HfApi().dataset_info(location.root, revision=entry.revision).sha)
        return HubSource(field, entry, entry.split or default_split, pins[pin], images)

    prefix = entry.source.removesuffix(".bin").removesuffix(".idx")
    pair = [locate(f"{prefix}.{ending}", volumes) for ending in ("bin", "idx")]
    if entry.format == "tokens" or (entry.format is None and pair[1].exists()):
        if missing := [file for file in pair if not file.exists()]:
            raise Failure(Reason.DATA_NOT_FOUND, f"{field}.source: {describe_missing(missing[0])} Fix the path.")
        return TokenSource(field, prefix, *pair)
    return FileSource(field, entry, find_files(entry, field, default_split, volumes), images)
