"""An adapter that is trained on: `lora.from`."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
import torch

from trainmaster.api.adapters import Lora
from trainmaster.api.reasons import Failure, Reason
from trainmaster.planning.lora_names import selects, selects_experts
from trainmaster_trainer.adapters.lora.dora import MAGNITUDE
from trainmaster_trainer.adapters.lora.targets import Targets, whole_modules
from trainmaster_trainer.models import anatomy
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.models.files import ModelFiles
from trainmaster_trainer.models.stored import Stored, read_tensors

WEIGHTS_FILE, PREFIX = "adapter_model.safetensors", "base_model.model."
_NOT_PLAIN = ("lora_bias", "layer_replication", "trainable_token_indices", "alora_invocation_tokens")


def stored_name(name: str) -> str:
    """In PEFT's file, of a parameter."""
    return name.replace(".default.", ".").replace(f"{MAGNITUDE}.weight", MAGNITUDE)


def refusal(problem: str) -> Failure:
    return Failure(Reason.INVALID_SPEC, f"spec.lora.from: {problem}")


@dataclass(frozen=True)
class EarlierAdapter:
    config: Any
    tensors: dict[str, Stored]

    @classmethod
    def read(cls, files: ModelFiles) -> "EarlierAdapter":
        folder: Path = files.fetch_description()
        if not (folder / "adapter_config.json").exists():
            advice = "Name a job's adapter/ folder, or one that PEFT wrote."
            raise Failure(
                Reason.MODEL_NOT_FOUND, f"spec.lora.from: {files.location} has no adapter_config.json. {advice}"
            )
        try:
            config = peft.PeftConfig.from_pretrained(str(folder))
        except (ValueError, TypeError, LookupError) as error:
            raise refusal(f"PEFT cannot read its adapter_config.json ({error}).") from error
        if not isinstance(config, peft.LoraConfig):
            raise refusal("it is no LoRA adapter.")
        changes_base = config.init_lora_weights not in (True, False, "gaussian", "eva", "orthogonal")
        if other := [name for name in _NOT_PLAIN if getattr(config, name)] + ["init_lora_weights"] * changes_base:
            raise refusal(f"with its {other[0]} it is no plain LoRA adapter. Merge it into its model, and train that.")
        tensors = read_tensors(files.fetch_weights(WEIGHTS_FILE), field="spec.lora.from")
        config = dataclasses.replace(config, init_lora_weights=True, layers_to_transform=None, layers_pattern=None)
        return cls(config, {name.removeprefix(PREFIX): stored for name, stored in tensors.items()})

    def targets(self, settings: Lora, model: ModelDescription, skeleton: Any) -> Targets:
        for name, stated, own in (
            ("rank", settings.rank, self.config.r),
            ("alpha", settings.alpha, self.config.lora_alpha),
        ):
            if name in settings.model_fields_set and stated not in (None, own):
                raise refusal(f"its {name} is {own:g}, not {stated:g}. Leave lora.{name} out.")
        if settings.variant and not getattr(self.config, f"use_{settings.variant}"):
            raise refusal(f"it is no {settings.variant} adapter, and cannot become one. Leave lora.variant out.")
        text_only, modules = anatomy.text_only_naming(skeleton), anatomy.text_modules(skeleton)
        owners = {name.partition(".lora_A.")[0] for name in self.tensors}
        layers = [name for name in anatomy.linear_layers(skeleton, in_towers=True) if {name, text_only(name)} & owners]
        parameters = self.config.target_parameters or ()
        experts = [name for name in anatomy.expert_matrices(skeleton) if selects_experts(parameters, name)]
        # PEFT names a classifier's head under all the names that it might have, and stores resized embeddings unasked.
        saved = [each for each in self.config.modules_to_save or () if any(selects([each], name) for name in modules)]
        saved += [name for name in anatomy.token_tables(skeleton) if f"{name}.weight" in self.tensors]
        found = Targets(layers, experts, whole_modules([*saved, *(settings.also_train or ())], model, skeleton))
        if not (layers or experts):
            raise refusal("it has no layer of this model. Name in model.source the model that it was trained on.")
        has_towers = any(anatomy.is_inside(name, anatomy.towers(skeleton)) for name in layers)
        if model.tunes_towers and not has_towers:
            raise refusal("it does not adapt the vision tower. Leave training.vision out, or merge it into its model.")
        alike = dataclasses.replace(model, tunes_towers=has_towers)
        if (
            settings.target_modules
            and dataclasses.replace(Targets.of(settings, alike, skeleton), whole=found.whole) != found
        ):
            raise refusal("it adapts other layers than lora.targetModules names. Leave that out.")
        return found

    def values_for(self, model: Any) -> dict[str, Stored]:
        """By the names of the parameters of a model with the adapter attached."""
        text_only, found, left = anatomy.text_only_naming(model), {}, dict(self.tensors)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            key = stored_name(name)
            if parameter.requires_grad and (stored := left.pop(key, None) or left.pop(text_only(key), None)):
                found[name] = stored
            if (name in found or ".lora_" in name) and (
                name not in found or torch.Size(found[name].get_shape()) != parameter.shape
            ):
                raise refusal(
                    f"it has no {key} of shape {tuple(parameter.shape)}. Give the model.source and the model.addTokens "
                    "that it was trained with."
                )
        if left:
            raise refusal(
                f"this model has no place for its {next(iter(left))[:200]}. Merge it into its model, and train that."
            )
        return found
