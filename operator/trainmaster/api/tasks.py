"""What each value of `spec.task` means. The planner and the trainer ask this table, and never compare task names."""

from dataclasses import dataclass

from trainmaster.api.placement import Engine


@dataclass(frozen=True)
class TaskKind:
    engines: tuple[Engine, ...] = ("fsdp2", "megatron")
    reads_documents: bool = False  # they are joined and cut, so that all examples have one length
    takes_encoders: bool = False
    classifies: bool = False  # the model ends in a head for labels, not for tokens
    examples_per_row: int = 1  # that one micro-batch must hold together
    has_row_formats: bool = True  # whether data.format chooses among them
    has_dropout: bool = True
    has_answers: bool = True  # that the model can be asked for, and scored on
    learning_rate: float = 5e-6  # the defaults
    adapter_learning_rate: float = 1e-4
    scratch_learning_rate: float | None = None  # from random weights, if that differs


TASK_KINDS = {
    "sft": TaskKind(),
    "pretrain": TaskKind(reads_documents=True, takes_encoders=True, has_answers=False, scratch_learning_rate=3e-4),
    # Prompts are learned for the model as it will be used.
    "prompt-learning": TaskKind(engines=("fsdp2",), has_dropout=False, has_answers=False),
    # Dropout would make the model differ from its own reference.
    "preference": TaskKind(
        engines=("fsdp2",),
        examples_per_row=2,
        has_row_formats=False,
        has_dropout=False,
        learning_rate=1e-6,
        adapter_learning_rate=1e-5,
    ),
    "grpo": TaskKind(engines=("fsdp2",), has_dropout=False, learning_rate=1e-6, adapter_learning_rate=1e-5),
    "distill": TaskKind(engines=("fsdp2",)),
    "classify": TaskKind(
        engines=("fsdp2",),
        takes_encoders=True,
        classifies=True,
        has_answers=False,
        has_row_formats=False,
        learning_rate=2e-5,
        adapter_learning_rate=2e-4,
    ),
}
