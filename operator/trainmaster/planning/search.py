"""Lists the ways in which a job could run. What the user has stated is the same in all of them."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from trainmaster.api.placement import Engine
from trainmaster.api.recipe import Recomputation
from trainmaster.api.spec import Spec
from trainmaster.planning.hardware import Hardware
from trainmaster.planning.layout import Layout, layout_works, stated_layout
from trainmaster.planning.shapes import Shape
from trainmaster.planning.speed import step_seconds
from trainmaster.planning.workload import Choice, Workload

RECOMPUTATIONS: tuple[Recomputation, ...] = ("none", "selective", "full")
# Without a known card: enough to keep the matrix units busy, and little enough to leave the memory to the model.
_CAUTIOUS_TOKENS = 2048
_CAUTIOUS_COPY_BYTES = 2 << 30
_MOST_TOKENS = 65_536
_MOST_DEGREES = 8
_MOST_SIZES = 6
# A run keeps its engine for good, and FSDP2 takes every model and method, so Megatron must be clearly faster.
_MEGATRON_HANDICAP = 1.5
_SPLIT_HANDICAP = 1.1  # the model of speed is too rough to split layers or sequences for less
_FEWEST_CONTEXT_TOKENS = 4096  # that a rank is left with, of one sequence


def _divisors(number: int) -> list[int]:
    """Of many, an even spread that keeps the first and the last, so that no search takes long."""
    found = [divisor for divisor in range(1, number + 1) if number % divisor == 0]
    return sorted({found[round(place * (len(found) - 1) / (_MOST_DEGREES - 1))] for place in range(_MOST_DEGREES)})


def _layouts(spec: Spec, shape: Shape, engines: tuple[Engine, ...], length: int) -> Iterator[Layout]:
    stated, resources, base = spec.parallelism, spec.resources, stated_layout(spec)
    tensors = [stated.tensor] if stated.tensor else _divisors(resources.ranks_per_node)
    pipelines = [stated.pipeline] if stated.pipeline else _divisors(math.gcd(resources.ranks, shape.layers))
    # Shards that share a node gather over its fast links, so copies are whole nodes.
    replicas = [stated.replicate] if stated.replicate else _divisors(resources.nodes)
    experts = [stated.expert] if stated.expert else _divisors(math.gcd(resources.ranks, shape.experts or 1))
    contexts = _divisors(math.gcd(resources.ranks, shape.heads))
    contexts = [size for size in contexts if size == 1 or length >= size * _FEWEST_CONTEXT_TOKENS]
    open_engines = engines if shape.suits_megatron else ("fsdp2",)
    for engine in (base.engine,) if stated.engine or base.engine == "megatron" else open_engines:
        for tensor in tensors:
            sequence = engine == "megatron" and tensor > 1 if stated.sequence is None else stated.sequence
            layout = replace(base, engine=engine, tensor=tensor, sequence=sequence)
            if engine == "megatron":
                yield from (replace(layout, pipeline=pipeline) for pipeline in pipelines)
                continue
            own = [base.context] if stated.context or tensor != tensors[0] else contexts
            for replicate, context, expert in itertools.product(replicas, own, experts):
                yield replace(layout, replicate=replicate, context=context, expert=expert)


def working_layouts(spec: Spec, shape: Shape, hardware: Hardware, length: int) -> list[Layout]:
    return [layout for layout in _layouts(spec, shape, hardware.engines, length) if layout_works(spec, layout, shape)]


def plain_choice(spec: Spec, layout: Layout, length: int) -> Choice:
    """For a model or a card of which too little is known to search."""
    training = spec.training
    examples = math.ceil(training.global_batch_size * layout.model_ranks / spec.resources.ranks)
    size = training.micro_batch_size or max(1, min(_CAUTIOUS_TOKENS // length, examples))
    return replace(
        leanest_choice(spec, layout), micro_batch_size=size, recomputation=training.activation_checkpointing or "none"
    )


def _choices(work: Workload, layout: Layout, cautious: bool) -> Iterator[Choice]:
    training, stated_keep = work.spec.training, work.spec.parallelism.keep_gathered
    examples = work.examples_per_rank(layout)
    most = max(1, min(examples, (_CAUTIOUS_TOKENS if cautious else _MOST_TOKENS) // work.length))
    sizes = {1, most, *(1 << power for power in range(most.bit_length())[-_MOST_SIZES:])}
    copy_is_small = work.number_bytes * work.shape.parameters + 4 * work.trained_parameters <= _CAUTIOUS_COPY_BYTES
    keeps = (True, False) if layout.engine == "fsdp2" and (copy_is_small or not cautious) else (False,)
    for recomputation, size, keep in itertools.product(
        [training.activation_checkpointing] if training.activation_checkpointing else RECOMPUTATIONS,
        [training.micro_batch_size] if training.micro_batch_size else sorted(sizes, reverse=True),
        keeps if stated_keep is None else [stated_keep],
    ):
        yield Choice(layout, size, recomputation, keep, offload_optimizer=bool(work.spec.optimizer.offload))


def leanest_choice(spec: Spec, layout: Layout) -> Choice:
    training, keep = spec.training, bool(spec.parallelism.keep_gathered)
    size, recomputation = training.micro_batch_size or 1, training.activation_checkpointing or "full"
    return Choice(layout, size, recomputation, keep, offload_optimizer=bool(spec.optimizer.offload))


def fastest_first(work: Workload, layouts: list[Layout], hardware: Hardware) -> list[Choice]:
    if not (work.spec.resources.gpu and hardware.memory):
        return list(_choices(work, layouts[0], cautious=True))

    def cost(choice: Choice) -> float:
        layout = choice.layout
        handicap = _MEGATRON_HANDICAP if layout.engine == "megatron" else _SPLIT_HANDICAP ** (layout.model_ranks > 1)
        return step_seconds(work, choice, hardware.card) * handicap

    return sorted((choice for layout in layouts for choice in _choices(work, layout, cautious=False)), key=cost)
