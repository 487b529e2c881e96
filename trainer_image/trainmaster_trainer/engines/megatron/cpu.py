"""Lets Megatron Core, which has no CPU path, run over gloo. Used only when the job has no GPU."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.tensor_parallel import random


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(factory)
    def redirected(*arguments: Any, **options: Any) -> torch.Tensor:
        if str(options.get("device")).startswith("cuda"):
            options["device"] = "cpu"
        return factory(*arguments, **options)

    return redirected


def _type_as_if_on_cuda(original: Callable[..., Any]) -> Callable[..., Any]:
    """The optimizer sorts parameters by names such as torch.cuda.FloatTensor."""

    def tensor_type(tensor: torch.Tensor, *arguments: Any, **options: Any) -> Any:
        result = original(tensor, *arguments, **options)
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result

    return tensor_type


@functools.cache
def redirect_cuda_to_cpu() -> None:
    # torch lists its factories at the first use of a default device. Listing the wrappers would undo every later one.
    with torch.device("meta"):
        torch.empty(0)
    replacements: list[tuple[Any, str, Any]] = [
        (torch.cuda, "current_device", lambda: "cpu"),
        (torch.cuda, "synchronize", lambda *_: None),
        (torch.cuda, "manual_seed", torch.default_generator.manual_seed),
        (torch.cuda, "get_rng_state", lambda *_, **__: torch.get_rng_state()),
        (random, "_get_cuda_rng_state", lambda *_, **__: torch.get_rng_state()),
        (random, "_set_cuda_rng_state", lambda state, *_, **__: torch.set_rng_state(state)),
        (torch.Tensor, "cuda", lambda tensor, *_, **__: tensor),
        (torch.Tensor, "type", _type_as_if_on_cuda(torch.Tensor.type)),
        *((torch, name, _on_cpu(getattr(torch, name))) for name in ("tensor", "zeros", "ones", "empty", "arange")),
    ]
    for owner, name, replacement in replacements:
        setattr(owner, name, replacement)
