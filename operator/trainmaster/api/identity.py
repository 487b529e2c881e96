"""The settings that make a run the run that it is. An output folder with results takes no others."""

import json

from trainmaster.api.base import Json
from trainmaster.api.scores import sweep_metric
from trainmaster.api.spec import Spec


def run_settings(spec: Spec) -> Json:
    """Those that the spec alone gives. They are stored in fingerprints, so their keys and values must not change."""
    entries: Json = {
        "task": spec.task,
        "model.init": "pretrained" if spec.model.pretrained else "random",
        "model.config": spec.model.config,
        "training.seed": spec.training.seed,
        "training.globalBatchSize": spec.training.global_batch_size,
    }
    if spec.optimizer.name != "adamw":  # no other can read its state
        entries["optimizer.name"] = spec.optimizer.name
    if lora := spec.lora:
        targets = sorted(lora.target_modules or ["all-linear"])
        entries["lora"] = {"rank": lora.rank, "alpha": lora.scaled_alpha, "targetModules": targets}
        later = {"alsoTrain": sorted(lora.also_train or ()), "quantize": lora.quantize, "variant": lora.variant}
        entries |= {f"lora.{key}": value for key, value in later.items() if value}
    if grpo := spec.grpo:
        entries |= {"grpo.generations": grpo.generations, "grpo.maxNewTokens": grpo.max_new_tokens}
        entries["grpo.rewards"] = dict(zip(grpo.reward_names, (each.weight for each in grpo.rewards), strict=True))
    if sweep := spec.sweep:
        entries |= {f"sweep.parameters.{path}": values for path, values in sweep.parameters.items()}
        entries |= {"sweep.metric": sweep_metric(spec), "sweep.stopEarly": sweep.stop_early}
    if spec.reads_ratings:
        entries["preference.loss"] = "kto"
    if spec.evaluation.task:
        entries["evaluation.task"] = spec.evaluation.task
    if spec.training.vision == "train":
        entries["training.vision"] = "train"
    if spec.model.image_processor:
        entries["model.imageProcessor"] = spec.model.image_processor
    if spec.model.add_tokens:
        entries["model.addTokens"] = spec.model.add_tokens
    if spec.prompt_learning:
        stated = spec.prompt_learning.model_dump(by_alias=True, exclude_defaults=True, exclude={"restore_from"})
        entries |= {f"promptLearning.{key}": value for key, value in stated.items()}
    data = spec.data.model_dump(mode="json", by_alias=True, exclude_defaults=True, exclude={"train", "validation"})
    entries |= {f"data.{key}": value for key, value in data.items() if (key, value) != ("overlong", "truncate")}
    for role, sources in (("train", spec.data.train), ("validation", spec.data.validation)):
        for index, source in enumerate(sources or ()):
            resolved = source.model_copy(update={"format": source.format or spec.data.format})
            entries[f"data.{role}[{index}]"] = resolved.model_dump(mode="json", by_alias=True, exclude_defaults=True)
    return entries


def differences(before: Json, after: Json) -> str:
    """Empty if there is none."""
    changed = [key for key in before | after if before.get(key) != after.get(key)]
    return "; ".join(f"{key} was {json.dumps(before.get(key))} and is {json.dumps(after.get(key))}" for key in changed)[
        :1000
    ]


def starting_identity(fingerprint: Json, precision: str) -> Json:
    """Without what makes no difference to the model before its first step. A new adapter adds nothing to it."""
    of_steps = ("lora", "lora.variant", "training.globalBatchSize", "training.vision", "optimizer.name")
    kept = {key: value for key, value in fingerprint.items() if key not in of_steps}
    return kept | {"training.precision": precision}
