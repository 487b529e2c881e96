"""The most memory that a rank holds during a step, by what holds it."""

import math
from dataclasses import replace
from typing import NamedTuple

from trainmaster.planning.activations import MLP_CHUNKS, block_bytes, widest_tensor
from trainmaster.planning.layout import Layout
from trainmaster.planning.workload import Choice, Workload

# The CUDA context, and NCCL's buffers. They lie outside torch's allocator, and are allowances.
_CONTEXT_BYTES = 768 << 20
_NCCL_BYTES = 1024 << 20
DISTILLED_LOGITS = 1 << 26  # in a chunk
_DISTILLED_BYTES = 28  # for each: both models' logits and probabilities in fp32, and their gradients
_NF4_BYTES = 0.5 + 1 / 64  # with a byte of scale for each 64 weights
PROMPT_TOKENS_AT_ONCE = 8192  # that the sampler reads
_SAMPLED_LOGIT_BYTES = 22  # the logit, and five tensors of its probabilities in fp32
_FRAGMENTATION = 1.025  # with expandable segments


def logits_per_chunk(compiled: bool, small_is_slow: bool = True) -> int:
    """Each chunk rewrites a trained head's whole gradient, so chunks are then as large as their memory is cheap."""
    return 1 << 29 if compiled and small_is_slow else 1 << 27


class Footprint(NamedTuple):
    weights: float
    gradients: float
    optimizer: float
    activations: float = 0
    logits: float = 0
    gathered: float = 0
    buffers: float = 0
    context: float = 0

    @property
    def total(self) -> float:
        return sum(self)


def footprint(work: Workload, choice: Choice) -> Footprint:
    """That of the fullest moment on the fullest rank."""
    moments = _megatron(work, choice) if choice.layout.engine == "megatron" else _fsdp2(work, choice)
    if work.spec.grpo and not work.spec.grpo.uses_vllm:
        moments.append(_sampling(work, choice))
    return _with_the_rest(work, choice, max(moments, key=sum))


def sampling_footprint(work: Workload, choice: Choice) -> Footprint:
    return _with_the_rest(work, choice, _sampling(work, choice))


def _with_the_rest(work: Workload, choice: Choice, moment: Footprint) -> Footprint:
    resources = work.spec.resources
    peak = Footprint(*map(sum, zip(moment, _teacher(work, choice), strict=True)))
    return peak._replace(context=_CONTEXT_BYTES + (_NCCL_BYTES if resources.gpu and resources.ranks > 1 else 0))


def reserved_bytes(work: Workload, choice: Choice) -> float:
    """What the allocator takes from the card, with the context. Given less, it frees its cache in every step."""
    peak, layout = footprint(work, choice), choice.layout
    shards = work.shards(layout)
    if layout.engine == "megatron" or shards == 1:
        # What the gradients' stream has freed is of no use to the state that the update fetches.
        fetched = work.optimizer_bytes * work.shape.embedding * work.trains_head * choice.offload_optimizer
        return peak.context + _FRAGMENTATION * (peak.total - peak.context) + fetched
    # FSDP2 gathers on one stream and reduces on another, and what a stream has freed no other can use.
    held, micro_batches = _ParameterCounts.of(work, layout), work.micro_batches(choice)
    unreduced = choice.keep_gathered and micro_batches > 1
    computing = max(moment.total - moment.gradients * (not unreduced) for moment in _fsdp2(work, choice))
    computing += _teacher(work, choice).total
    gathering = work.number_bytes * (held.root * (1 + 1 / shards) + _ParameterCounts.gathered(work, layout).block)
    reducing = 4 * (held.trained + held.trained_root * (micro_batches > 1 and not unreduced)) / shards
    return peak.context + _FRAGMENTATION * computing + gathering + reducing


