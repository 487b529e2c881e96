"""Brings out of each block which experts its tokens went to, also where it is compiled or recomputed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

Forward = Callable[..., Any]


def forward_of(module: torch.nn.Module) -> Forward:
    """Not as a bound method, for which the compiler would build a graph in each layer."""
    return vars(module).get("forward") or partial(type(module).forward, module)


def _noting_choices(seen: list[torch.Tensor], forward: Forward, *inputs: Any, **named: Any) -> Any:
    seen.append(inputs[1] if len(inputs) > 1 else named["top_k_index"])
    return forward(*inputs, **named)


def _noting_logits(seen: list[torch.Tensor], index: int, forward: Forward, *inputs: Any, **named: Any) -> Any:
    output = forward(*inputs, **named)
    seen.append(output[index] if isinstance(output, tuple) else output)
    return output


def _returning(seen: list[torch.Tensor], forward: Forward, *inputs: Any, **named: Any) -> Any:
    seen.clear()  # recomputation stops half-way
    output = forward(*inputs, **named), tuple(seen)
    seen.clear()
    return output


def _collecting(found: list[torch.Tensor], forward: Forward, *inputs: Any, **named: Any) -> Any:
    output, tensors = forward(*inputs, **named)
    found += tensors
    return output


class Routing:
    def __init__(self, model: Any, experts: list[str], with_logits: bool) -> None:
        self._seen: list[torch.Tensor] = []
        self.found: list[torch.Tensor] = []  # in this micro-batch
        for module in map(model.get_submodule, experts):
            module.forward = partial(_noting_choices, self._seen, forward_of(module))
        if with_logits and (recorder := (model.get_decoder()._can_record_outputs or {}).get("router_logits")):
            kind, index = getattr(recorder, "target_class", recorder), getattr(recorder, "index", 1)
            for name, module in model.named_modules():
                if isinstance(module, kind) and (getattr(recorder, "layer_name", None) or "") in name:
                    module.forward = partial(_noting_logits, self._seen, index, forward_of(module))

    def returning(self, forward: Forward) -> Forward:
        """Wraps a block before it is compiled or recomputed, and adds its routing to its result."""
        return partial(_returning, self._seen, forward)

    def collecting(self, forward: Forward) -> Forward:
        """Wraps the compiled or recomputed block, and moves the routing from its result into `found`."""
        return partial(_collecting, self.found, forward)
