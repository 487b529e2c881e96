"""Sends each token to the ranks that hold its experts, and brings their outputs back. No token is dropped.

How many rows arrive is known only once the ranks have told each other. That is done by operators of our own, so that
a block still compiles whole, and waits for the GPU once: a recomputed block uses the same route again.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

# Or the compiler would end its graph at the route.
torch._dynamo.config.capture_dynamic_output_shape_ops = True


class ExpertGroup(NamedTuple):
    name: str  # of its process group
    size: int
    rank: int

    def own(self, experts: int) -> slice:
        return slice(self.rank * experts // self.size, (self.rank + 1) * experts // self.size)


def read_traffic(traffic: torch.Tensor, rows: int, group: Any) -> torch.Tensor:
    """Brings to the host how many of its `rows` this rank sends to each rank, and how many it gets from each."""
    return traffic.cpu()


@torch.library.custom_op("trainmaster::plan_route", mutates_args=())
def plan_route(chosen: torch.Tensor, experts: int, group_name: str) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """`chosen` is sorted. Gives the traffic, each arriving row's place when sorted by expert, and those experts.

    One row of zeros is added at the end, so that no kernel is given none, and every weight gets a gradient.
    """
    group = _resolve_process_group(group_name)  # type: ignore[arg-type]
    size, own = group.size(), experts // group.size()
    sent = torch.searchsorted(chosen, torch.arange(experts + 1, device=chosen.device)).diff()
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    traffic = read_traffic(torch.stack([sent, received]).view(2, size, own).sum(dim=2), len(chosen), group)
    received[-1] += 1
    numbers = torch.arange(experts, device=chosen.device) % own + group.rank() * own
    arriving, order = numbers.repeat_interleave(received, output_size=int(traffic[1].sum()) + 1).sort(stable=True)
    return traffic, torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device)), arriving


@plan_route.register_fake
def _(chosen: torch.Tensor, experts: int, group_name: str) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    rows, size = torch.library.get_ctx().new_dynamic_size(min=1), _resolve_process_group(group_name).size()  # type: ignore[arg-type]
    return chosen.new_empty(2, size, device="cpu"), chosen.new_empty(rows), chosen.new_empty(rows)


@torch.library.custom_op("trainmaster::exchange_rows", mutates_args=())
def exchange_rows(
    rows: torch.Tensor,
    taken: torch.Tensor,
    placed: torch.Tensor,
    traffic: torch.Tensor,
    outward: bool,
    copies: int,
    group_name: str,
    after: torch.Tensor | None = None,
) -> torch.Tensor:
    """Sends the rows in the order of `taken`, in which each has `copies` numbers. Those that arrive go to `placed`.

    `after` is not read. It keeps a compiler from running this before the exchange that made it.
    """
    sent, received = traffic.tolist()[:: 1 if outward else -1]
    arrived = rows.new_empty(sum(received), rows.shape[1])
    leaving = rows.index_select(0, taken[: sum(sent)] // copies)
    dist.all_to_all_single(arrived, leaving, received, sent, group=_resolve_process_group(group_name))  # type: ignore[arg-type]
    del leaving
    output = rows.new_empty(len(placed), rows.shape[1]).index_copy_(0, placed[: len(arrived)], arrived)
    output[len(arrived) :].zero_()
    return output


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    _, taken, placed, traffic, ctx.outward, ctx.copies, ctx.group_name, _ = inputs
    # Ranks compile on their own, and must all recompute the way back before they send its gradient.
    ctx.save_for_backward(taken, placed, traffic, None if ctx.outward else output)


def _backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    taken, placed, traffic, after = context.saved_tensors
    found = exchange_rows(gradient, placed, taken, traffic, not context.outward, 1, context.group_name, after)
    return found.unflatten(0, (-1, context.copies)).sum(dim=1) if context.copies > 1 else found, *[None] * 7


exchange_rows.register_autograd(_backward, setup_context=_save)
exchange_rows.register_fake(lambda rows, taken, placed, *_, **__: rows.new_empty(placed.shape[0], rows.shape[1]))

_keeping_the_route = partial(create_selective_checkpoint_contexts, [torch.ops.trainmaster.plan_route.default])
# Newer releases of torch must be told that the route stays where it is when activations are offloaded.
_NOT_OFFLOADED: dict[str, Any] = dict.fromkeys(
    {"respect_saved_tensors_hooks"} & inspect.signature(checkpoint).parameters.keys(), False
)


def recomputed(forward: Callable[..., Any], exchanges: bool) -> Callable[..., Any]:
    """Keeps nothing for the backward pass but its inputs and, if it `exchanges` tokens, their route."""
    options: dict[str, Any] = _NOT_OFFLOADED | {"context_fn": _keeping_the_route} if exchanges else {}
    return partial(checkpoint, forward, use_reentrant=False, **options)
