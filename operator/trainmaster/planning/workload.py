"""What the estimates are made from: the job's constants, and one way to run it."""

import math
import re
from dataclasses import dataclass
from functools import cached_property

from trainmaster.api.recipe import Precision, Recomputation
from trainmaster.api.spec import Spec
from trainmaster.planning.images import ImageLoad
from trainmaster.planning.layout import Layout
from trainmaster.planning.lora_names import ALL_LINEAR, selects, selects_experts
from trainmaster.planning.measured import MeasuredShape
from trainmaster.planning.shapes import Matrices, Shape
from trainmaster.planning.sharing import keys_per_token, obstacle_to_sharing

_MASKED_SHARE = 0.15
_TOKEN_TABLE = re.compile("embed|wte|lm_head")


def moment_block(row_length: int) -> int:
    """How many of adamw8bit's moments share a scale; 0 if they stay in fp32. No layout cuts through a row."""
    block = math.gcd(row_length, 256)
    return block if block >= 32 else 0


@dataclass(frozen=True)
class Choice:
    layout: Layout
    micro_batch_size: int
    recomputation: Recomputation
    keep_gathered: bool
    rows_at_once: int = 1  # for the built-in sampler
    offload_optimizer: bool = False


@dataclass(frozen=True)
class Workload:
    """Memory is for examples that are as long as they may be; speed for those of the typical length."""

    spec: Spec
    shape: Shape
    length: int
    precision: Precision
    typical_length: int
    teacher: Shape | None = None
    images: ImageLoad | None = None

    @cached_property
    def number_bytes(self) -> int:
        return 4 if self.precision == "fp32" else 2

    @cached_property
    def target_share(self) -> float:
        if self.spec.kind.pools:
            return 0.0
        return _MASKED_SHARE if self.shape.architecture.is_encoder else 1.0

    @cached_property
    def adapted_experts(self) -> list[Matrices]:
        targets = (self.spec.lora and self.spec.lora.target_modules) or ()
        return [each for name, each in self.shape.expert_matrices.items() if selects_experts(targets, name)]

    @cached_property
    def adapted(self) -> list[Matrices]:
        """The linear layers of a block that LoRA wraps."""
        if not self.spec.lora:
            return []
        targets, matrices = self.spec.lora.target_modules or [ALL_LINEAR], self.shape.matrices
        named = [each for name, each in matrices.items() if ALL_LINEAR in targets or selects(targets, name)]
        return named if named or self.adapted_experts else list(matrices.values())

    @cached_property
    def block_adapter(self) -> int:
        """What is trained in a block of a frozen model."""
        if not (lora := self.spec.lora):
            return 0
        whole = [each for name, each in self.shape.matrices.items() if self._is_trained_whole(name)]
        widths = sum(each.inputs + each.outputs for each in (*self.adapted, *self.adapted_experts))
        return round(lora.rank * widths + self.magnitudes + sum(each.size for each in whole))

    @cached_property
    def magnitudes(self) -> float:
        """DoRA's, in a block."""
        return sum(each.outputs for each in self.adapted if self.spec.lora and self.spec.lora.variant == "dora")

    def _is_trained_whole(self, name: str) -> bool:
        return any(f".{module}." in f".{name}." for module in (self.spec.lora and self.spec.lora.also_train) or ())

    @cached_property
    def quantized(self) -> float:
        """Of a block's weights."""
        if not (self.spec.lora and self.spec.lora.quantize):
            return 0
        matrices = self.shape.matrices | self.shape.expert_matrices
        return sum(each.size for name, each in matrices.items() if not self._is_trained_whole(name))

    @cached_property
    def trains_head(self) -> bool:
        return not self.spec.freezes_model or bool(self.trained_tables)

    @cached_property
    def trained_tables(self) -> int:
        """Parameters of the embeddings and the head that are trained beside an adapter."""
        if not (lora := self.spec.lora):
            return 0
        named = sum(bool(_TOKEN_TABLE.search(name)) for name in lora.also_train or ())
        return self.shape.embedding * min(2 if self.spec.model.add_tokens else named, 1 if self.shape.tied else 2)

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
        if not self.spec.kind.trains:
            return 0
        if not self.spec.freezes_model:
            return self.shape.parameters - self.shape.towers + self.trained_in_towers
        return (
            self.shape.layers * self.block_adapter
            + self.prompt_parameters
            + self.trained_tables
            + self.trained_in_towers
        )

    @cached_property
    def trained_in_towers(self) -> int:
        if not (self.images and self.spec.training.vision == "train" and self.spec.kind.trains):
            return 0
        if lora := self.spec.lora:
            return lora.rank * self.images.layers * (10 * self.images.width + 2 * self.images.ffn)
        return self.shape.towers

    @cached_property
    def optimizer_bytes(self) -> float:
        """Of its state, for the average parameter that is trained."""
        if self.spec.optimizer.name == "muon" and self.trained_parameters:  # one moment for the blocks' matrices
            in_a_block = self.block_adapter if self.spec.freezes_model else self.shape.block_matrices
            return 8 - 4 * self.shape.layers * in_a_block / self.trained_parameters
        if self.spec.optimizer.name == "adamw8bit":
            return 2 + 8 / moment_block(self.shape.hidden) if moment_block(self.shape.hidden) else 8
        return 8

    @cached_property
    def block_experts(self) -> float:
        """The weights of an average block's experts."""
        return sum(each.size for each in self.shape.expert_matrices.values())

    @cached_property
    def routed_width(self) -> float:
        """The numbers that an average block sends to its experts for each token."""
        first = next(iter(self.shape.expert_matrices.values()), None)
        if not (first and isinstance(self.shape, MeasuredShape)):
            return 0
        return self.shape.measurement.active_share * first.inputs

    @cached_property
    def gathered_keys(self) -> int:
        """On FSDP2, the most keys that a micro-batch holds for each token that it computes."""
        return 1 if obstacle_to_sharing(self.spec, self.shape, "fsdp2") else keys_per_token(self.shape)

    @cached_property
    def answers_per_row(self) -> int:
        return self.spec.grpo.generations if self.spec.grpo else 1

    @cached_property
    def cache_bytes_per_row(self) -> float:
        """The keys and values of a prompt and of its answers."""
        tokens = self.length + (self.answers_per_row - 1) * min(self.spec.new_tokens, self.length)
        return 2 * self.shape.layers * self.shape.key_width * self.number_bytes * tokens

    def data_parallel(self, layout: Layout) -> int:
        return self.spec.resources.ranks // layout.model_ranks

    def shards(self, layout: Layout) -> int:
        """Ranks that share out a copy of the weights under FSDP2, or of the optimizer's state under Megatron."""
        return self.data_parallel(layout) * layout.context // layout.replicate

    def examples_per_rank(self, layout: Layout) -> int:
        return math.ceil(self.spec.training.global_batch_size * self.answers_per_row / self.data_parallel(layout))

    def micro_batches(self, choice: Choice) -> int:
        return math.ceil(self.examples_per_rank(choice.layout) / choice.micro_batch_size)

    def tokens_per_micro_batch(self, choice: Choice) -> float:
        examples = min(choice.micro_batch_size, self.examples_per_rank(choice.layout))
        return examples * self.spec.kind.examples_per_row * self.length / choice.layout.context
