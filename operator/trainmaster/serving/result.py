"""What of a job's result vLLM is to load, or why it cannot."""

from dataclasses import dataclass

from trainmaster.api.locations import Location
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.spec import Spec
from trainmaster.api.trials import trials_of
from trainmaster.planning.known_models import expected_shape
from trainmaster.planning.lora_names import selects_experts

MOST_LORA_RANK = 512


@dataclass(frozen=True)
class Result:
    model: str  # a location: the tuned model, or the adapter's base
    adapter: str | None = None


def _refusal(problem: str) -> Failure:
    return Failure(Reason.INVALID_SPEC, f"spec.{problem}")


def _needs_merging(spec: Spec) -> str | None:
    """Why vLLM would refuse the adapter, or give other answers with it than the report has."""
    lora, model, shape = spec.lora, spec.model, expected_shape(spec.model)
    assert lora
    targets, experts = lora.target_modules or (), ("experts", *(shape.expert_matrices if shape else ()))
    base = Location.parse(model.source or "")
    problems = {
        "lora.quantize: the adapter was trained on rounded weights, which vLLM would not use": lora.quantize,
        "lora.variant: vLLM has no DoRA": lora.variant == "dora",
        "lora.alsoTrain: vLLM loads no whole modules from an adapter": lora.also_train,
        "lora.targetModules: vLLM reads adapters on experts in another layout": "experts" in targets
        or any(selects_experts(targets, name) for name in experts),
        f"lora.rank: vLLM takes up to {MOST_LORA_RANK}": lora.rank > MOST_LORA_RANK,
        "model.addTokens: vLLM loads no embeddings from an adapter": model.add_tokens,
        "model.config: the base would be served without these changes": model.config,
        "model.imageProcessor: the base would be served without these changes": model.image_processor,
        "model.init: the base had random weights, which are stored nowhere": not model.pretrained,
        "model.source: vLLM cannot load a checkpoint": base.path.split("/")[-2:-1] == ["checkpoints"],
        "training.vision: vLLM leaves adapters on the vision tower out": spec.training.vision == "train",
        "lora.merge: the head and the pooling are settings of a whole model": spec.kind.pools,
    }
    return next((problem for problem, holds in problems.items() if holds), None)


def result_to_serve(spec: Spec) -> Result:
    root, shape = spec.output.location.rstrip("/"), expected_shape(spec.model)
    if not spec.kind.trains:
        raise _refusal("task: this job only scores a model. Deploy the job that trained it.")
    if spec.prompt_learning:
        raise _refusal("task: vLLM cannot serve learned prompts. Load them with PromptedModel, or train with lora.")
    if shape and shape.architecture.is_encoder and not spec.kind.pools:
        raise _refusal("task: a BERT fills in masks, and has nothing to serve. Tune it with classify or embed first.")
    trials = [trial.spec for trial in trials_of(spec)] or [spec]
    if all(each.writes_whole_model for each in trials):
        return Result(f"{root}/model")
    for problem in filter(None, (_needs_merging(each) for each in trials if each.lora)):
        raise _refusal(f"{problem}. Set lora.merge: true and apply the job again. It then also writes a whole model.")
    if len({(each.model.source, each.model.revision, each.writes_whole_model) for each in trials}) > 1:
        raise _refusal("sweep: which base the best adapter has is not known here. Set lora.merge: true in all trials.")
    return Result(spec.model.source or "", f"{root}/adapter")
