"""The optimizer's tensors in a checkpoint, in Megatron's `fully_reshardable` format.

A rank holds flat slices, and the format wants whole parameters. Megatron gathers all of them in the host memory of
every data-parallel rank, or at best of one. Here each parameter has one owner, so each rank holds and writes its share.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensorFactory

from trainmaster_trainer.data.balancing import balance

_KINDS = ("param", "exp_avg", "exp_avg_sq")


class OptimizerTensors:
    def __init__(self, optimizer: Any) -> None:
        self._optimizer, self._group = optimizer, optimizer.data_parallel_group
        self._parameters = [parameter for buffer in optimizer.buffers for parameter in buffer.param_index_map]
        sizes = [parameter.numel() for parameter in self._parameters]
        shares = balance(range(len(sizes)), sizes, self._group.size())
        self._owners = {number: rank for rank, numbers in enumerate(shares) for number in numbers}

    def _own_slice(self, parameter: torch.Tensor, kind: str, whole: torch.Tensor) -> list[torch.Tensor]:
        """This rank's part of the tensor, and the same part of `whole`. Nothing if it has none."""
        if parameter not in self._optimizer.model_param_gbuf_map:
            return []
        part = self._optimizer._get_model_param_range_map(parameter)["param"]
        return [self._optimizer._get_main_param_and_optimizer_states(parameter)[kind], whole[part.start : part.end]]

    def empty(self, model_state: dict[str, Any]) -> dict[int, Any]:
        """Host tensors for the parameters that this rank owns, described as the model describes its own."""
        described = {each.data: each for each in nested_values(model_state)}

        def like(parameter: torch.Tensor, kind: str) -> Any:
            model = described[parameter]
            changes = {} if isinstance(model, ShardedTensorFactory) else {"dtype": torch.float32}
            return replace(
                model,
                key=f"optimizer.state.{kind}.{model.key}",
                data=torch.empty(parameter.shape),
                replica_id=(*model.replica_id[:2], 0),  # the last is the data-parallel rank, and only 0 is written
                **changes,
            )

        return {
            number: {kind: like(parameter, kind) for kind in _KINDS}
            for number, parameter in enumerate(self._parameters)
            if self._owners[number] == self._group.rank()
        }

    @torch.no_grad()
    def gather(self, model_state: dict[str, Any]) -> dict[int, Any]:
        owned = self.empty(model_state)
        for number, parameter in enumerate(self._parameters):
            for kind in _KINDS:
                whole = torch.zeros(parameter.numel(), device=parameter.device)
                if pair := self._own_slice(parameter, kind, whole):
                    pair[1].copy_(pair[0])
                dist.reduce(whole, group=self._group, group_dst=self._owners[number])  # the others add zeros
                if number in owned:
                    owned[number][kind].data.view(-1).copy_(whole)
        return owned

    @torch.no_grad()
    def scatter(self, loaded: dict[int, Any]) -> None:
        for number, parameter in enumerate(self._parameters):
            for kind in _KINDS:
                whole = torch.empty(parameter.numel(), device=parameter.device)
                if self._owners[number] == self._group.rank():
                    whole.copy_(loaded[number].pop(kind).flatten())
                dist.broadcast(whole, group=self._group, group_src=self._owners[number])
                if pair := self._own_slice(parameter, kind, whole):
                    pair[0].copy_(pair[1])
