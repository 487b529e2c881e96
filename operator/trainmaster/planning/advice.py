"""Refuses a job that cannot fit, with the smallest changes that would."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from trainmaster.api.adapters import Lora
from trainmaster.api.placement import Gpu, GpuType
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.report import MOST_NODE_COUNTS
from trainmaster.api.spec import Spec
from trainmaster.planning.gpus import CARDS
from trainmaster.planning.hardware import Hardware
from trainmaster.planning.plan import Planner
from trainmaster.planning.verdict import Verdict, shortage

_GPUS_PER_NODE = 8
_MOST_GPUS = 1024
_SHORTEST_ADVISED = 256


def _changed(spec: Spec, section: str, **values: Any) -> Spec:
    return spec.model_copy(update={section: getattr(spec, section).model_copy(update=values)})


def fewest_gpus(planner: Planner, kind: GpuType | None = None, least: int = 1) -> Planner | None:
    """Of the job's own card, or of another kind."""
    spec, hardware = planner.spec, planner.hardware
    gpu = spec.resources.gpu or Gpu()
    if kind:
        gpu = Gpu(type=kind)
        hardware = Hardware.stated(_changed(spec, "resources", gpu=gpu).resources)
        if spec.training.precision == "bf16-mixed" and not hardware.has_bf16:
            return None
    for count in (1 << power for power in range((least - 1).bit_length(), _MOST_GPUS.bit_length())):
        per_node = min(count, _GPUS_PER_NODE)
        larger = _changed(spec, "resources", nodes=count // per_node, gpu=gpu.model_copy(update={"per_node": per_node}))
        if (found := replace(planner, spec=larger, hardware=hardware)).has_room():
            return found
    return None


def _remedies(planner: Planner, needed: str | None) -> Iterator[str]:
    spec, resources = planner.spec, planner.spec.resources

    def helps(changed: Spec) -> bool:
        return replace(planner, spec=changed).has_room()

    open_batching = _changed(spec, "training", micro_batch_size=None, activation_checkpointing=None)
    if helps(_changed(spec, "training", micro_batch_size=None)):
        yield "leave training.microBatchSize out"
    elif helps(_changed(spec, "training", activation_checkpointing=None)):
        yield "leave training.activationCheckpointing out"
    elif helps(open_batching):
        yield "leave training.microBatchSize and training.activationCheckpointing out"
    elif helps(open_batching.model_copy(update={"parallelism": type(spec.parallelism)()})):
        yield "leave parallelism, training.microBatchSize and training.activationCheckpointing out"
    offloads = _changed(spec, "optimizer", offload=None)
    if helps(offloads):
        yield "leave optimizer.offload out"
    elif resources.gpu and helps(_changed(offloads, "resources", memory=None)):
        yield "leave resources.memory out, so that host memory can hold what the GPU cannot"
    leaner = ("muon", "adamw8bit") if spec.optimizer.name == "adamw" else ("adamw8bit",)
    if names := [name for name in leaner if helps(_changed(spec, "optimizer", name=name))]:
        yield f"set optimizer.name to {' or '.join(names)}"
    lengths = (planner.length >> halvings for halvings in range(1, planner.length.bit_length()))
    for length in (length for length in lengths if length >= _SHORTEST_ADVISED):
        if helps(_changed(spec, "training", sequence_length=length)):
            yield f"set training.sequenceLength to {length}"
            break
    if not resources.gpu:
        yield f"raise resources.memory above {needed}"
    elif found := fewest_gpus(planner, least=resources.gpus + 1):
        larger = found.spec.resources
        fields = f"resources.nodes: {larger.nodes}, resources.gpu.perNode: {larger.gpus // larger.nodes}"
        yield f"use {larger.gpus} GPUs ({fields})"
    for kind in sorted(CARDS, key=lambda kind: CARDS[kind].mebibytes) if resources.gpu else ():
        other = _changed(
            spec, "resources", gpu=Gpu.model_validate({"type": kind, "perNode": resources.gpus // resources.nodes})
        )
        hardware = replace(Hardware.stated(other.resources), engines=planner.hardware.engines)
        if (hardware.memory or 0) > (planner.hardware.memory or 0) and replace(
            planner, spec=other, hardware=hardware
        ).has_room():
            yield f"set resources.gpu.type to {kind}"
            break
    if spec.grpo and not spec.grpo.uses_vllm and resources.gpus > resources.nodes:
        rollouts = spec.grpo.rollouts.model_copy(update={"engine": "vllm"})
        if helps(Spec.model_validate(spec.stated() | {"grpo": spec.grpo.stated() | {"rollouts": rollouts.stated()}})):
            yield "write the answers on GPUs of their own (grpo.rollouts.engine: vllm)"
    if spec.kind.reads_documents or spec.prompt_learning or not spec.kind.trains:
        return
    if not spec.lora and helps(spec.model_copy(update={"lora": Lora()})):
        yield "train an adapter (lora: {})"
    elif helps(spec.model_copy(update={"lora": (spec.lora or Lora()).model_copy(update={"quantize": "nf4"})})):
        yield "use QLoRA (lora.quantize: nf4)"


def refusal(planner: Planner, verdict: Verdict) -> Failure:
    remedies = "; or ".join(_remedies(planner, verdict.plan.memory_per_gpu))
    advice = f"To make it fit: {remedies}." if remedies else "No single change makes it fit. Use a smaller model."
    return Failure(Reason.DOES_NOT_FIT, f"It does not fit: {shortage(verdict.plan, planner.hardware)} {advice}")


def _node_counts(planner: Planner, least: int) -> list[int]:
    spec, most = planner.spec, planner.spec.resources.nodes
    fewer = range(max(least, most + 1 - MOST_NODE_COUNTS), most)
    return [*(count for count in fewer if replace(planner, spec=spec.on_nodes(count)).has_room()), most]


def admit(planner: Planner, steps_down: int = 0) -> Verdict:
    """Raises a Failure if the job cannot work, or surely cannot fit."""
    verdict = planner.verdict(steps_down)
    if not verdict.fits:
        raise refusal(planner, verdict)
    if (least := planner.spec.resources.min_nodes) and least < planner.spec.resources.nodes:
        verdict.plan.node_counts = counts = _node_counts(planner.keeping(verdict.plan.engine), least)
        if counts[0] > least:
            verdict.warnings.append(
                f"spec.resources.minNodes is {least}, but the job cannot run on fewer than {counts[0]}."
            )
    return verdict
