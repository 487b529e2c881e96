"""Sizes what writes the answers of reinforcement learning: the built-in sampler, or vLLM."""

import math
from collections.abc import Iterator
from dataclasses import replace

from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.report import RolloutPlan
from trainmaster.api.spec import Spec
from trainmaster.api.units import format_bytes
from trainmaster.planning.hardware import Hardware
from trainmaster.planning.memory import sampling_footprint
from trainmaster.planning.workload import Choice, Workload

VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # what --max-lora-rank takes
VLLM_MEMORY_SHARE = 0.9  # what it is told to take
_VLLM_OVERHEAD = 3 << 30  # its activations, CUDA graphs and buffers
_SAMPLING_SHARE = 0.85  # of a rank's memory
_CAUTIOUS_CACHE_BYTES = 4 << 30
_ROWS_IF_UNKNOWN = 4


def check_rollouts(spec: Spec) -> None:
    for problem in _problems(spec):
        raise Failure(Reason.INVALID_SPEC, f"spec.grpo.rollouts.{problem}")


def _problems(spec: Spec) -> Iterator[str]:
    if not (spec.grpo and spec.grpo.uses_vllm):
        return
    stated, resources = spec.grpo.rollouts.gpus, spec.resources
    if not resources.gpu:
        yield from ["gpus: the job has none. Set resources.gpu, or leave this out."] * bool(stated)
    elif stated and stated % resources.nodes:
        yield f"gpus: each node runs its own server, so it must be a multiple of the {resources.nodes} nodes."
    elif not 0 < resources.aside_per_node < resources.gpu.per_node:
        yield (
            f"gpus: they are taken from the job's {resources.gpus}, and vLLM and training each need one on every node. "
            f"Set resources.gpu.perNode to {max(1, resources.aside_per_node) + 1} or more, or use engine: builtin."
        )


def syncs_adapters(spec: Spec) -> bool:
    """Whether vLLM can put the adapter on the source's weights itself. Otherwise it is given whole weights."""
    lora, model = spec.lora, spec.model
    if not lora or lora.quantize or lora.also_train or lora.rank > VLLM_RANKS[-1]:
        return False
    on_experts = any("expert" in name for name in lora.target_modules or ())
    return model.pretrained and not (model.add_tokens or model.config or on_experts)


def with_rows_at_once(work: Workload, choice: Choice, hardware: Hardware) -> Choice:
    """As many as fit: a token costs about the same time for one answer as for hundreds."""
    if not work.spec.grpo or work.spec.grpo.uses_vllm:
        return choice
    one, two = (sampling_footprint(work, replace(choice, rows_at_once=rows)).total for rows in (1, 2))
    room = _SAMPLING_SHARE * hardware.memory - one if hardware.memory else _CAUTIOUS_CACHE_BYTES
    wanted = math.ceil(work.spec.training.global_batch_size / work.spec.resources.ranks)
    rounds = math.ceil(wanted / max(1, 1 + room // (two - one)))
    return replace(choice, rows_at_once=math.ceil(wanted / rounds))


def rollout_plan(spec: Spec, work: Workload | None, choice: Choice, hardware: Hardware) -> RolloutPlan | None:
    if not spec.grpo:
        return None
    if not spec.grpo.uses_vllm:
        return RolloutPlan(rows_at_once=choice.rows_at_once if work else _ROWS_IF_UNKNOWN)
    per_node = spec.resources.aside_per_node
    plan = RolloutPlan(gpus=per_node * spec.resources.nodes, tensor=1)
    if not (work and per_node):
        return plan
    shape = work.shape

    def need(tensor: int) -> float:
        """With the cache of one row's answers."""
        cache = work.cache_bytes_per_row / min(tensor, shape.kv_heads)
        return work.number_bytes * shape.parameters / tensor + cache + _VLLM_OVERHEAD

    room = VLLM_MEMORY_SHARE * (hardware.memory or math.inf)
    sizes = [size for size in range(1, per_node + 1) if per_node % size == shape.heads % size == 0]
    # Whole copies need no communication, so the model is split no more than it must be.
    if not (tensor := next((size for size in sizes if need(size) <= room), None)):
        enough = next((size for size in (2, 4, 8, 16, 32, 64) if need(size) <= room), None)
        advice = f"Set aside {enough} on each node" if enough else "Use a larger card"
        raise Failure(
            Reason.DOES_NOT_FIT,
            f"spec.grpo.rollouts.gpus: with {per_node} on a node, vLLM needs {format_bytes(need(sizes[-1]))} of each, "
            f"and can use {format_bytes(room)}. {advice}, or lower grpo.maxNewTokens.",
        )
    plan.tensor, plan.memory_per_gpu = tensor, format_bytes(need(tensor))
    return plan
