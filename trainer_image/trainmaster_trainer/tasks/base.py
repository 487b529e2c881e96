"""What a task must provide."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path

from trainmaster.api.inputs import DataSource
from trainmaster_trainer.data.examples import Dataset
from trainmaster_trainer.data.rows import Row
from trainmaster_trainer.data.sources import Source
from trainmaster_trainer.data.store import join_stores
from trainmaster_trainer.data.tally import Tally
from trainmaster_trainer.models.description import ModelDescription


def join_with_formats(folder: Path, parts: Iterable[dict[str, bytes]]) -> None:
    """For blocks that each name the formats of their rows."""
    formats = set[bytes]()

    def noted() -> Iterator[dict[str, bytes]]:
        for part in parts:
            formats.update(part["formats"].split())
            yield part

    join_stores(folder, noted())
    (folder / "formats").write_bytes(b" ".join(sorted(formats)))


class Task(ABC):
    formats: list[str]  # of the sources opened so far
    reads_token_files = False
    as_chats = False  # set for a source of which some rows can only be chats
    is_earlier_run = False  # an earlier release began it, so what that left out is left out still

    @abstractmethod
    def rows(self, entry: DataSource, source: Source) -> Iterator[Row]: ...

    def settled(self, entry: DataSource, first: Row) -> DataSource:
        """With what the first row decides for all the others."""
        return entry

    def hidden_size(self, row: Row) -> int:
        """In characters, what the row counts for in a block besides its own."""
        return 0

    @abstractmethod
    def prepare(self, entry: DataSource, source: Source, folder: Path) -> Tally:
        """Does the slow work for a source or a block of its rows, and leaves the result in the folder."""

    def join(self, parts: Iterable[dict[str, bytes]], folder: Path) -> None:
        """Makes one result from the files that `prepare` left for each block."""
        join_stores(folder, parts)

    @abstractmethod
    def open(self, entry: DataSource, source: Source, folder: Path) -> Dataset:
        """Opens what `prepare` left, on every rank."""

    def model_for(self, model: ModelDescription, train: list[Dataset], held_out: list[Dataset]) -> ModelDescription:
        """Called once all sources are open, for what the data decides of the model."""
        return model
