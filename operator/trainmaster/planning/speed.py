"""A rough model of a step's time. It is meant to put layouts in order, and to tell hours from days."""

import math

from trainmaster.planning.flops import training_flops
from trainmaster.planning.gpus import CARDS, Card
from trainmaster.planning.workload import Choice, Workload

_BEST_SHARE_OF_PEAK = 0.55
_HALF_SPEED_AREA = 1.5e6  # tokens x width at which a block's products reach half of that
_FP8_GAIN = 1.25
_RECOMPUTED = {"none": 0.0, "selective": 0.08, "full": 0.33, "offloaded": 0.35}
_NETWORK = 12e9  # bytes a second and GPU between nodes
_MEMORY_BYTES_PER_FLOP = 0.003
_SECONDS_PER_HOP = 5e-6
_SECONDS_PER_SYNC = 3e-4  # the GPU idles until the host has launched its next kernels
_HOST_LINK = 20e9  # bytes a second between a GPU and pinned memory
_HALF_SPEED_ROWS = 600  # of an expert, at which its products reach half their speed
_UNEVEN_EXPERTS = 1.15  # ranks wait for the one whose experts got the most tokens


def _exchange_seconds(work: Workload, choice: Choice, card: Card, tokens: float) -> float:
    """What one block of one micro-batch waits for, on FSDP2: tokens between ranks, and to the host and back."""
    shape, layout, passes = work.shape, choice.layout, 2 + (choice.recomputation != "none")
    if layout.engine == "megatron":
        return 0

    def all_to_all(width: float, ranks: int) -> float:
        speed = card.link if ranks * layout.tensor <= work.spec.resources.ranks_per_node else min(card.link, _NETWORK)
        return 2 * passes * (ranks - 1) * (tokens * width * work.number_bytes / ranks / speed + _SECONDS_PER_HOP)

    seconds = all_to_all((shape.query_width + shape.key_width) / layout.tensor, layout.context)
    seconds += all_to_all(work.routed_width, layout.expert) + _SECONDS_PER_SYNC * (layout.expert > 1)
    return seconds + 2 * tokens * shape.hidden * work.number_bytes / _HOST_LINK * (choice.recomputation == "offloaded")


def _slowed_by_experts(work: Workload, choice: Choice, tokens: float) -> float:
    """An expert with few rows waits for its weights. Under expert parallelism it has the rows of the whole group."""
    shape, group = work.shape, choice.layout.expert
    if not (active := shape.active_matrices - (shape.block_matrices - work.block_experts)) or not work.block_experts:
        return 1
    rows = tokens * group * active / work.block_experts
    slowed = (1 + _HALF_SPEED_ROWS / rows) * (_UNEVEN_EXPERTS if group > 1 else 1)
    return 1 + (slowed - 1) * active / shape.active_matrices


def step_seconds(work: Workload, choice: Choice, card: Card | None) -> float:
    """An unknown card is taken for a common one."""
    card, shape, layout, size = card or CARDS["a100-80gb"], work.shape, choice.layout, work.number_bytes
    per_node = work.spec.resources.ranks_per_node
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
    if work.images:
        rows = examples / per_row / work.answers_per_row
        flops += rows * work.images.flops_per_row(shape.towers, work.trained_in_towers > 0) * layout.model_ranks
    if layout.engine == "fsdp2":  # every tensor rank computes the whole head
        flops += examples * 6 * shape.embedding * length * work.target_share * (layout.tensor - 1)
    looks_ahead = work.spec.kind.extra_forward * (micro_batches - 1) / micro_batches
    looks_ahead -= work.spec.reads_ratings  # of a pair's two examples, one has no backward pass
    busy = flops / layout.model_ranks / speed * (1 + _RECOMPUTED[choice.recomputation] + looks_ahead / 3)
    busy *= _slowed_by_experts(work, choice, tokens)
    busy += micro_batches * transfer(8 * blocks * tokens * shape.hidden * size, layout.tensor, 1, 8 * blocks)
    busy += micro_batches * blocks * _exchange_seconds(work, choice, card, tokens)
    busy *= 1 + (layout.pipeline - 1) / (micro_batches * layout.virtual_pipeline)

    whole, trained = (
        count / (layout.tensor * layout.pipeline) for count in (shape.parameters, work.trained_parameters)
    )
    gathers_once = choice.keep_gathered or layout.engine == "megatron"
    shards, rounds, gathers = work.shards(layout), *((1, 1) if gathers_once else (micro_batches, 2))
    experts = shape.layers * work.block_experts * (layout.expert > 1)
    of_experts = rounds * experts * (gathers * size + 4 * (not frozen))
    of_others = rounds * (gathers * size * whole + 4 * trained) - of_experts
    hops, moved = rounds * (gathers + 1) * blocks, of_others + of_experts / layout.expert
    talk = transfer(of_others, shards, layout.tensor, hops)
    talk += transfer(of_experts / layout.expert, shards // layout.expert, layout.expert, hops) if experts else 0
    talk += transfer(8 * trained / shards, layout.replicate, layout.tensor * shards, 2 * blocks)
    copying = (2 * moved + 28 * trained / shards) / (peak * _MEMORY_BYTES_PER_FLOP)
    copying += 2 * work.optimizer_bytes * trained / shards / _HOST_LINK * choice.offload_optimizer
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
