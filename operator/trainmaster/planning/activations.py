"""What a block keeps of each token for the backward pass."""

from trainmaster.api.recipe import Recomputation
from trainmaster.planning.layout import Layout
from trainmaster.planning.workload import Workload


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
    if spec.lora:
        whole += spec.lora.rank * len(work.adapted)
        whole += sum(width for width, _ in work.adapted.values()) * (1 + mask) * (spec.lora.dropout > 0)
    return whole, shared


def block_bytes(work: Workload, layout: Layout, recomputation: Recomputation) -> float:
    shape, megatron = work.shape, layout.engine == "megatron"
    whole, shared = _everything(work, megatron)
    attention = 2 * (shape.query_width + shape.key_width)
    if recomputation == "full":
        whole, shared = shape.hidden, 0
    elif recomputation == "selective" and megatron:  # all but the feed-forward layer's inside
        shared = attention
    elif recomputation == "selective":  # what comes out of matrix products and attention
        whole, shared = 3 * shape.hidden, attention + shape.ffn * (1 + shape.gated)
        whole += sum(outputs for _, outputs in work.adapted.values())
    return work.number_bytes * (whole / (layout.tensor if layout.sequence else 1) + shared / layout.tensor)
