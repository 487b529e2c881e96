"""What each value of `spec.task` means. The planner and the trainer ask this table, and never compare task names."""

from dataclasses import dataclass, replace

from trainmaster.api.placement import Engine


@dataclass(frozen=True)
class TaskKind:
    engines: tuple[Engine, ...] = ("fsdp2", "megatron")
    reads_documents: bool = False  # they are joined and cut, so that all examples have one length
    takes_encoders: bool = False
    takes_images: bool = False
    classifies: bool = False  # the model ends in a head for labels or a score, not for tokens
    embeds: bool = False  # it ends in a vector for the whole text
    has_classes: bool = False  # its rows have labels
    extra_forward: bool = False  # a step looks at its rows once before it trains on them
    examples_per_row: int = 1  # that one micro-batch must hold together
    has_row_formats: bool = True  # whether data.format chooses among them
    has_dropout: bool = True
    has_answers: bool = True  # that the model can be asked for, and scored on
    scores: tuple[str, ...] = ("loss",)  # of validation
    trains: bool = True
    learning_rate: float = 5e-6  # the defaults
    adapter_learning_rate: float = 1e-4
    scratch_learning_rate: float | None = None  # from random weights, if that differs

    @property
    def pools(self) -> bool:
        """Whether the model gives one result for a whole text, and so writes none."""
        return self.classifies or self.embeds


TASK_KINDS = {
    "sft": TaskKind(takes_images=True),
    "pretrain": TaskKind(
        reads_documents=True,
        takes_encoders=True,
        has_answers=False,
        scores=("loss", "maskedLoss", "sentenceOrderLoss"),
        scratch_learning_rate=3e-4,
    ),
    # Prompts are learned for the model as it will be used.
    "prompt-learning": TaskKind(engines=("fsdp2",), has_dropout=False, has_answers=False),
    # Dropout would make the model differ from its own reference.
    "preference": TaskKind(
        engines=("fsdp2",),
        takes_images=True,
        examples_per_row=2,
        has_row_formats=False,
        has_dropout=False,
        scores=("loss", "preferenceLoss", "sftLoss", "rewardAccuracy", "rewardMargin"),
        learning_rate=1e-6,
        adapter_learning_rate=1e-5,
    ),
    "grpo": TaskKind(
        engines=("fsdp2",),
        takes_images=True,
        has_dropout=False,
        scores=(),
        learning_rate=1e-6,
        adapter_learning_rate=1e-5,
    ),
    "distill": TaskKind(engines=("fsdp2",), scores=("loss", "softLoss", "hardLoss")),
    "classify": TaskKind(
        engines=("fsdp2",),
        takes_encoders=True,
        classifies=True,
        has_classes=True,
        has_answers=False,
        has_row_formats=False,
        scores=("loss", "accuracy", "macroF1", "microF1", "meanAbsoluteError", "pearson"),
        learning_rate=2e-5,
        adapter_learning_rate=2e-4,
    ),
    # Without dropout, both sides of a pair share their prompt exactly.
    "reward": TaskKind(
        engines=("fsdp2",),
        takes_encoders=True,
        classifies=True,
        examples_per_row=2,
        has_answers=False,
        has_row_formats=False,
        has_dropout=False,
        scores=("loss", "rewardAccuracy", "rewardMargin"),
        learning_rate=1e-5,
    ),
    "embed": TaskKind(
        engines=("fsdp2",),
        takes_encoders=True,
        embeds=True,
        extra_forward=True,
        examples_per_row=2,
        has_answers=False,
        has_row_formats=False,
        scores=("loss", "ndcgAt10", "recallAt10"),
        learning_rate=2e-5,
        adapter_learning_rate=2e-4,
    ),
}
KTO_SCORES = ("loss", "preferenceLoss", "sftLoss", "rewardMargin", "logRatioMargin")
# task: evaluate reads rows and scores them as one of the others does. Until that is told, it takes any model.
SCORING_KINDS: dict[str | None, TaskKind] = {
    name: replace(kind, engines=("fsdp2",), has_dropout=False, trains=False)
    for name, kind in (*TASK_KINDS.items(), (None, TaskKind(takes_encoders=True)))
}
