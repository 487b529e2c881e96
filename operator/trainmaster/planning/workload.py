"""What the estimates are made from: the job's constants, and one way to run it."""

import math
from dataclasses import dataclass
from functools import cached_property

from trainmaster.api.recipe import Precision, Recomputation
from trainmaster.api.spec import Spec
from trainmaster.planning.layout import Layout
from trainmaster.planning.shapes import Shape
from trainmaster.planning.sharing import keys_per_token, obstacle_to_sharing

_MASKED_SHARE = 0.15


@dataclass(frozen=True)
class Choice:
    layout: Layout
    micro_batch_size: int
    recomputation: Recomputation
    keep_gathered: bool


@dataclass(frozen=True)
class Workload:
    """Memory is for examples that are as long as they may be; speed for those of the typical length."""

    spec: Spec
    shape: Shape
    length: int
    precision: Precision
    typical_length: int
    teacher: Shape | None = None

    @cached_property
    def number_bytes(self) -> int:
        return 4 if self.precision == "fp32" else 2

    @cached_property
    def target_share(self) -> float:
        if self.spec.kind.classifies:
            return 0.0
        return _MASKED_SHARE if self.shape.architecture.is_encoder else 1.0

    @cached_property
    def adapted(self) -> dict[str, tuple[int, int]]:
        """The matrices of a block that LoRA wraps."""
        if not self.spec.lora:
            return {}
        targets, linears = self.spec.lora.target_modules or (), self.shape.linears
        named = {name: sizes for name, sizes in linears.items() if any(f".{name}".endswith(f".{t}") for t in targets)}
        return named or linears

    @cached_property
    def block_adapter(self) -> int:
        return self.spec.lora.rank * sum(map(sum, self.adapted.values())) if self.spec.lora else 0

    @cached_property
    def prompt_parameters(self) -> int:
        if not (learning := self.spec.prompt_learning):
            return 0
        hidden, encoder = self.shape.hidden, learning.encoder
        width = (encoder and encoder.hidden_size) or hidden
        lstm = 4 * width * hidden + 8 * width * width if encoder and encoder.type == "lstm" else 0
        per_task = 2 * hidden * width + lstm if learning.method == "p-tuning" else 0
        return sum(task.virtual_tokens * hidden + per_task for task in learning.tasks)

    @cached_property
    def trained_parameters(self) -> int:
        if not self.spec.freezes_model:
            return self.shape.parameters
        return self.shape.layers * self.block_adapter + self.prompt_parameters

    @cached_property
    def gathered_keys(self) -> int:
        """On FSDP2, the most keys that a pass holds for each token that it computes."""
        return 1 if obstacle_to_sharing(self.spec, self.shape, "fsdp2") else keys_per_token(self.shape)

    def data_parallel(self, layout: Layout) -> int:
        return self.spec.resources.ranks // layout.model_ranks

    def examples_per_rank(self, layout: Layout) -> int:
        return math.ceil(self.spec.training.global_batch_size / self.data_parallel(layout))

    def passes(self, choice: Choice) -> int:
        return math.ceil(self.examples_per_rank(choice.layout) / choice.micro_batch_size)

    def tokens_per_pass(self, choice: Choice) -> float:
        examples = min(choice.micro_batch_size, self.examples_per_rank(choice.layout))
        return examples * self.spec.kind.examples_per_row * self.length / choice.layout.context
