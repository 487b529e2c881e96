"""Runs the planner on the real config, the real card and the real data."""

import importlib.util
from dataclasses import replace

import torch

from trainmaster.api.placement import Engine
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.spec import Spec
from trainmaster.planning.gpus import card_named
from trainmaster.planning.hardware import Hardware
from trainmaster.planning.plan import Planner
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.runtime.world import World
from trainmaster_trainer.training.corpus import Corpus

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


def real_planner(spec: Spec, model: ModelDescription, second: ModelDescription | None, world: World) -> Planner:
    training = spec.training.model_copy(update={"sequence_length": model.sequence_length})
    teacher = second.shape if second and spec.distillation else None
    return Planner(spec.model_copy(update={"training": training}), model.shape, _hardware(spec, world), teacher=teacher)


def with_data_lengths(planner: Planner, corpus: Corpus) -> Planner:
    """Short examples need fewer passes than the operator had to assume, which can favour another layout."""
    if planner.spec.kind.reads_documents:
        return planner
    lengths = [size.tokens for position in range(_EXAMPLES_SAMPLED) for size in corpus.train.draw(position).size()]
    return replace(planner, typical_length=max(1, sum(lengths) // len(lengths)))
