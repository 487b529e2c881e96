"""Loads a run's weights, and builds its objective and its engine."""

import gc

import torch

from trainmaster.api.identity import starting_identity
from trainmaster_trainer.data.corpus import Corpus
from trainmaster_trainer.engines.base import Engine, EngineInputs
from trainmaster_trainer.engines.choice import engine_for
from trainmaster_trainer.engines.fsdp2.frozen import ShardedFrozenModel
from trainmaster_trainer.models.anatomy import towers
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.models.files import ModelFiles
from trainmaster_trainer.models.reference import as_classifying
from trainmaster_trainer.models.weights import InitialWeights
from trainmaster_trainer.objectives.balancing import with_routing
from trainmaster_trainer.objectives.base import Objective
from trainmaster_trainer.run.objective_setup import ObjectiveSetup
from trainmaster_trainer.run.state import Run
from trainmaster_trainer.run.tasks import TASKS
from trainmaster_trainer.runtime.backends import use_flash_attention_3
from trainmaster_trainer.storage.paths import StoragePath


def _initial_weights(run: Run, model: ModelDescription, source: ModelFiles | None) -> InitialWeights:
    run.reporter.enter("Downloading")
    files = run.world.on_each_node(source.fetch_weights) if source else []
    run.reporter.enter("LoadingModel")
    return InitialWeights(model, files, run.job.spec.training.seed, run.world.device)


def load_reward_model(run: Run, objective: Objective) -> ShardedFrozenModel:
    job, plan = run.job, run.results.plan
    assert job.reference
    weights = _initial_weights(run, job.reference, job.identity.reference)
    plan = plan.model_copy(update={"share_prefixes": plan.share_prefixes and not job.reference.is_encoder})
    spec, adapter = as_classifying(job.spec), job.identity.adapter_of_reference(job.spec, job.reference)
    return ShardedFrozenModel(
        EngineInputs(spec, plan, job.reference, run.world, objective, adapter, weights, None, run.reporter.warn)
    )


def build_engine(run: Run, corpus: Corpus, checkpoint: StoragePath | None) -> Engine:
    job, spec, world, reporter, plan = run.job, run.job.spec, run.world, run.reporter, run.results.plan
    make_engine, source = engine_for(plan, world), job.identity.model if spec.model.pretrained else None
    objective = TASKS[spec.scored_task].objective(spec, job.model)

    def load_frozen_model() -> ShardedFrozenModel:
        model = job.reference or job.model
        weights = _initial_weights(run, model, job.identity.reference or source)
        reporter.say("Loading the frozen model")
        run.results.make_room()
        if job.reference:
            adapter = job.identity.adapter_of_reference(spec, job.reference)
        else:  # it is the model as it starts
            adapter = job.adapter if spec.lora and (spec.lora.start or spec.lora.quantize) else None
        return ShardedFrozenModel(
            EngineInputs(spec, plan, model, world, objective, adapter, weights, None, reporter.warn)
        )

    if not (spec.kind.has_dropout and job.model.drops_attention) and (remark := use_flash_attention_3(world.device)):
        reporter.say(remark)
    # A reference's scores are of use only to a model that rounds as it did.
    identity = job.fingerprint | {"training.precision": plan.precision}
    identity = starting_identity(identity, plan.precision) if run.results.output.sweep else identity
    objective.prepare(ObjectiveSetup(load_frozen_model, corpus, identity, run.results.output, world))
    gc.collect()  # a frozen model that the objective has not kept goes before this one comes
    torch.cuda.empty_cache()
    is_all_saved = not (job.adapter or (run.earlier and run.earlier.needs_source) or towers(job.model.skeleton()))
    is_all_saved &= not objective.needs_initial_weights
    weights = None if checkpoint and is_all_saved else _initial_weights(run, job.model, source)
    for remark in weights.remarks() if weights else ():
        (reporter.warn if job.model.writes_text else reporter.say)(remark)  # another task's head is no surprise
    if job.adapter and weights:
        job.adapter.check_base(weights, reporter.warn)
    reporter.enter("LoadingModel")
    routed = with_routing(objective, job.model)
    engine = make_engine(
        EngineInputs(
            spec, plan, job.model, world, routed, job.adapter, weights, checkpoint, reporter.warn, run.results.frozen
        )
    )
    run.check_sources()  # they may have changed while they were read
    run.recorder.launch.plan = plan.to_json()  # the engine has tried the model, and may have corrected it
    run.recorder.launch.needs_source = bool(weights and (weights.carried or weights.is_untied)) or None
    return engine
