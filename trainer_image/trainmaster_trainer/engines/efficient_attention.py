"""torch's memory-efficient attention on a pack: for a T4, for fp32, and for heads that are too large for flash.

It is an operator of our own, because torch's way to call the kernel's backward pass has two faults. It forgets the
sliding window, and it takes memory for each example as if it were as long as the longest.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from trainmaster.planning.activations import ATTENTION_WORKSPACE_ROWS

_NO_MASK, _ALIGNED_AT_THE_START, _ALIGNED_AT_THE_END = range(3)
_TILE = 128  # the most rows that the kernel works on at once. Its workspace holds whole tiles
_LOG_SUM_ALIGNMENT = 32


def _ungrouped(heads: int, tensor: torch.Tensor) -> torch.Tensor:
    """The kernel wants a batch of one, and a key for each head."""
    groups = heads // tensor.shape[1]
    return tensor[:, :, None].expand(-1, -1, groups, -1).flatten(1, 2).contiguous()[None]


def _upload(numbers: np.ndarray, like: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(numbers).to(like.device, non_blocking=True)


def _places(starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each token, its example and its place in that."""
    examples = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
    return examples, np.arange(starts[-1]) - starts[examples]


def _longest(starts: np.ndarray) -> int:
    return int(np.diff(starts).max())


@torch.library.custom_op("trainmaster::efficient_attention", mutates_args=())
def efficient_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    query_starts: torch.Tensor,
    key_starts: torch.Tensor,
    causal: bool,
    window: int | None,
    scale: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Takes (tokens, heads, size), and the examples' boundaries on the host. Gives the output and each log-sum-exp."""
    starts = query_starts.numpy(), key_starts.numpy()
    output, log_sums, *_ = torch.ops.aten._efficient_attention_forward(
        *(_ungrouped(query.shape[1], tensor) for tensor in (query, key, value)),
        None,
        *(_upload(each, query) for each in starts),
        *map(_longest, starts),
        0.0,
        _ALIGNED_AT_THE_END if causal else _NO_MASK,
        True,
        scale=scale,
        window_size=window,
    )
    examples, places = (_upload(each, query) for each in _places(starts[0]))
    return output[0], log_sums[examples, :, places].contiguous()


def runs(lengths: list[int], most_rows: int) -> Iterator[tuple[int, int]]:
    """Stretches of neighbouring examples whose workspace has at most so many rows, or that are one example."""
    first = widest = 0
    for number, length in enumerate(lengths):
        rows = length + -length % _TILE + _TILE  # and a tile for the keys' gradients
        if number > first and (number - first + 1) * max(widest, rows) > most_rows:
            yield first, number
            first, widest = number, 0
        widest = max(widest, rows)
    yield first, len(lengths)


def _gradients_of_a_run(
    of_queries: list[torch.Tensor],
    of_keys: list[torch.Tensor],
    starts: np.ndarray,
    key_starts: np.ndarray,
    causal: bool,
    window: int | None,
    scale: float,
) -> tuple[torch.Tensor, ...]:
    *rows, log_sums = of_queries
    (examples, places), heads, own = _places(starts), log_sums.shape[1], None
    if window and starts[-1] != key_starts[-1]:
        # Backward, the kernel counts the window as if each query had the place of the key of the same number. So
        # the branches of a tree get empty queries for their ancestors.
        places = places + (np.diff(key_starts) - np.diff(starts))[examples]
        starts, own = key_starts, _upload(key_starts[examples] + places, log_sums)
        rows = [each.new_zeros(starts[-1], *each.shape[1:]).index_copy_(0, own, each) for each in rows]
    width = _longest(starts) + -_longest(starts) % _LOG_SUM_ALIGNMENT
    padded = log_sums.new_full((len(starts) - 1, heads, width), torch.inf)  # a query that attends to nothing
    padded[_upload(examples, padded), :, _upload(places, padded)] = log_sums
    gradient, query, output, key, value = (_ungrouped(heads, each) for each in (*rows, *of_keys))
    no_seed = torch.zeros((), dtype=torch.int64)
    of_query, of_key, of_value, _ = torch.ops.aten._efficient_attention_backward(
        *(gradient, query, key, value, None, output),
        *(_upload(starts, query), _upload(key_starts, query), _longest(starts), _longest(key_starts)),
        *(padded, 0.0, no_seed, no_seed),
        (_ALIGNED_AT_THE_START if window else _ALIGNED_AT_THE_END) if causal else _NO_MASK,
        False,
        scale=scale,
        window_size=window,
    )
    grouped = (each[0].unflatten(1, (of_keys[0].shape[1], -1)).sum(2) for each in (of_key, of_value))
    return of_query[0] if own is None else of_query[0, own], *grouped


@torch.library.custom_op("trainmaster::efficient_attention_gradients", mutates_args=())
def _gradients(
    gradient: torch.Tensor, saved: list[torch.Tensor], causal: bool, window: int | None, scale: float
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    query, key, value, query_starts, key_starts, output, log_sums = saved
    starts = query_starts.numpy(), key_starts.numpy()
    of_query, of_key, of_value = (each.new_empty(each.shape) for each in (query, key, value))
    # By the keys, which are as many as the queries or more, and are copied for each head.
    for first, end in runs(np.diff(starts[1]).tolist(), ATTENTION_WORKSPACE_ROWS * len(query)):
        queries, keys = (slice(each[first], each[end]) for each in starts)
        of_query[queries], of_key[keys], of_value[keys] = _gradients_of_a_run(
            [each[queries] for each in (gradient, query, output, log_sums)],
            [key[keys], value[keys]],
            starts[0][first : end + 1] - queries.start,
            starts[1][first : end + 1] - keys.start,
            causal,
            window,
            scale,
        )
    return of_query, of_key, of_value


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:5], *output)
    ctx.settings = inputs[5:]


def _backward(context: Any, gradient: torch.Tensor, _: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return *_gradients(gradient, list(context.saved_tensors), *context.settings), *[None] * 5


efficient_attention.register_autograd(_backward, setup_context=_save)
efficient_attention.register_fake(
    lambda query, _, value, *others: (
        query.new_empty(*query.shape[:2], value.shape[2]),
        query.new_empty(query.shape[:2], dtype=torch.float32),
    )
)
_gradients.register_fake(lambda _, saved, *others: tuple(each.new_empty(each.shape) for each in saved[:3]))
