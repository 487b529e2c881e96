"""Builds what reinforcement learning has in place of a corpus's batches and a validation loss."""

from trainmaster_trainer.data.chats.tokenizer import answer_stops
from trainmaster_trainer.data.corpus import Corpus
from trainmaster_trainer.engines.base import COMPUTE_DTYPES, Engine, PolicyEngine
from trainmaster_trainer.engines.images import ImageInputs
from trainmaster_trainer.models.packing import rope_depends_on_length
from trainmaster_trainer.rl.batches import RolloutBatches
from trainmaster_trainer.rl.reward_model import RewardModel
from trainmaster_trainer.rl.rewards import Rewards
from trainmaster_trainer.rl.rollouts import BuiltinRollouts, RolloutEngine
from trainmaster_trainer.rl.validation import RewardValidation
from trainmaster_trainer.rl.vllm.rollouts import VllmRollouts
from trainmaster_trainer.run.models import load_reward_model
from trainmaster_trainer.run.state import Run
from trainmaster_trainer.sampling.loading import without_weights


def _rollouts(run: Run, engine: PolicyEngine) -> RolloutEngine:
    job, plan, world, settings = run.job, run.results.plan, run.world, run.job.spec.grpo
    assert settings and plan.rollouts
    stops, model = answer_stops(job.model), job.model
    if settings.uses_vllm:
        source = job.identity.model if job.adapter and job.spec.model.pretrained else None
        return VllmRollouts(
            run.results, engine, world.on_each_node(source.fetch_weights) if source else [], stops, run.stop
        )
    module = without_weights(model, job.adapter, COMPUTE_DTYPES[plan.precision], world.device)
    rows, length = plan.rollouts.rows_at_once or 1, model.sequence_length
    tokens = rows * (length + (settings.generations - 1) * min(settings.max_new_tokens, length))
    # The sampler computes in 16 bits, and cannot know how long an answer will become.
    is_exact = plan.precision != "fp8-mixed" and not rope_depends_on_length(model.text_config, length)
    images = ImageInputs(module, model, job.spec) if model.images else None
    return BuiltinRollouts(
        engine,
        module,
        stops,
        tokens,
        rows * settings.generations,
        world,
        run.stop,
        run.reporter.say,
        is_exact,
        images,
        not (model.tunes_towers or (images and images.has_trainable_tower)),
    )


def build_reinforcement(run: Run, corpus: Corpus, engine: Engine) -> tuple[RolloutBatches, RewardValidation]:
    job, spec, world = run.job, run.job.spec, run.world
    assert spec.grpo and isinstance(engine, PolicyEngine)
    scorer = RewardModel(load_reward_model(run, engine.objective), job.reference, world) if job.reference else None
    world.on_each_node(lambda: [each.fetch() for each in job.identity.functions])
    rewards = Rewards(spec.grpo, job.identity.functions, scorer, job.model, corpus.columns, corpus.is_squad, world)
    rollouts = _rollouts(run, engine)
    return RolloutBatches(spec, corpus, engine, rollouts, rewards), RewardValidation(corpus, rollouts, rewards)
