"""CPU kernels for the operators that only CUDA has, with the habits of the real ones that the trainer must allow for.

They check our arguments and what we do with the results, not NVIDIA's kernels.
"""

import contextlib
import itertools
import json
import os
from pathlib import Path
from unittest import mock

import torch

CALLS = []  # the name of each attention kernel that has run, with the rows of its workspace


def _scores(query, key, scale, causal, window, from_the_end=True, window_from_the_end=True):
    """Of one example, as (heads, queries, keys)."""
    key = key.repeat_interleave(query.shape[1] // key.shape[1], dim=1)
    scores = torch.einsum("qhd,khd->hqk", query.float(), key.float()) * (scale or query.shape[-1] ** -0.5)
    behind, earlier = torch.arange(len(query))[:, None] - torch.arange(len(key)), len(key) - len(query)
    if causal:
        scores = scores.masked_fill(behind + earlier * from_the_end < 0, -torch.inf)
    return scores.masked_fill(behind + earlier * window_from_the_end >= window, -torch.inf) if window else scores


def _examples(query_starts, key_starts, longest_query, longest_key):
    assert query_starts.dtype == key_starts.dtype == torch.int32
    assert query_starts.diff().max() <= longest_query and key_starts.diff().max() <= longest_key
    slices = (itertools.starmap(slice, itertools.pairwise(each.tolist())) for each in (query_starts, key_starts))
    return list(zip(*slices, strict=True))


def _forward(query, key, value, examples, *mask):
    outputs, log_sums = [], []
    for queries, keys in examples:
        scores = _scores(query[queries], key[keys], *mask)
        values = value[keys].repeat_interleave(query.shape[1] // key.shape[1], dim=1).float()
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), values))
        log_sums.append(scores.logsumexp(-1))
    return torch.cat(outputs).to(query.dtype), log_sums


def _backward(gradient, query, key, value, output, log_sums, examples, scale, *mask):
    """From the stored output and log-sum-exps, as the real kernels work."""
    found, groups = [torch.full_like(each, torch.nan) for each in (query, key, value)], query.shape[1] // key.shape[1]
    for (queries, keys), log_sum in zip(examples, log_sums, strict=True):
        own, outer = query[queries].float(), gradient[queries].float()
        seen, values = (each[keys].repeat_interleave(groups, dim=1).float() for each in (key, value))
        weights = (_scores(own, seen, scale, *mask) - log_sum[:, : len(own), None]).exp()
        of_weights = torch.einsum("qhd,khd->hqk", outer, values) - (outer * output[queries]).sum(-1).t()[..., None]
        of_scores = weights * of_weights * (scale or query.shape[-1] ** -0.5)
        found[0][queries] = torch.einsum("hqk,khd->qhd", of_scores, seen)
        found[1][keys] = torch.einsum("hqk,qhd->khd", of_scores, own).unflatten(1, (-1, groups)).sum(2)
        found[2][keys] = torch.einsum("hqk,qhd->khd", weights, outer).unflatten(1, (-1, groups)).sum(2)
    return found


def _flash_window(options):
    return left + 1 if (left := options.get("window_size_left")) not in (None, -1) else None


def _flash(query, key, value, *arguments, scale=None, **options):
    *sizes, dropout, causal, _ = arguments
    assert query.shape[-1] == value.shape[-1] <= 256 and query.shape[-1] % 8 == 0 and not dropout
    CALLS.append(("flash", 0))
    output, log_sums = _forward(query, key, value, _examples(*sizes), scale, causal, _flash_window(options))
    state = torch.zeros(2, dtype=torch.uint64)
    return output, torch.cat(log_sums, 1), state, state[0].clone(), query.new_empty(0)


def _flash_backward(gradient, query, key, value, output, log_sums, *arguments, scale=None, **options):
    examples, causal = _examples(*arguments[:4]), arguments[5]
    log_sums = [log_sums[:, queries] for queries, _ in examples]
    return tuple(
        _backward(gradient, query, key, value, output, log_sums, examples, scale, causal, _flash_window(options))
    )


def _check_efficient(query, key, value):
    assert len(query) == 1 and query.shape[2] == key.shape[2] == value.shape[2], "it takes no grouped keys"
    assert all(each.stride(-1) == 1 and each.stride(2) % 8 == 0 for each in (query, key, value))


