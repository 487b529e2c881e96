"""Loads a run's weights, and builds its objective and its engine."""

import gc
from collections.abc import Callable
from dataclasses import dataclass

import torch

from trainmaster.api.base import Json
from trainmaster.api.report import Plan
from trainmaster.api.spec import Spec
from trainmaster_trainer.adapters.base import Adapter
from trainmaster_trainer.engines.base import Engine, EngineInputs
from trainmaster_trainer.engines.fsdp2.frozen import ShardedFrozenModel
from trainmaster_trainer.models.anatomy import towers
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.models.files import ModelFiles
from trainmaster_trainer.models.weights import FirstWeights
from trainmaster_trainer.objectives.balancing import with_routing
from trainmaster_trainer.output.folder import OutputFolder
from trainmaster_trainer.runtime.backends import use_flash_attention_3
from trainmaster_trainer.runtime.channel import Reporter
from trainmaster_trainer.runtime.world import World
from trainmaster_trainer.startup.identity import Identity
from trainmaster_trainer.startup.objective_setup import ObjectiveSetup
from trainmaster_trainer.startup.tasks import TASKS
from trainmaster_trainer.storage.paths import StoragePath
from trainmaster_trainer.training.corpus import Corpus


@dataclass(frozen=True)
class Assembly:
    spec: Spec
    world: World
    reporter: Reporter
    identity: Identity
    model: ModelDescription
    second: ModelDescription | None
    adapter: Adapter | None
    fingerprint: Json
    make_engine: Callable[[EngineInputs], Engine]

    def _first_weights(self, model: ModelDescription, source: ModelFiles | None) -> FirstWeights:
        self.reporter.enter("Downloading")
        files = self.world.on_each_node(source.fetch_weights) if source else []
        self.reporter.enter("LoadingModel")
        return FirstWeights(model, files, self.spec.training.seed, self.world.device)

    def engine(
        self, plan: Plan, corpus: Corpus, output: OutputFolder, checkpoint: StoragePath | None, earlier: Json
    ) -> tuple[Engine, FirstWeights | None]:
        spec, world, warn = self.spec, self.world, self.reporter.warn
        source, objective = (
            self.identity.model if spec.model.pretrained else None,
            TASKS[spec.task].objective(spec, self.model),
        )

        def load_second_model() -> ShardedFrozenModel:
            model = self.second or self.model
            weights = self._first_weights(model, self.identity.second or source)
            self.reporter.say("Loading the frozen model")
            starts_elsewhere = not self.second and spec.lora and (spec.lora.start or spec.lora.quantize)
            adapter = self.adapter if starts_elsewhere else None  # the reference is the model as it starts
            return ShardedFrozenModel(EngineInputs(spec, plan, model, world, objective, adapter, weights, None, warn))

        drops = spec.kind.has_dropout and self.model.drops_attention
        if not drops and (remark := use_flash_attention_3(world.device)):
            self.reporter.say(remark)
        # A reference's scores are of use only to a model that rounds as it did.
        identity = self.fingerprint | {"training.precision": plan.precision}
        objective.prepare(ObjectiveSetup(load_second_model, corpus, identity, output, world))
        gc.collect()  # a second model that the objective has not kept goes before this one comes
        torch.cuda.empty_cache()
        is_all_saved = not (self.adapter or earlier.get("needsSource") or towers(self.model.skeleton()))
        weights = None if checkpoint and is_all_saved else self._first_weights(self.model, source)
        for remark in weights.remarks() if weights else ():
            (warn if self.model.writes_text else self.reporter.say)(remark)  # another task's head is no surprise
        objective = with_routing(objective, self.model, warn)
        if self.adapter and weights:
            self.adapter.check_base(weights, corpus.formats, warn)
        self.reporter.enter("LoadingModel")
        inputs = EngineInputs(spec, plan, self.model, world, objective, self.adapter, weights, checkpoint, warn)
        return self.make_engine(inputs), weights
