"""Grouped matrix products in Triton, for the cards on which torch would wait for the GPU and loop over experts."""

# mypy: disable-error-code="no-untyped-def"
# Triton reads a kernel's annotations as its own types, so only its constants have any.

import torch
import triton
import triton.language as tl

_STEP = 32  # along the dimension that is summed over


@triton.jit
def _product(
    rows,
    weights,
    ends,
    output,
    expert_stride,
    input_stride,
    output_stride,
    EXPERTS: tl.constexpr,
    SLOTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
):
    """A tile holds rows of one expert. Each program finds its own from the counts, which the host never sees."""
    slots = tl.arange(0, SLOTS)
    all_ends = tl.load(ends + slots, slots < EXPERTS, 0)
    all_starts = tl.load(ends + slots - 1, (slots > 0) & (slots < EXPERTS), 0)
    tiles = (all_ends - all_starts + HEIGHT - 1) // HEIGHT
    tile, column_tile = tl.program_id(0) // tl.cdiv(OUTPUTS, WIDTH), tl.program_id(0) % tl.cdiv(OUTPUTS, WIDTH)
    is_earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32), 0)
    if expert < EXPERTS:
        start = tl.sum(tl.where(slots == expert, all_starts, 0), 0)
        own = start + (tile - tl.sum(tl.where(is_earlier, tiles, 0), 0)) * HEIGHT + tl.arange(0, HEIGHT)
        is_own = (own < tl.load(ends + expert))[:, None]
        own = own.to(tl.int64)[:, None]
        columns = (column_tile * WIDTH + tl.arange(0, WIDTH))[None, :]
        matrix = weights + expert.to(tl.int64) * expert_stride + columns * output_stride
        total = tl.zeros((HEIGHT, WIDTH), tl.float32)
        for first in range(0, INPUTS, STEP):
            inner = first + tl.arange(0, STEP)
            left = tl.load(rows + own * INPUTS + inner[None, :], is_own & (inner[None, :] < INPUTS), 0.0)
            right = tl.load(
                matrix + inner[:, None] * input_stride, (inner[:, None] < INPUTS) & (columns < OUTPUTS), 0.0
            )
            total = tl.dot(left, right, total)
        tl.store(output + own * OUTPUTS + columns, total.to(output.dtype.element_ty), is_own & (columns < OUTPUTS))


@triton.jit
def _outer_product(
    lefts,
    rights,
    ends,
    output,
    LEFT: tl.constexpr,
    RIGHT: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
):
    expert = tl.program_id(2)
    first, end = tl.load(ends + expert - 1, expert > 0, 0), tl.load(ends + expert)
    lines = (tl.program_id(1) * HEIGHT + tl.arange(0, HEIGHT))[:, None]
    columns = (tl.program_id(0) * WIDTH + tl.arange(0, WIDTH))[None, :]
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for start in range(first, end, STEP):
        own = (start + tl.arange(0, STEP)).to(tl.int64)
        left = tl.load(lefts + own[None, :] * LEFT + lines, (own[None, :] < end) & (lines < LEFT), 0.0)
        right = tl.load(rights + own[:, None] * RIGHT + columns, (own[:, None] < end) & (columns < RIGHT), 0.0)
        total = tl.dot(left, right, total)
    places = (expert.to(tl.int64) * LEFT + lines) * RIGHT + columns
    tl.store(output + places, total.to(output.dtype.element_ty), (lines < LEFT) & (columns < RIGHT))


def _tile(size: int) -> int:
    return min(128, max(16, triton.next_power_of_2(size)))


def product(rows: torch.Tensor, weights: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    experts, inputs, outputs = weights.shape
    output, height, width = rows.new_empty(len(rows), outputs), 64, _tile(outputs)
    # Each expert can leave one tile partly empty.
    tiles = (triton.cdiv(len(rows), height) + experts) * triton.cdiv(outputs, width)
    sizes = experts, max(2, triton.next_power_of_2(experts)), inputs, outputs, height, width, _STEP
    _product[(tiles,)](rows.contiguous(), weights, ends, output, *weights.stride(), *sizes)
    return output


def outer_product(lefts: torch.Tensor, rights: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    left, right = lefts.shape[1], rights.shape[1]
    output, height, width = lefts.new_empty(len(ends), left, right), min(64, _tile(left)), _tile(right)
    grid = triton.cdiv(right, width), triton.cdiv(left, height), len(ends)
    _outer_product[grid](lefts.contiguous(), rights.contiguous(), ends, output, left, right, height, width, _STEP)
    return output