def _efficient(query, key, value, _, *arguments, scale=None, seqlen_k=None, window_size=None):
    sizes, (dropout, mask) = arguments[:4], arguments[4:6]
    _check_efficient(query, key, value)
    assert not dropout and (mask or not window_size)
    CALLS.append(("efficient", 0))
    alignment = (mask == 2,) * 2
    output, log_sums = _forward(query[0], key[0], value[0], _examples(*sizes), scale, mask, window_size, *alignment)
    padded = torch.full((len(log_sums), query.shape[2], sizes[2] + -sizes[2] % 32), torch.nan)
    for row, log_sum in zip(padded, log_sums, strict=True):
        row[:, : (length := log_sum.shape[1]) + -length % 32] = torch.inf
        row[:, :length] = log_sum
    return output[None], padded, torch.tensor(0), torch.tensor(0), *sizes[2:]


def _efficient_backward(gradient, query, key, value, _, output, *arguments, scale=None, window_size=None, **others):
    """It aligns a window at the start, whatever the mask, and takes a workspace by the longest example."""
    sizes, log_sums, mask = arguments[:4], arguments[4], arguments[8]
    _check_efficient(query, key, value)
    assert sizes[2] <= query.shape[1] and sizes[3] <= key.shape[1] and log_sums.shape[2] % 32 == 0
    CALLS.append(("efficient backward", len(log_sums) * sizes[2]))
    tensors = (each[0] for each in (gradient, query, key, value, output))
    found = _backward(*tensors, log_sums, _examples(*sizes), scale, mask, window_size, mask == 2, False)
    return *(each[None] for each in found), None


@contextlib.contextmanager
def attention_kernels():
    CALLS.clear()
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", _flash, "CPU")
        library.impl("_flash_attention_backward", _flash_backward, "CPU")
        library.impl("_efficient_attention_forward", _efficient, "CPU")
        library.impl("_efficient_attention_backward", _efficient_backward, "CPU")
        yield CALLS


_FOR_THE_PROCESS = contextlib.ExitStack()


def use_attention_kernel(kernel, file):
    """A rank's hook. The file gets the names of the kernels that ran."""
    from trainmaster_trainer.engines import base
    from trainmaster_trainer.runtime.channel import Reporter

    _FOR_THE_PROCESS.enter_context(attention_kernels())
    base.varlen_kernel, send = lambda *_: kernel, Reporter.send
    Reporter.send = lambda *given: (file.write_text(json.dumps(sorted({name for name, _ in CALLS}))), send(*given))


def copy_through_floats():
    """A rank's hook. CUDA's `_foreach_copy_` takes 16-bit numbers through fp32, which makes every NaN the same."""
    copy = torch._foreach_copy_

    def foreach_copy(targets, sources, non_blocking=False):
        rewritten = [each.where(each == each, torch.nan) if each.is_floating_point() else each for each in sources]
        copy(targets, rewritten, non_blocking)

    torch._foreach_copy_ = foreach_copy


def save_quantized_weights_as_used(folder):
    """A rank's hook. Each layer's packed weights are written as they are when it runs."""
    from trainmaster_trainer.adapters.lora import nf4

    copy_through_floats()
    linear, seen = nf4.linear, {}

    def saving(layer, *arguments):
        if layer not in seen:
            seen[layer] = layer.weight.detach().clone().view(torch.uint8)
            torch.save(list(seen.values()), Path(folder, f"{os.environ['RANK']}-of-{os.environ['WORLD_SIZE']}"))
        return linear(layer, *arguments)

    nf4.linear = saving


class FusedAdam(torch.optim.Optimizer):
    """As Transformer Engine's: no state until its first update, and steps counted by group."""

    def __init__(self, params, adam_w_mode, **settings):
        super().__init__(params, settings)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            step = group["step"] = group.get("step", 0) + 1
            first, second = group["betas"]
            for each in group["params"]:
                state = self.state[each]
                state.update(state or {key: torch.zeros_like(each) for key in ("exp_avg", "exp_avg_sq")})
                mean = state["exp_avg"].lerp_(each.grad, 1 - first) / (1 - first**step)
                square = state["exp_avg_sq"].lerp_(each.grad.square(), 1 - second) / (1 - second**step)
                each -= group["lr"] * (mean / (square.sqrt() + group["eps"]) + group["weight_decay"] * each)


def use_fused_adam():
    """A rank's hook: Megatron as it is where Transformer Engine is installed."""
    from megatron.core import optimizer

    for patch in (
        mock.patch.multiple(optimizer, Adam=FusedAdam, USING_PYTORCH_OPTIMIZER=False),
        mock.patch.multiple(optimizer.distrib_optimizer, Adam=FusedAdam, HAVE_APEX_OR_TE=True, USING_TE_OPTIMIZER=True),
    ):
        _FOR_THE_PROCESS.enter_context(patch)