def _teacher(work: Workload, choice: Choice) -> Footprint:
    """It is sharded over the ranks of each copy, and runs a block at a time while the student's activations exist."""
    if not (teacher := work.teacher):
        return Footprint(0, 0, 0)
    size, shards = work.number_bytes, work.spec.resources.ranks / choice.layout.replicate
    gathered = size * (teacher.outside_blocks + 2 * teacher.largest_block) * (shards > 1)
    passing = work.tokens_per_micro_batch(choice) * size * (3 * teacher.ffn + 4 * teacher.hidden)
    return Footprint(size * teacher.parameters / shards, 0, 0, activations=passing, gathered=gathered)


def _head(work: Workload, tokens: float, split: int) -> tuple[float, float]:
    """A chunk of logits, which compiled code overwrites with their gradient, and the head's own gradient."""
    size, compiled = work.number_bytes, work.spec.compiles and split == 1
    logits = tokens * work.target_share * work.shape.vocabulary / split
    if not logits:
        return 0, 0
    most = logits_per_chunk(compiled, work.trains_head or work.spec.kind.examples_per_row > 1)
    chunks = math.ceil(logits / (DISTILLED_LOGITS if work.spec.distillation else most))
    copies = (work.shape.vocabulary % 64 > 0) + min(chunks, 2) * work.trains_head
    per_logit = _DISTILLED_BYTES if work.spec.distillation else size if compiled else 12
    return logits / chunks * per_logit, copies * size * work.shape.embedding / split


def _activations(work: Workload, choice: Choice, blocks: float) -> tuple[float, float]:
    """When the loss is taken, and while the last block's gradient is."""
    shape, layout, tokens = work.shape, choice.layout, work.tokens_per_micro_batch(choice)
    kept, everything = block_bytes(work, layout, choice.recomputation), block_bytes(work, layout, "none", True)
    row = work.number_bytes * shape.hidden
    at_block = blocks * kept + everything - kept + 2 * work.number_bytes * widest_tensor(work) / layout.tensor + 2 * row
    adds_in_place = work.spec.lora and work.spec.lora.quantize and not work.spec.lora.dropout
    if choice.recomputation in ("full", "offloaded") and not adds_in_place:
        # Each adapter's output and its gradient, beside the frozen layer's.
        at_block += 2 * work.number_bytes * sum(each.outputs for each in work.adapted)
    if choice.recomputation == "offloaded" and not shape.experts:
        inside = shape.ffn * (4 + shape.gated + 2 * bool(work.adapted and not adds_in_place))
        at_block -= (1 - 1 / MLP_CHUNKS) * work.number_bytes * inside / layout.tensor
    if layout.expert > 1:  # the rows as they leave and as they arrive
        at_block += 2 * work.number_bytes * work.routed_width
    joined = 2 * row * layout.context * (layout.engine == "fsdp2" and layout.context > 1)  # the last hidden states
    return tokens * (blocks * kept + 7 * row + joined), tokens * at_block


class _ParameterCounts(NamedTuple):
    """Parameters under FSDP2, after the tensor split and before sharding. The root is all outside the blocks."""

    block: float
    root: float
    whole: float
    trained_block: float
    trained_root: float
    trained: float

    @classmethod
    def of(cls, work: Workload, layout: Layout) -> "_ParameterCounts":
        shape, frozen = work.shape, work.spec.freezes_model
        block = shape.block_matrices / layout.tensor + shape.block_vectors + work.block_adapter
        block -= work.quantized * (1 - _NF4_BYTES / work.number_bytes)  # counted as numbers of the model's format
        root = shape.outside_blocks + work.prompt_parameters + work.trained_in_towers
        beside = work.block_adapter, work.prompt_parameters + work.trained_tables + work.trained_in_towers
        trained_block, trained_root = beside if frozen else (block, root)
        whole, trained = shape.layers * block + root, shape.layers * trained_block + trained_root
        largest = shape.largest_block / (shape.block_matrices + shape.block_vectors)
        return cls(block * largest, root, whole, trained_block * largest, trained_root, trained)

    @classmethod
    def gathered(cls, work: Workload, layout: Layout) -> "_ParameterCounts":
        """Of those, what a rank gathers: of the experts its own, and not even those if it holds them whole, frozen."""
        counts, frozen, shape = cls.of(work, layout), work.spec.freezes_model, work.shape
        if layout.expert == 1:
            return counts
        absent = work.block_experts * (_NF4_BYTES / work.number_bytes if work.quantized else 1)
        absent *= 1 if frozen and layout.expert == work.shards(layout) else 1 - 1 / layout.expert
        in_largest = absent * shape.largest_block / shape.block_matrices
        counts = counts._replace(block=counts.block - in_largest, whole=counts.whole - shape.layers * absent)
        return counts if frozen else counts._replace(trained_block=counts.block, trained=counts.whole)


