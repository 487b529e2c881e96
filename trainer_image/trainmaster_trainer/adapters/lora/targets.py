"""Which layers and experts get adapters, and which modules are trained whole."""

from dataclasses import dataclass
from typing import Any

from trainmaster.api.adapters import Lora
from trainmaster.api.reasons import Failure, Reason
from trainmaster.planning.lora_names import ALL_LINEAR, selects, selects_experts
from trainmaster_trainer.models import anatomy
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.models.weights import tied_groups


@dataclass(frozen=True)
class Targets:
    layers: list[str]
    experts: list[str]  # parameters
    whole: list[str]

    @classmethod
    def of(cls, settings: Lora, model: ModelDescription, skeleton: Any) -> "Targets":
        whole, stated = (
            whole_modules(settings.also_train or [], model, skeleton),
            settings.target_modules or [ALL_LINEAR],
        )
        layers = [
            name for name in anatomy.linear_layers(skeleton, model.tunes_towers) if not anatomy.is_inside(name, whole)
        ]
        experts = [name for name in anatomy.expert_matrices(skeleton) if not anatomy.is_inside(name, whole)]
        # PEFT passes over a name that matches nothing, as long as another matches.
        for target in (each for each in stated if each != ALL_LINEAR):
            if not (
                any(selects([target], name) for name in layers)
                or any(selects_experts([target], name) for name in experts)
            ):
                kinds = ", ".join([*endings(layers, 1), *endings(experts, 2)])
                problem = f"{target} is none of this model's adaptable layers: {kinds}."
                raise Failure(Reason.INVALID_SPEC, f"spec.lora.targetModules: {problem}")
        towers = anatomy.towers(skeleton)
        chosen = [
            name for name in layers if ALL_LINEAR in stated or selects(stated, name) or anatomy.is_inside(name, towers)
        ]
        return cls(chosen, [name for name in experts if selects_experts(stated, name)], whole)

    def for_peft(self, skeleton: Any) -> list[str]:
        """The shortest names that select these layers alone. PEFT takes a bare `up_proj` for the experts' too."""
        for depth in (2,) if anatomy.expert_modules(skeleton) else (1, 2):
            short = endings(self.layers, depth)
            if [name for name, _ in skeleton.named_modules() if selects(short, name)] == self.layers:
                return short
        return self.layers


def endings(names: list[str], depth: int) -> list[str]:
    return sorted({".".join(name.split(".")[-depth:]) for name in names})


def whole_modules(stated: list[str], model: ModelDescription, skeleton: Any) -> list[str]:
    modules = [name for name, module in anatomy.text_modules(skeleton).items() if name and list(module.parameters())]
    for ending in stated:
        if not any(selects([ending], name) for name in modules):
            kinds = ", ".join(kind for kind in endings(modules, 1) if not kind.isdecimal())
            raise Failure(
                Reason.INVALID_SPEC, f"spec.lora.alsoTrain: {ending} is none of this model's modules: {kinds}."
            )
    wanted = [*stated, *(model.family.class_head if model.classifies else ())]
    whole = {name for name in modules if selects(wanted, name)}
    whole |= set(anatomy.token_tables(skeleton) if model.new_tokens else ())
    for names in tied_groups(skeleton):  # training one trains the other
        if len(names) > 1 and any(anatomy.is_inside(name, whole) for name in names):
            whole |= {name.rpartition(".")[0] for name in names}
    return [name for name in modules if name in whole and not anatomy.is_inside(name, whole - {name})]
