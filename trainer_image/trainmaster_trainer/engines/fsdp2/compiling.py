"""Applies recomputation and compilation to a model's blocks, and notices when the compiler passes one over."""

from functools import partial
from typing import Any

import torch
from torch._dynamo.utils import counters
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from trainmaster_trainer.engines.attention import Pack
from trainmaster_trainer.engines.fsdp2.offloading import chunk_mlp, with_input_on_host
from trainmaster_trainer.engines.fsdp2.routing import Routing
from trainmaster_trainer.models.expert_exchange import recomputed

# Each kind of block has one to train and one to validate. torch's own limit of 8 is too few for a hybrid model.
_MOST_GRAPHS = 24
_aten = torch.ops.aten
_KEPT_WHEN_SELECTIVE = [
    _aten.mm.default,
    _aten.addmm.default,
    _aten._scaled_mm.default,
    _aten._scaled_dot_product_flash_attention_for_cpu.default,
    _aten._scaled_dot_product_flash_attention.default,
    _aten._scaled_dot_product_efficient_attention.default,
    _aten._scaled_dot_product_cudnn_attention.default,
    _aten._flash_attention_forward.default,
    torch.ops.trainmaster.efficient_attention.default,
    torch.ops.trainmaster.plan_route.default,
]


def _for_any_length(forward: Any, packed: bool, hidden: torch.Tensor, *others: Any, **named: Any) -> Any:
    """Leaves only the counts of tokens and examples open. With every size open, compiling takes minutes longer."""
    for value in tree_leaves((hidden, others, named)):
        if isinstance(value, Pack):
            for tensor in value.tensors():
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        elif isinstance(value, torch.Tensor) and value.shape[1:2] == hidden.shape[1:2]:
            torch._dynamo.maybe_mark_dynamic(value, [1] if packed else [0, 1])
    return forward(hidden, *others, **named)


def _hiding_gradients(block: torch.nn.Module, forward: Any, *arguments: Any, **named: Any) -> Any:
    """Between micro-batches FSDP may keep fp32 gradients on 16-bit weights, which stops the compiler."""
    held = [(each, each.grad) for each in block.parameters() if each.grad is not None]
    for parameter, _ in held:
        parameter.grad = None
    output = forward(*arguments, **named)
    for parameter, gradient in held:
        parameter.grad = gradient
    return output


def _noting_if_eager(eager: set[object], forward: Any, *arguments: Any, **named: Any) -> Any:
    if not torch.compiler.is_compiling():
        eager.add(forward)
    return forward(*arguments, **named)


def _recomputed(forward: Any, mode: str, exchanges: bool) -> Any:
    if mode == "selective":
        quantized = [torch.ops.trainmaster.nf4_product.default] if hasattr(torch.ops.trainmaster, "nf4_product") else []
        contexts = partial(create_selective_checkpoint_contexts, _KEPT_WHEN_SELECTIVE + quantized)
        return partial(checkpoint, forward, use_reentrant=False, context_fn=contexts)
    return forward if mode == "none" else recomputed(forward, exchanges)


class Blocks:
    """Wraps each `forward`, which leaves FSDP's hooks outside. All blocks, and all sizes of pack, share one graph."""

    def __init__(
        self,
        blocks: list[torch.nn.Module],
        recomputation: str,
        compiled: bool,
        dynamic: bool,
        packed: bool,
        routing: Routing | None,
    ) -> None:
        self._count, self._eager, self._compiled = len(blocks), set[object](), compiled
        # transformers' layers set a variable of the `kernels` package. The compiler would leave a recomputed block
        # alone for that, though the backward pass has no need of it.
        torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
        torch._dynamo.config.recompile_limit = _MOST_GRAPHS + counters["stats"]["unique_graphs"]  # of earlier trials
        for block in blocks:
            exchanges = any(hasattr(module, "expert_group") for module in block.modules())
            if recomputation == "offloaded":
                chunk_mlp(block)
            forward: Any = routing.returning(block.forward) if routing else block.forward
            if compiled:
                forward = partial(_noting_if_eager, self._eager, forward)
                forward = torch.compile(_recomputed(forward, recomputation, exchanges))
                forward = (
                    partial(_hiding_gradients, block, partial(_for_any_length, forward, packed)) if dynamic else forward
                )
            else:
                forward = _recomputed(forward, recomputation, exchanges)
            forward = partial(with_input_on_host, forward) if recomputation == "offloaded" else forward
            block.forward = routing.collecting(forward) if routing else forward

    def shortfall(self, on_gpu: bool) -> str | None:
        """What has run so far with less compilation than was planned."""
        if self._eager:
            what = f"{len(self._eager)} of the model's {self._count} blocks ran uncompiled"
        elif self._compiled and on_gpu and counters["graph_break"]:  # on a CPU, attention is meant to lie outside
            what = "The model's blocks are compiled in pieces"
        else:
            return None
        cause = "".join(f" ({text.strip().splitlines()[0][:120]})" for text in list(counters["graph_break"])[:1])
        advice = "TORCH_LOGS=graph_breaks,recompiles in env shows why."
        return f"{what}{cause}, which is slower and takes more memory. {advice}"
