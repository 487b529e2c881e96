"""LoRA, through PEFT's layers and in PEFT's format."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import torch
import torch.nn.functional as F
from transformers.pytorch_utils import Conv1D

from trainmaster.api.adapters import Lora
from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.adapters.base import Tensors, plain_name
from trainmaster_trainer.data.chats.tokenizer import ChatTokenizer
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.models.files import ModelFiles
from trainmaster_trainer.models.weights import FirstWeights, write_tensors
from trainmaster_trainer.runtime.seeds import derive_seed

# Tokens that were never seen all got the same gradients, so their rows are near copies of each other, or near zero.
# SmolLM2-135M's end-of-turn token has a twin at 0.9999; after instruction tuning, at 0.991.
_TWIN_SIMILARITY = 0.999


class LoraAdapter:
    folders: tuple[str, ...] = ("adapter",)
    needs_text_settings = True

    def __init__(self, settings: Lora, seed: int, model: ModelDescription, base: ModelFiles | None) -> None:
        self._seed, self._model = seed, model
        skeleton = model.skeleton()
        modules, head = dict(skeleton.named_modules()), skeleton.get_output_embeddings()
        self._head_name = next((f"{name}.weight" for name, module in modules.items() if module is head), None)
        class_head = model.family.class_head if model.classifies else ()
        self._whole = [name for name in modules if name.rpartition(".")[2] in class_head]  # trained without adapters
        linear = {name: module for name, module in modules.items() if isinstance(module, torch.nn.Linear | Conv1D)}
        layers = {name: module for name, module in linear.items() if module is not head and not self._is_whole(name)}
        self._config = peft.LoraConfig(
            task_type="SEQ_CLS" if model.classifies else "CAUSAL_LM",
            exclude_modules=list(filter(self._is_whole, linear)) or None,
            r=settings.rank,
            lora_alpha=settings.scaled_alpha,
            lora_dropout=settings.dropout,
            target_modules=_targets(settings.target_modules, list(layers)),
            fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
            base_model_name_or_path=base.public_name if base else None,
            revision=base.revision if base else None,
        )

    def _is_whole(self, name: str) -> bool:
        return any(f"{name}.".startswith(f"{module}.") for module in self._whole)

    def check_base(self, weights: FirstWeights, formats: list[str], warn: Callable[[str], None]) -> None:
        tokenizer, head = self._model.tokenizer, weights.stored(self._head_name) if self._head_name else None
        if (
            "chat" not in formats
            or head is None
            or (stop := next(iter(ChatTokenizer(self._model).stop_tokens()), None)) is None
        ):
            return
        others = [token for token in tokenizer.added_tokens_decoder if token != stop and token < head.get_shape()[0]]
        row, *rows = (head[token : token + 1].float() for token in (stop, *others))
        is_zero = row.norm() < 0.01 * head[:256].float().norm(dim=1).median()
        if is_zero or any(F.cosine_similarity(row, other) > _TWIN_SIMILARITY for other in rows):
            warn(
                f"The chat token {tokenizer.decode(stop)} looks untrained in this model, and LoRA leaves embeddings "
                "frozen, so the model may never learn to end its turn. Start from an instruction-tuned model, "
                "end turns with {{ eos_token }} in data.chatTemplate, or train without lora."
            )

    def attach(self, model: Any) -> None:
        # With a task, PEFT would wrap the head, and keep a frozen copy of it.
        peft.inject_adapter_in_model(dataclasses.replace(self._config, task_type=None), model, low_cpu_mem_usage=True)
        for name, parameter in model.named_parameters():
            if parameter.requires_grad or self._is_whole(name):  # PEFT gives them the frozen layer's format
                parameter.requires_grad_().data = parameter.data.float()

    def first_value(self, name: str, shape: torch.Size, weights: FirstWeights) -> torch.Tensor:
        """As PEFT draws them, but from a seed that no number of ranks changes."""
        if ".lora_" not in name:
            return weights.whole(name)
        if ".lora_B." in name:
            return torch.zeros(shape)
        generator = torch.Generator().manual_seed(derive_seed(self._seed, "weights", name))
        return torch.nn.init.kaiming_uniform_(torch.empty(shape), a=5**0.5, generator=generator)

    def merged(self, tensors: Tensors) -> Tensors:
        plain = {}
        for name, tensor in tensors.items():
            if name.endswith(".base_layer.weight"):
                down, up = (tensors[name.replace(".base_layer.", f".lora_{part}.default.")] for part in "AB")
                update = up @ down * (self._config.lora_alpha / self._config.r)
                tensor = tensor.float() + (update.t() if self._config.fan_in_fan_out else update)
            if ".lora_" not in name:
                plain[plain_name(name)] = tensor
        return plain

    def write(self, name: str, folder: Path, trained: Tensors) -> None:
        named = {
            f"base_model.model.{key.replace('.default.', '.')}": tensor.contiguous() for key, tensor in trained.items()
        }
        write_tensors(named, folder / "adapter_model.safetensors")
        dataclasses.replace(self._config, inference_mode=True, modules_to_save=self._whole or None).save_pretrained(
            folder
        )


def _targets(stated: list[str] | None, layers: list[str]) -> list[str]:
    """PEFT passes over a name that matches nothing, as long as another matches."""
    kinds = sorted({layer.rpartition(".")[2] for layer in layers})
    if stated in (None, ["all-linear"]):
        return kinds
    for target in stated or ():
        if not any(f".{layer}".endswith(f".{target}") for layer in layers):
            raise Failure(
                Reason.INVALID_SPEC,
                f"spec.lora.targetModules: {target} is none of this model's adaptable layers: {', '.join(kinds)}.",
            )
    return list(stated or ())
