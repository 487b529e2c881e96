"""The stored result of prompt learning: prompts.json and prompts.safetensors."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file

from trainmaster.api.base import Record
from trainmaster.api.prompts import PromptTask
from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.models.weights import write_tensors
from trainmaster_trainer.storage.markers import FORMAT_VERSION, read_versioned
from trainmaster_trainer.storage.paths import StoragePath

FILES = INDEX, VECTORS = "prompts.json", "prompts.safetensors"
SAMPLE_LENGTH = 64


class Base(Record):
    """The model for which the prompts were learned. A few of its weights identify it, wherever it is stored."""

    name: str
    revision: str | None = None
    samples: dict[str, list[float]]  # the start of a matrix's first row

    def matches(self, first_row: Callable[[str], torch.Tensor | None]) -> bool:
        """To within bf16's rounding, since the same model is kept in several formats."""
        for name, sample in self.samples.items():
            row = first_row(name)
            found = torch.zeros(0) if row is None else row[:SAMPLE_LENGTH].float().cpu()
            if len(found) != len(sample) or not torch.allclose(found, torch.tensor(sample), rtol=2**-7, atol=1e-7):
                return False
        return True


class _Index(Record):
    format_version: int = FORMAT_VERSION
    base: Base
    sequence_length: int
    tasks: list[PromptTask]


@dataclass(frozen=True)
class PromptTable:
    base: Base
    sequence_length: int
    tasks: dict[str, PromptTask]
    vectors: dict[str, torch.Tensor]  # for each task, a row per virtual token

    @classmethod
    def read(cls, folder: StoragePath) -> "PromptTable":
        if not all((folder / name).exists() for name in FILES):
            raise Failure(
                Reason.MODEL_NOT_FOUND,
                f"{folder.location} has no {INDEX} with {VECTORS}. Name the model folder of a prompt-learning job; "
                "pickles, such as .nemo files, are never read.",
            )
        try:
            index = _Index.model_validate(read_versioned(folder / INDEX))
            stored = load_file((folder / VECTORS).fetch())
            vectors = {task.name: stored[task.name].clone() for task in index.tasks}
        except (ValidationError, SafetensorError, KeyError) as error:
            raise Failure(Reason.UNSUPPORTED_MODEL, f"{folder.location} is damaged. Copy it again.") from error
        return cls(index.base, index.sequence_length, {task.name: task for task in index.tasks}, vectors)

    def write(self, folder: Path) -> None:
        index = _Index(base=self.base, sequence_length=self.sequence_length, tasks=list(self.tasks.values()))
        (folder / INDEX).write_text(index.model_dump_json(by_alias=True, exclude_none=True, indent=2), encoding="utf-8")
        write_tensors(self.vectors, folder / VECTORS)

    def wrong_base(self, subject: str) -> Failure:
        return Failure(
            Reason.INVALID_SPEC,
            f"{subject}: task {', '.join(self.tasks)} was learned for {self.base.name}, and this model has other "
            "weights. Use that model, or learn the task anew.",
        )
