"""What a block keeps of each token for the backward pass."""

from trainmaster.api.recipe import Recomputation
from trainmaster.planning.layout import Layout
from trainmaster.planning.measured import MeasuredShape
from trainmaster.planning.workload import Workload

MLP_CHUNKS = 8  # under activationCheckpointing: offloaded
ATTENTION_WORKSPACE_ROWS = 2  # for each token of a micro-batch, at most, in the memory-efficient kernel's backward pass


def _everything(work: Workload, megatron: bool) -> tuple[float, float]:
    """Numbers that every tensor rank holds, and numbers that they share out."""
    shape, spec = work.shape, work.spec
    hidden, ffn, queries = shape.hidden, shape.ffn, shape.query_width
    keeps_inputs = spec.prompt_learning is None  # a layer needs its input for its own gradient only
    inputs: float = keeps_inputs
    if work.precision == "fp8-mixed" and spec.compiles and not megatron:
        inputs = 0 if spec.kind.reads_documents else 0.5  # they are cast anew, or if they had to be padded, kept in FP8
    whole: float = 2 * hidden * (1 + inputs)  # what goes into the two norms, and what comes out
    shared = 2 * (queries + shape.key_width) + ffn * (1 + shape.gated + inputs)
    if not spec.compiles:
        if shape.gated:  # the norms' fp32 inputs and unscaled outputs, and SiLU's output
            whole += 2 * hidden * (4 / work.number_bytes - 1 + (not spec.freezes_model))
            whole += 4 * hidden * (megatron and work.number_bytes == 2)  # torch's own norm keeps those in fp32 too
            shared += ffn
        elif shape.architecture.is_gpt2_style and not megatron:  # its GELU is made of plain operations
            shared += 3 * ffn
        if keeps_inputs and (megatron or not spec.kind.reads_documents):  # attention's output, laid out anew
            shared += queries
    shared += 0 if megatron else 2 * shape.key_width * (work.gathered_keys - 1)
    mask = 1 / work.number_bytes if spec.resources.gpu else 1
    if shape.has_dropout and keeps_inputs:
        whole += 2 * hidden * mask
    return whole + _of_adapters(work), shared


def _of_adapters(work: Workload) -> float:
    if not (lora := work.spec.lora):
        return 0
    mask = 1 / work.number_bytes if work.spec.resources.gpu else 1
    dropped = sum(each.inputs for each in work.adapted) * (1 + mask) * (lora.dropout > 0)
    return lora.rank * len(work.adapted) + dropped + work.magnitudes  # a magnitude's gradient needs the output


def _measured(work: Workload, shape: MeasuredShape, recomputation: Recomputation, is_fullest: bool) -> float:
    if recomputation == "full":
        return shape.hidden
    if recomputation == "selective":
        return shape.hidden + shape.held("selective", work.length) + sum(each.outputs for each in work.adapted)
    held = shape.held("compiled" if work.spec.compiles else "eager", work.length, is_fullest)
    if work.spec.freezes_model and work.spec.compiles:  # frozen experts have no use for their inputs
        held -= shape.measurement.active_share * sum(each.inputs for each in shape.expert_matrices.values())
    # An expert's adapter needs its input, and the sum of the two outputs is in fp32.
    held += shape.measurement.active_share * sum(each.inputs + each.outputs for each in work.adapted_experts)
    return held + _of_adapters(work) + 2 * shape.key_width * (work.gathered_keys - 1)


def widest_tensor(work: Workload) -> float:
    shape = work.shape
    return shape.held("widest", work.length, True) if isinstance(shape, MeasuredShape) else shape.ffn


def block_bytes(work: Workload, layout: Layout, recomputation: Recomputation, is_fullest: bool = False) -> float:
    shape, megatron = work.shape, layout.engine == "megatron"
    if recomputation == "offloaded":
        return 0
    if isinstance(shape, MeasuredShape):
        return work.number_bytes * _measured(work, shape, recomputation, is_fullest)
    whole, shared = _everything(work, megatron)
    attention = 2 * (shape.query_width + shape.key_width)
    if recomputation == "full":
        whole, shared = shape.hidden, 0
    elif recomputation == "selective" and megatron:  # all but the feed-forward layer's inside
        shared = attention
    elif recomputation == "selective":  # what comes out of matrix products and attention
        whole, shared = 3 * shape.hidden, attention + shape.ffn * (1 + shape.gated)
        whole += sum(each.outputs for each in work.adapted)
    return work.number_bytes * (whole / (layout.tensor if layout.sequence else 1) + shared / layout.tensor)
