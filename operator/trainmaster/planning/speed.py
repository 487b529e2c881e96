"""A rough model of a step's time. It is meant to put layouts in order, and to tell hours from days."""

import math

from trainmaster.planning.flops import training_flops
from trainmaster.planning.gpus import CARDS, Card
from trainmaster.planning.workload import Choice, Workload

_BEST_SHARE_OF_PEAK = 0.55
_HALF_SPEED_AREA = 1.5e6  # tokens x width at which a block's products reach half of that
_FP8_GAIN = 1.25
_RECOMPUTED = {"none": 0.0, "selective": 0.08, "full": 0.33}
_NETWORK = 12e9  # bytes a second and GPU between nodes
_MEMORY_BYTES_PER_FLOP = 0.003
_SECONDS_PER_HOP = 5e-6


def step_seconds(work: Workload, choice: Choice, card: Card | None) -> float:
    """An unknown card is taken for a common one."""
    card, shape, layout, size = card or CARDS["a100-80gb"], work.shape, choice.layout, work.number_bytes
    per_node, groups = work.spec.resources.ranks_per_node, work.data_parallel(layout)
    length, examples, frozen = work.typical_length, work.examples_per_rank(layout), work.spec.freezes_model
    per_row = work.spec.kind.examples_per_row
    packed = work.spec.training.packing is not False
    micro_batches = (
        math.ceil(examples * length / (choice.micro_batch_size * work.length)) if packed else work.micro_batches(choice)
    )
    examples *= per_row
    tokens = examples * length / micro_batches / layout.context
    peak, blocks = card.teraflops * 1e12, shape.layers / layout.pipeline

    def transfer(amount: float, ranks: int, stride: int, times: float) -> float:
        """A ring of ranks that lie `stride` apart. Its share of each node's links carries it between nodes."""
        speed = card.link if ranks * stride <= per_node else min(card.link, _NETWORK * max(1, per_node // stride))
        return (ranks - 1) * (amount / ranks / speed + times * _SECONDS_PER_HOP)

    area = tokens * shape.hidden / layout.tensor
    speed = peak * _BEST_SHARE_OF_PEAK * area / (area + _HALF_SPEED_AREA)
    speed *= _FP8_GAIN if work.precision == "fp8-mixed" else 1 / 8 if work.precision == "fp32" else 1
    flops = examples * training_flops(shape, frozen, length, length * work.target_share, length * length)
    if work.teacher:  # a forward pass is a third of a training one
        flops += examples * training_flops(work.teacher, False, length, length, length * length) / 3 * layout.tensor
    if layout.engine == "fsdp2":  # every tensor rank computes the whole head
        flops += examples * 6 * shape.embedding * length * work.target_share * (layout.tensor - 1)
    busy = flops / layout.model_ranks / speed * (1 + _RECOMPUTED[choice.recomputation])
    busy += micro_batches * transfer(8 * blocks * tokens * shape.hidden * size, layout.tensor, 1, 8 * blocks)
    busy *= 1 + (layout.pipeline - 1) / (micro_batches * layout.virtual_pipeline)

    whole, trained = (
        count / (layout.tensor * layout.pipeline) for count in (shape.parameters, work.trained_parameters)
    )
    shards, rounds = (
        groups // layout.replicate,
        1 if choice.keep_gathered or layout.engine == "megatron" else micro_batches,
    )
    gathers = 1 if choice.keep_gathered or layout.engine == "megatron" else 2
    moved = rounds * (gathers * size * whole + 4 * trained)
    talk = transfer(moved, shards, layout.tensor, rounds * (gathers + 1) * blocks)
    talk += transfer(8 * trained / shards, layout.replicate, layout.tensor * shards, 2 * blocks)
    copying = (2 * moved + 28 * trained / shards) / (peak * _MEMORY_BYTES_PER_FLOP)
    # Communication runs beside computation, but takes some of the GPU from it.
    return max(busy, talk) + 0.2 * min(busy, talk) + copying


def with_rollouts(work: Workload, choice: Choice, card: Card) -> float:
    """A step's seconds with those of writing its answers, which reads the weights and the cache once for each token."""
    training, spec = step_seconds(work, choice, card), work.spec
    if not spec.grpo:
        return training
    resources = spec.resources
    rows = spec.training.global_batch_size / (resources.aside_per_node * resources.nodes or resources.ranks)
    rounds = 1 if spec.grpo.uses_vllm else math.ceil(rows / choice.rows_at_once)
    read = rounds * work.number_bytes * work.shape.parameters + rows * work.cache_bytes_per_row / 2
    writing = spec.new_tokens * read / (card.teraflops * 1e12 * _MEMORY_BYTES_PER_FLOP * _BEST_SHARE_OF_PEAK)
    return max(training, writing) if spec.grpo.uses_vllm and spec.grpo.rollouts.max_lag else training + writing
