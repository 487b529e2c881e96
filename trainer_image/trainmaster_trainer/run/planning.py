"""Runs the planner on the real config, the real card and the real data."""

import importlib.util
import os
from dataclasses import replace

import torch

from trainmaster.api.placement import Engine
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.report import Plan
from trainmaster.api.spec import Spec
from trainmaster.planning.advice import admit
from trainmaster.planning.cost import RowTotals
from trainmaster.planning.gpus import card_named
from trainmaster.planning.hardware import Hardware
from trainmaster.planning.plan import Planner
from trainmaster_trainer.data.corpus import Corpus
from trainmaster_trainer.engines.choice import check_installed, check_torch
from trainmaster_trainer.engines.fsdp2.expert_parallel import can_split_experts
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.runtime.channel import LaunchOptions
from trainmaster_trainer.runtime.world import World

_NEEDED_CAPABILITY = {"bf16-mixed": (8, 0), "fp8-mixed": (8, 9)}
_EXAMPLES_SAMPLED = 512


def _hardware(spec: Spec, world: World) -> Hardware:
    """All ranks must make one plan, so the least of their cards counts."""
    stated = Hardware.stated(spec.resources)
    engines: tuple[Engine, ...] = stated.engines if importlib.util.find_spec("megatron") else ("fsdp2",)
    if not world.on_gpu:
        return replace(stated, engines=engines)
    own = torch.cuda.get_device_properties()
    cards = world.gather((own.total_memory, own.name, (own.major, own.minor)))
    (memory, name, _), capability = min(cards), min(card[2] for card in cards)
    if capability < _NEEDED_CAPABILITY.get(spec.training.precision or "", (0, 0)):
        raise Failure(
            Reason.INVALID_SPEC, f"spec.training.precision: the {name} has no {spec.training.precision}. Leave it out."
        )
    if spec.resources.gpu and spec.resources.gpu.memory is not None:
        memory = min(memory, stated.memory or memory)
    return Hardware(f"each {name}", memory, card_named(name), capability >= (8, 0), engines)


def planner_for(spec: Spec, model: ModelDescription, reference: ModelDescription | None, hardware: Hardware) -> Planner:
    training = spec.training.model_copy(update={"sequence_length": model.sequence_length})
    if not (spec.parallelism.expert or can_split_experts()):
        spec = spec.model_copy(update={"parallelism": spec.parallelism.model_copy(update={"expert": 1})})
    return Planner(
        spec.model_copy(update={"training": training}),
        model.shape,
        hardware,
        teacher=reference.shape if reference and spec.resident_model else None,
        images=model.images.load if model.images else None,
    )


def first_plan(
    spec: Spec, model: ModelDescription, reference: ModelDescription | None, world: World, engine: str | None
) -> tuple[Planner, Plan]:
    """`engine`: the one whose checkpoints exist. The planner that is returned keeps to the plan's."""
    planner = planner_for(spec, model, reference, _hardware(spec, world))
    plan = admit(planner.keeping(engine) if engine else planner).plan
    check_torch(spec, plan)
    check_installed(plan)
    return planner.keeping(plan.engine), plan


def with_rows(planner: Planner, corpus: Corpus, totals: RowTotals | None) -> Planner:
    """Short examples need fewer micro-batches than the operator had to assume, which can favour another layout."""
    planner = replace(planner, totals=totals)
    if planner.spec.kind.reads_documents:
        return planner
    lengths = [size.tokens for position in range(_EXAMPLES_SAMPLED) for size in corpus.train.draw(position).size()]
    return replace(planner, typical_length=max(1, sum(lengths) // len(lengths) + planner.spec.new_tokens // 2))


def final_plan(planner: Planner, steps_down: int, compile_failure: str | None) -> tuple[Plan, list[str]]:
    """After what has failed so far, and with its warnings."""
    if not compile_failure:
        return (verdict := planner.verdict(steps_down)).plan, verdict.warnings
    verdict = admit(planner.uncompiled(), steps_down)  # it needs more memory
    warning = f"Compiling failed, so the model runs uncompiled, and slower. {compile_failure}."
    return verdict.plan, [warning, *verdict.warnings]


def require_variables(plan: Plan, options: LaunchOptions, world: World) -> None:
    """CUDA has read them by now, so only new processes can have others. The pod's own are left as they are."""
    wanted, given = plan.variables or {}, options.variables
    wrong = [name for name in wanted | given if os.environ.get(name) == given.get(name) != wanted.get(name)]
    if world.any(bool(wrong))[0]:
        raise Failure(Reason.REPLANNED, f"The layout chosen for this model needs another {', '.join(wrong)}.")
