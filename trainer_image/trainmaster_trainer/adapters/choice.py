"""The adapter that a spec asks for."""

from trainmaster.api.spec import Spec
from trainmaster_trainer.adapters.base import Adapter
from trainmaster_trainer.adapters.prompts.adapter import PromptAdapter
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.models.files import ModelFiles
from trainmaster_trainer.storage.paths import StoragePath


def adapter_for(
    spec: Spec,
    model: ModelDescription,
    base: ModelFiles | None,
    earlier_prompts: StoragePath | None,
    earlier_adapter: ModelFiles | None,
) -> Adapter | None:
    if spec.lora:
        from trainmaster_trainer.adapters.lora.adapter import LoraAdapter  # PEFT takes a while to import

        return LoraAdapter(spec.lora, spec.training.seed, model, base, earlier_adapter)
    if spec.prompt_learning and base:
        return PromptAdapter(spec.prompt_learning, spec.training.seed, model, base, earlier_prompts)
    return None
