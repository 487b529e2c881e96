"""One rank of a job of any size, alone on one card. Its peers are torch's fake process group."""

import re
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch._dynamo import trace_rules
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.null_gpu.observation import device_count
from tests.null_gpu.routing import route_evenly
from trainmaster.api.report import Plan
from trainmaster.api.spec import Spec
from trainmaster.planning.known_models import KNOWN_MODELS
from trainmaster.planning.sharing import keys_per_token
from trainmaster_trainer.adapters.lora.adapter import LoraAdapter
from trainmaster_trainer.adapters.prompts.adapter import PromptAdapter
from trainmaster_trainer.data.examples import IGNORED, Example, Group, GroupSize, SampleRef
from trainmaster_trainer.engines.base import EngineInputs
from trainmaster_trainer.engines.choice import engine_for
from trainmaster_trainer.engines.fsdp2 import model as fsdp2
from trainmaster_trainer.models.config import as_config
from trainmaster_trainer.models.description import ModelDescription, describe_model
from trainmaster_trainer.objectives.balancing import with_routing
from trainmaster_trainer.run.tasks import TASKS
from trainmaster_trainer.tasks.pretraining import CausalSequences, MockTokens, Pretraining

_STEPS = 3


@dataclass(frozen=True)
class Peaks:
    allocated: int
    reserved: int
    syncs: float  # in a micro-batch of the last step, besides the step's own one
    graph_breaks: int


def _described(spec: Spec) -> ModelDescription:
    if spec.model.preset:
        return describe_model(spec, None, None)
    config = next(
        config for pattern, config in KNOWN_MODELS.items() if re.fullmatch(f"hf://({pattern})", spec.model.source)
    )
    return ModelDescription(as_config(config), None, None, spec.training.sequence_length)


def _engine(spec: Spec, plan: Plan, rank: int) -> Any:
    world: Any = SimpleNamespace(rank=rank, size=spec.resources.ranks, device=torch.device("cuda", 0), on_gpu=True)
    model, adapter = _described(spec), None
    if spec.lora:
        adapter = LoraAdapter(spec.lora, 0, model, None)
    elif spec.prompt_learning:
        adapter = PromptAdapter(spec.prompt_learning, 0, model, SimpleNamespace(public_name="", revision=None), None)

    def trust_the_fast_paths(root: Any, *_: object) -> str | None:
        root.use_packed_attention(root.model._supports_sdpa)
        return None if root.model._supports_sdpa else "its attention cannot be replaced"

    # The compiler lists torch's functions once. If it did so under the patch below, empty_like would break graphs.
    trace_rules.get_torch_obj_rule_map()
    new_group, objective = dist.new_group, with_routing(TASKS[spec.task].objective(spec, model), model)
    with (
        mock.patch.object(fsdp2, "choose_fast_paths", trust_the_fast_paths),  # the probe needs peers
        mock.patch.object(fsdp2, "obstacle_in_a_forest", lambda *_: None),
        mock.patch.object(fsdp2, "obstacle_to_splitting", lambda root, group, *_: setattr(root, "context", group)),
        mock.patch.object(dist, "new_group", lambda ranks=None, **_: new_group(ranks)),  # and so would gloo
        mock.patch("torch.empty_like", torch.zeros_like),
    ):
        return engine_for(plan, world)(EngineInputs(spec, plan, model, world, objective, adapter, None, None, print))


@dataclass(frozen=True)
class _UnderOnePrompt:
    """Examples whose trees fill both a pass's tokens and its keys."""

    length: int
    keys_per_token: int

    def size(self, index: int, epoch: int) -> GroupSize:
        return (self.group(index, epoch)[0].size,)

    def group(self, index: int, epoch: int) -> Group:
        own = self.length // (2 * (2 * self.keys_per_token - 1))
        tokens = np.concatenate([np.zeros(self.length // 2 - own, np.int64), np.full(own, index + 1)])
        return (Example(tokens, np.where(tokens > 0, tokens, IGNORED)),)


def _draws(spec: Spec, step: int) -> list[SampleRef]:
    """As long as they may be, with every token a target. In fine-tuning no two steps have the same shapes."""
    model = _described(spec)
    if spec.training.share_prefixes:
        keys = keys_per_token(model.shape)
        shared = _UnderOnePrompt(model.sequence_length - 2 * step, keys)
        return [SampleRef(shared, index) for index in range(2 * keys * spec.training.global_batch_size)]
    if spec.kind.reads_documents:
        dataset = Pretraining(
            spec.model_copy(update={"data": spec.data.model_copy(update={"mock": True})}), model
        ).mock()
    else:
        dataset = CausalSequences(MockTokens(1 << 40, model.text_config.vocab_size), model.sequence_length - step)
    return [SampleRef(dataset, index) for index in range(spec.training.global_batch_size)]


def peaks(spec: Spec, plan: Plan, rank: int) -> Peaks:
    """By torch's allocator, from the building of the model through the first steps."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=spec.resources.ranks)
    route_evenly()  # there are no peers to ask
    with mock.patch.object(torch.cuda, "device_count", lambda: 1):
        torch.cuda.set_device(0)
        engine = _engine(spec, plan, rank)
    for step in range(1, _STEPS + 1):
        batch, syncs = engine.batching.rank_batch(_draws(spec, step)), device_count("syncs")
        engine.step(batch, 1e-4, 0)
    syncs = (device_count("syncs") - syncs - 1) / len(batch.micro_batches)
    breaks = len(torch._dynamo.utils.counters["graph_break"])
    return Peaks(torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved(), syncs, breaks)