def _restored_bytes(work: Workload, expert: int = 1) -> float:
    """Weights that are unpacked from NF4, and exist only while their layer runs."""
    if not work.quantized:
        return 0
    one_layer = max((each.size for each in work.shape.matrices.values()), default=0)
    return work.number_bytes * max(work.block_experts / expert, one_layer) * (1 if work.spec.compiles else 2)


def trained_on_a_rank(work: Workload, layout: Layout) -> float:
    """The trained parameters of which an FSDP2 rank holds the fp32 value and the optimizer's state."""
    return _ParameterCounts.of(work, layout).trained / work.shards(layout)


def _resting(work: Workload, choice: Choice) -> Footprint:
    """What an FSDP2 rank holds between two steps, and the size of its gradients."""
    size, shards = work.number_bytes, work.shards(choice.layout)
    held = _ParameterCounts.of(work, choice.layout)
    # Ranks have different numbers of images, so a frozen tower that runs is whole on each.
    towers = (work.shape.towers - work.trained_in_towers * (not work.spec.lora)) * (shards if work.images else 1)
    weights = 4 * held.trained + size * (held.whole - held.trained + towers)
    weights += size * held.trained * bool(work.spec.grpo and work.spec.grpo.beta)  # as they started
    optimizer = 0 if choice.offload_optimizer and work.spec.resources.gpu else work.optimizer_bytes * held.trained
    return Footprint(weights / shards, 4 * held.trained / shards, optimizer / shards)


def _sampling(work: Workload, choice: Choice) -> Footprint:
    """Each rank writes answers with a whole model. Of an unsharded one it copies only what must be cast."""
    shape, size, rows = work.shape, work.number_bytes, choice.rows_at_once
    held = _ParameterCounts.of(work, replace(choice.layout, tensor=1))
    is_whole = work.spec.resources.ranks == choice.layout.replicate
    copied = held.trained * (size != 4) if is_whole else held.whole
    reading = (
        min(rows * work.length, max(work.length, PROMPT_TOKENS_AT_ONCE)) * size * (3 * shape.ffn + 6 * shape.hidden)
    )
    return _resting(work, choice)._replace(
        gradients=0,
        gathered=size * copied + _restored_bytes(work),
        activations=rows * work.cache_bytes_per_row * (1 + 1 / shape.layers),
        logits=rows * work.answers_per_row * shape.vocabulary * _SAMPLED_LOGIT_BYTES,
        buffers=reading,
    )


def _scoring(work: Workload, choice: Choice) -> Footprint:
    """A forward pass keeps nothing from one block to the next."""
    shape, size, tokens = work.shape, work.number_bytes, work.tokens_per_micro_batch(choice)
    held, is_sharded = _ParameterCounts.gathered(work, choice.layout), work.shards(choice.layout) > 1
    gathered = size * (held.whole if choice.keep_gathered else 2 * held.root + 3 * held.block) * is_sharded
    return _resting(work, choice)._replace(
        gradients=0,
        optimizer=0,
        activations=tokens * size * (3 * shape.ffn + 8 * shape.hidden),
        logits=_head(work, tokens, 1)[0],
        gathered=gathered + _restored_bytes(work, choice.layout.expert),
    )


