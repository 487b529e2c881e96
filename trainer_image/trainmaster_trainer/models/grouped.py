"""Multiplies rows that are sorted by expert, each by its expert's matrix. `ends` says where each expert's rows end."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, Literal

import torch
import torch.nn.functional as F

Kernel = Literal["hopper", "blackwell", "triton", "loop"]
_FEWEST_ROWS = 16


def _stretches(ends: torch.Tensor) -> Iterator[tuple[int, slice]]:
    """Of the experts that have rows. This waits for the GPU."""
    pairs = enumerate(itertools.pairwise([0, *ends.tolist()]))
    return ((expert, slice(start, end)) for expert, (start, end) in pairs if start < end)


def _product_in_a_loop(rows: torch.Tensor, weights: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    output = rows.new_empty(len(rows), weights.shape[2])
    for expert, own in _stretches(ends):
        if (missing := _FEWEST_ROWS - len(rows[own])) > 0:
            # cuBLAS rounds by the number of rows, and the packing probe would take that for a leak between examples.
            output[own] = (F.pad(rows[own], (0, 0, 0, missing)) @ weights[expert])[:-missing]
        else:
            torch.mm(rows[own], weights[expert], out=output[own])
    return output


def _outer_product_in_a_loop(lefts: torch.Tensor, rights: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    output = lefts.new_zeros(len(ends), lefts.shape[1], rights.shape[1])
    for expert, own in _stretches(ends):
        torch.mm(lefts[own].t(), rights[own], out=output[expert])
    return output


@functools.cache
def _triton_works(device: torch.device, dtype: torch.dtype) -> bool:
    """Tried on small whole numbers, whose sums are exact. Triton needs a C compiler, which an image may lack."""
    rows, weights = (
        (torch.arange(shape.numel(), device=device) % 3 - 1).to(dtype).view(shape)
        for shape in (torch.Size((100, 40)), torch.Size((3, 40, 25)))
    )
    ends = torch.tensor([70, 70, 100], dtype=torch.int32, device=device)
    try:
        from trainmaster_trainer.models import grouped_kernels

        found = grouped_kernels.product(rows, weights, ends), grouped_kernels.outer_product(rows, rows, ends)
    except Exception as error:  # the compiler's errors have no common class
        print(f"Experts are computed one by one, since Triton failed ({type(error).__name__}: {error}).", flush=True)
        return False
    expected = _product_in_a_loop(rows, weights, ends), _outer_product_in_a_loop(rows, rows, ends)
    return all(map(torch.equal, found, expected))


def kernel_for(rows: torch.Tensor, *widths: int) -> Kernel:
    # Triton does not use a T4's matrix units.
    if not rows.is_cuda or rows.dtype == torch.float32 or (major := torch.cuda.get_device_capability()[0]) < 8:
        return "loop"
    if major in (9, 10) and rows.dtype == torch.bfloat16 and not any(width % 8 for width in widths):
        return "hopper" if major == 9 else "blackwell"  # torch has a kernel for these
    return "triton" if _triton_works(rows.device, rows.dtype) else "loop"


@torch.library.custom_op("trainmaster::grouped_product", mutates_args=())
def grouped_product(rows: torch.Tensor, weights: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """From (rows, inputs) and (experts, inputs, outputs) to (rows, outputs)."""
    match kernel_for(rows, *weights.shape[1:]):
        case "loop":
            return _product_in_a_loop(rows, weights, ends)
        case "triton":
            from trainmaster_trainer.models import grouped_kernels

            return grouped_kernels.product(rows, weights, ends)
    return F.grouped_mm(rows.contiguous(), weights, offs=ends)


@torch.library.custom_op("trainmaster::grouped_outer_product", mutates_args=())
def _outer_product(lefts: torch.Tensor, rights: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """For each expert, the sum of its rows' outer products."""
    match kernel := kernel_for(lefts, lefts.shape[1], rights.shape[1]):
        case "loop":
            return _outer_product_in_a_loop(lefts, rights, ends)
        case "triton":
            from trainmaster_trainer.models import grouped_kernels

            return grouped_kernels.outer_product(lefts, rights, ends)
    output = F.grouped_mm(lefts.contiguous().t(), rights.contiguous(), offs=ends)
    if kernel == "blackwell":  # which writes nothing for an expert without rows
        output.masked_fill_((ends.diff(prepend=ends.new_zeros(1)) == 0)[:, None, None], 0)
    return output


def _backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    rows, weights, ends = context.saved_tensors
    of_rows = grouped_product(gradient, weights.mT, ends) if context.needs_input_grad[0] else None
    if rows is None:
        return of_rows, None, None
    # Laid out as the weights are, or it would be copied.
    is_transposed = weights.stride(2) != 1
    of_weights = _outer_product(gradient, rows, ends).mT if is_transposed else _outer_product(rows, gradient, ends)
    return of_rows, of_weights, None


def _save(ctx: Any, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
    rows, weights, ends = inputs
    ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weights, ends)


grouped_product.register_autograd(_backward, setup_context=_save)
grouped_product.register_fake(lambda rows, weights, _: rows.new_empty(rows.shape[0], weights.shape[2]))
_outer_product.register_fake(
    lambda lefts, rights, ends: lefts.new_empty(ends.shape[0], lefts.shape[1], rights.shape[1])
)
