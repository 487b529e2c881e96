"""What each value of `spec.task` means. The planner and the trainer ask this table, and never compare task names."""

from dataclasses import dataclass

from trainmaster.api.placement import Engine


@dataclass(frozen=True)
class TaskKind:
    engines: tuple[Engine, ...] = ("fsdp2", "megatron")
    reads_documents: bool = False  # they are joined and cut, so that all examples have one length
    takes_encoders: bool = False
    has_dropout: bool = True
    learning_rate: float = 5e-6  # the defaults
    adapter_learning_rate: float = 1e-4
    scratch_learning_rate: float | None = None  # from random weights, if that differs


TASK_KINDS = {
    "sft": TaskKind(),
    "pretrain": TaskKind(reads_documents=True, takes_encoders=True, scratch_learning_rate=3e-4),
    # Prompts are learned for the model as it will be used.
    "prompt-learning": TaskKind(engines=("fsdp2",), has_dropout=False),
}