def _fsdp2(work: Workload, choice: Choice) -> list[Footprint]:
    if not work.spec.kind.trains:
        return [_scoring(work, choice)]
    shape, layout, size = work.shape, choice.layout, work.number_bytes
    shards, micro_batches = work.shards(layout), work.micro_batches(choice)
    block, root, whole, trained_block, trained_root, trained = _ParameterCounts.gathered(work, layout)
    state = _resting(work, choice)
    if shards == 1:  # frozen weights are then used where they lie
        block, root, whole = trained_block, trained_root, trained
    if work.spec.resources.ranks == 1 and size == 4:  # and in fp32 on one rank all are, with their gradients
        block = root = whole = trained_block = trained_root = 0

    # Before the backward pass there are only the gradients of earlier micro-batches.
    unreduced = choice.keep_gathered and micro_batches > 1
    earlier = 4 * trained if unreduced else state.gradients * (micro_batches > 1)
    gathered = size * (whole if choice.keep_gathered else root)
    travelling = size * block * (shards > 1)  # a gather arrives in one buffer, and is copied out of it
    in_use = 0 if choice.keep_gathered else size * block + travelling
    at_loss, at_block = _activations(work, choice, shape.layers)
    logits, head_gradient = _head(work, work.tokens_per_micro_batch(choice), 1)
    held_head = size * shape.embedding * work.trains_head
    in_block = state._replace(
        gradients=earlier, activations=at_block, gathered=gathered + in_use + _restored_bytes(work, layout.expert)
    )
    in_block = in_block._replace(buffers=held_head * (not unreduced) + (4 + size) * trained_block)
    moments = [
        state._replace(gradients=earlier, gathered=size * root * (2 + 1 / shards if shards > 1 else 1)),
        in_block._replace(activations=at_loss, logits=logits, gathered=gathered + travelling, buffers=head_gradient),
        in_block,
    ]
    # The embeddings' and the head's gradients are reduced together, last, through a whole fp32 copy.
    reducing = trained_root * (4 + max(size, 4 / shards * (shards > 1)))
    if not unreduced:  # in the first block's backward pass, nearly all gradients exist
        last = _activations(work, choice, 1)[1]
        gradients = state.gradients - 4 * trained_root / shards * (micro_batches == 1)
        moments.append(in_block._replace(gradients=gradients, activations=last, gathered=size * (root + block)))
    if work.images:
        in_tower = size * work.images.held_numbers(work.trained_in_towers > 0)
        moments.append(state._replace(gathered=gathered, activations=in_tower, buffers=size * trained_root))
    if choice.offload_optimizer:  # each tensor's state comes to the GPU for its update
        largest = max(shape.embedding * work.trains_head, trained_block)
        moments.append(state._replace(optimizer=state.optimizer + max(4, work.optimizer_bytes) * largest / shards))
    return [
        *moments,
        state._replace(
            gradients=state.gradients - 4 * trained_root / shards * (micro_batches == 1 or unreduced), buffers=reducing
        ),
    ]


def _megatron(work: Workload, choice: Choice) -> list[Footprint]:
    shape, layout, size = work.shape, choice.layout, work.number_bytes
    stages, micro_batches, tokens = layout.pipeline, work.micro_batches(choice), work.tokens_per_micro_batch(choice)
    embedding, blocks = shape.embedding / layout.tensor, shape.layers / stages
    small_parts = shape.outside_blocks - shape.embedding * (1 if shape.tied else 2)
    held = blocks * (shape.block_matrices / layout.tensor + shape.block_vectors) + small_parts
    held += embedding * (1 if shape.tied or stages > 1 else 2)
    masters = 4 if size == 2 else 0
    state = Footprint(size * held, 4 * held, (8 + masters) * held / work.shards(layout))

    # A stage holds the activations of every micro-batch that has not yet come back from the last one.
    chunks = layout.virtual_pipeline
    first, last = (stages, 1) if chunks == 1 else (stages + (stages - 1) / chunks, stages - (stages - 1) / chunks)
    at_loss, _ = _activations(work, choice, blocks * min(micro_batches, last))
    _, at_block = _activations(work, choice, blocks * min(micro_batches, first))
    logits, head_gradient = _head(work, tokens, layout.tensor)
    return [
        state._replace(activations=at_loss, logits=logits, buffers=head_gradient),
        state._replace(activations=at_block, buffers=size * (embedding * shape.tied + shape.hidden * shape.ffn)),
    ]
