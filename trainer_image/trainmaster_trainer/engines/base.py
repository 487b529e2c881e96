"""What the loop needs of an engine."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch

from trainmaster.api.report import Plan
from trainmaster.api.spec import Spec
from trainmaster_trainer.adapters.base import Adapter
from trainmaster_trainer.data.batching import Batching, RankBatch
from trainmaster_trainer.engines.attention import VarlenKernel, varlen_kernel
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.models.weights import InitialWeights
from trainmaster_trainer.objectives.base import Batch, Objective, Read
from trainmaster_trainer.runtime.world import World
from trainmaster_trainer.storage.paths import StoragePath

COMPUTE_DTYPES = {
    "fp32": torch.float32,
    "bf16-mixed": torch.bfloat16,
    "fp16-mixed": torch.float16,
    "fp8-mixed": torch.bfloat16,
}


@dataclass(frozen=True)
class EngineInputs:
    spec: Spec
    plan: Plan  # an engine corrects what trying the model shows to be wrong
    model: ModelDescription
    world: World
    objective: Objective
    adapter: Adapter | None
    weights: InitialWeights | None  # None if they all come from the checkpoint
    checkpoint: StoragePath | None
    warn: Callable[[str], None]
    frozen: dict[str, torch.Tensor] | None = None  # weights that an earlier engine has loaded; it gets this one's

    @property
    def dtype(self) -> torch.dtype:
        return COMPUTE_DTYPES[self.plan.precision]

    @property
    def compiled(self) -> bool:
        return bool(self.plan.compiled)

    @property
    def shapes_vary(self) -> bool:
        """Whether micro-batches differ in their numbers of tokens or targets."""
        return not self.spec.kind.reads_documents or self.model.is_encoder

    @property
    def kernel(self) -> VarlenKernel | None:
        return varlen_kernel(self.world.device, self.dtype)


@dataclass(frozen=True)
class StepResult:
    loss: float
    grad_norm: float
    metrics: dict[str, float]  # the objective's
    loss_scale: float | None = None  # in fp16


@dataclass(frozen=True)
class PendingSave:
    """The three parts of a save, in their order."""

    copy: Callable[[], None]  # on another thread; until it returns, the state must not change
    write: Callable[[], dict[str, int]]  # on that thread. It gives the checksums of the files, where it has them
    finish: Callable[[], None] = lambda: None  # on the main thread of all ranks, once all have written


class Engine(Protocol):
    """Every method is called on all ranks together, and gives each the same answer."""

    batching: Batching
    objective: Objective
    before_update: Callable[[], None]  # called just before the training state changes

    def step(self, rank_batch: RankBatch, learning_rate: float, seed: int) -> StepResult:
        """One optimizer step. If the loss or the gradient is not finite, the weights are left as they were."""

    def evaluate(self, rank_batch: RankBatch) -> list[float]:
        """The objective's sums over all ranks, without dropout."""

    def save(self, folder: StoragePath, background: bool) -> PendingSave:
        """Begins to write the training state, in a form that any number of ranks can load."""

    def load(self, folder: StoragePath) -> None:
        """Replaces the training state."""

    def adapter_weights(self) -> dict[str, torch.Tensor]:
        """What was trained on top of a frozen model, whole and on the CPU."""

    def weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Whole tensors, one at a time, under the names that Hugging Face stores them by."""


@runtime_checkable
class ReadingEngine(Engine, Protocol):
    def read(self, rank_batch: RankBatch, read: Read) -> list[tuple[Batch, torch.Tensor]]:
        """What `read` takes from each of this rank's micro-batches, without dropout or a gradient."""


@runtime_checkable
class PolicyEngine(Engine, Protocol):
    """One whose weights can also write answers."""

    version: int  # rises whenever the weights change

    def initial_log_probs(self, rank_batch: RankBatch) -> list[torch.Tensor]:
        """For each micro-batch, of its targets, by the weights as they started."""

    def whole_tensors(self) -> dict[str, torch.Tensor]:
        """The text model's parameters in the format that they compute in, and its buffers. Copies only if need be."""
