"""The weights in a checkpoint of either engine."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from trainmaster.api.base import Json
from trainmaster.api.spec import Spec
from trainmaster_trainer.adapters.base import Adapter, Tensors
from trainmaster_trainer.engines.base import COMPUTE_DTYPES
from trainmaster_trainer.engines.checkpoint_reader import CheckpointReader
from trainmaster_trainer.engines.fsdp2.exporting import Fsdp2Weights
from trainmaster_trainer.engines.megatron.exporting import megatron_weights
from trainmaster_trainer.models.anatomy import towers
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.models.files import ModelFiles
from trainmaster_trainer.models.weights import InitialWeights
from trainmaster_trainer.storage.paths import StoragePath


class SavedWeights(Protocol):
    """As an engine gives them."""

    dtype: torch.dtype

    def adapter_weights(self) -> Tensors: ...

    def weights(self) -> Iterator[tuple[str, torch.Tensor]]: ...


@dataclass
class _MegatronWeights:
    reader: CheckpointReader
    skeleton: Any
    dtype: torch.dtype

    def adapter_weights(self) -> Tensors:
        return {}

    def weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        return megatron_weights(self.reader, self.skeleton)


def saved_weights(
    folder: StoragePath,
    plan: Json,
    spec: Spec,
    model: ModelDescription,
    adapter: Adapter | None,
    base: ModelFiles | None,
    is_whole: bool,
    needs_base: bool,
) -> SavedWeights:
    """The base's weights are fetched only if the checkpoint lacks some that are wanted."""
    reader, dtype, source = CheckpointReader(folder), COMPUTE_DTYPES[plan["precision"]], None
    if needs_base or spec.prompt_learning or (is_whole and (adapter or towers(model.skeleton()))):
        source = InitialWeights(model, base.fetch_weights() if base else [], spec.training.seed, torch.device("cpu"))
    if adapter and source:
        adapter.check_base(source, lambda _: None)
    if plan["engine"] == "megatron":
        return _MegatronWeights(reader, model.skeleton(), dtype)
    return Fsdp2Weights(reader, model, adapter, source, dtype)
