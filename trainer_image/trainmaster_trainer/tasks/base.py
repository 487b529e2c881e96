"""What a task must provide."""

from abc import ABC, abstractmethod
from pathlib import Path

from trainmaster.api.inputs import DataSource
from trainmaster_trainer.data.examples import Dataset
from trainmaster_trainer.data.sources import Source
from trainmaster_trainer.data.tally import Tally
from trainmaster_trainer.models.description import ModelDescription


class Task(ABC):
    formats: list[str]  # of the sources opened so far

    @abstractmethod
    def prepare(self, entry: DataSource, source: Source, folder: Path) -> Tally:
        """Does the slow work for one source, once, on one rank, and leaves the result in the folder."""

    @abstractmethod
    def open(self, entry: DataSource, source: Source, folder: Path) -> Dataset:
        """Opens what `prepare` left, on every rank."""

    def model_for(self, model: ModelDescription, train: list[Dataset], held_out: list[Dataset]) -> ModelDescription:
        """Called once all sources are open, for what the data decides of the model."""
        return model
