"""Attaches, starts, merges and writes a LoRA adapter."""

import dataclasses
import re
from collections.abc import Callable, Container
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
from transformers.pytorch_utils import Conv1D

from trainmaster.api.adapters import Lora
from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.adapters.base import Tensors, plain_name
from trainmaster_trainer.adapters.lora import dora, nf4
from trainmaster_trainer.adapters.lora.earlier import PREFIX, WEIGHTS_FILE, EarlierAdapter, stored_name
from trainmaster_trainer.adapters.lora.experts import expert_factors, take_over
from trainmaster_trainer.adapters.lora.targets import Targets, endings
from trainmaster_trainer.models import anatomy
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.models.files import ModelFiles
from trainmaster_trainer.models.stored import Stored
from trainmaster_trainer.models.weights import InitialWeights, tied_groups, write_tensors
from trainmaster_trainer.runtime.seeds import derive_seed

_KEPT_EXACT = re.compile(r"(router|gate|mamba\.(out|dt)_proj)(\.|$)")


class LoraAdapter:
    folders: tuple[str, ...] = ("adapter",)
    needs_text_settings = True

    def __init__(
        self,
        settings: Lora,
        seed: int,
        model: ModelDescription,
        base: ModelFiles | None,
        start: ModelFiles | None = None,
    ) -> None:
        self._seed, self._model, skeleton = seed, model, model.skeleton()
        head, layers, experts = (
            skeleton.get_output_embeddings(),
            anatomy.linear_layers(skeleton),
            anatomy.expert_matrices(skeleton),
        )
        self._head_name = next((f"{name}.weight" for name, module in skeleton.named_modules() if module is head), None)
        self._earlier = EarlierAdapter.read(start) if start else None
        self._targets = (self._earlier.targets if self._earlier else Targets.of)(settings, model, skeleton)
        self._leaves_experts = bool(experts) and not self._targets.experts
        self._aliases = {names[0]: names[1:] for names in tied_groups(skeleton)}
        if settings.dropout and self._targets.experts:
            raise Failure(Reason.INVALID_SPEC, "spec.lora.dropout: the adapters of experts have none. Leave it out.")
        self._config = dataclasses.replace(
            self._earlier.config
            if self._earlier
            else peft.LoraConfig(
                r=settings.rank,
                lora_alpha=settings.scaled_alpha,
                use_dora=settings.variant == "dora",
                use_rslora=settings.variant == "rslora",
            ),
            task_type="SEQ_CLS" if model.classifies else "FEATURE_EXTRACTION" if model.pooling else "CAUSAL_LM",
            lora_dropout=settings.dropout,
            target_modules=self._targets.for_peft(skeleton),
            target_parameters=endings(self._targets.experts, 2) or None,
            exclude_modules=None,
            modules_to_save=None,
            inference_mode=False,
            fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
            base_model_name_or_path=base.public_name if base else None,
            revision=base.revision if base else None,
        )
        if self._config.use_dora and self._targets.experts:
            raise Failure(
                Reason.INVALID_SPEC, "spec.lora.variant: experts take no DoRA. Leave them out of lora.targetModules."
            )
        self._shapes = self._quantizable(skeleton) if settings.quantize else {}
        self.quantized: Container[str] = self._shapes
        self._first: dict[str, Stored] = {}
        if self._earlier:  # so that one which does not fit is refused before any weights are fetched
            self.attach(skeleton.requires_grad_(False))
        self.settings = settings.model_copy(
            update={"rank": self._config.r, "variant": "dora" if self._config.use_dora else settings.variant}
        )  # for the planner

    def _is_whole(self, name: str) -> bool:
        return anatomy.is_inside(name, self._targets.whole)

    def _quantizable(self, skeleton: Any) -> dict[str, tuple[int, ...]]:
        in_blocks = {value for block in anatomy.find_blocks(skeleton) for value in block.parameters()}
        layers = anatomy.linear_layers(skeleton).items()
        # A router's small errors would send tokens elsewhere, and Mamba's layers read some weights themselves.
        weights = {f"{name}.weight": layer.weight for name, layer in layers if not _KEPT_EXACT.search(name)}
        return {
            name: tuple(value.shape)
            for name, value in (weights | anatomy.expert_matrices(skeleton)).items()
            if value in in_blocks and value.shape[-2:].numel() % nf4.BLOCK == 0 and not self._is_whole(name)
        }

    def check_base(self, weights: InitialWeights, warn: Callable[[str], None]) -> None:
        if self._leaves_experts:
            warn("The experts stay frozen. To adapt them, set lora.targetModules: [all-linear, experts].")

    @property
    def trains_head(self) -> bool:
        return bool(self._head_name and self._is_whole(self._head_name))

    @property
    def largest_rank(self) -> int:
        return max([self._config.r, *(self._config.rank_pattern or {}).values()])

    @property
    def is_plain(self) -> bool:
        """Whether it is nothing but pairs of matrices on linear layers, all scaled alike."""
        config, targets = self._config, self._targets
        return not (targets.whole or targets.experts or config.rank_pattern or config.alpha_pattern or config.use_dora)

    def attach(self, model: Any) -> None:
        experts, self._dtype = anatomy.expert_modules(model), next(model.parameters()).dtype
        # With a task, PEFT would wrap the head, and keep a frozen copy of it.
        peft.inject_adapter_in_model(dataclasses.replace(self._config, task_type=None), model, low_cpu_mem_usage=True)
        self._wrappers = {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}
        for name, parameter in list(model.named_parameters()):
            if parameter.requires_grad or self._is_whole(name):  # PEFT gives them the frozen layer's format
                parameter.requires_grad_().data = parameter.data.float()
            elif shape := self._shapes.get(plain_name(name)):
                parameter.data = parameter.new_empty(nf4.packed_length(shape), dtype=torch.uint8)
                if len(shape) == 2:
                    # With dropout the adapter has other inputs than the layer, so PEFT's wrapper stays in charge.
                    owner = name if self._config.lora_dropout or self._config.use_dora else plain_name(name)
                    layer = model.get_submodule(owner.removesuffix(".weight"))
                    layer.forward = partial(nf4.linear, layer, shape)
        for name, wrapper in self._wrappers.items() if self._config.use_dora else ():
            wrapper.forward = partial(dora.forward, wrapper, self._shapes.get(f"{name}.weight"))
        for name, module in experts.items():
            shapes = {own: self._shapes.get(f"{name}.{own}") for own, _ in module.named_parameters()}
            take_over(model.get_submodule(name), module, {own: shape for own, shape in shapes.items() if shape})
        self._first = self._earlier.values_for(model) if self._earlier else {}

    def first_value(self, name: str, shape: torch.Size, weights: InitialWeights) -> torch.Tensor:
        """As PEFT draws them, but from a seed that no number of ranks changes."""
        if name in self._first:
            return self._first[name][...]
        if ".lora_" not in name:
            whole = weights.whole(plain_name(name))
            return nf4.quantize(whole) if plain_name(name) in self._shapes else whole
        if (owner := name.partition(dora.MAGNITUDE)[0]) != name:
            frozen = self.first_value(key := f"{owner}.weight", shape, weights)
            frozen = nf4.dequantize(frozen, self._shapes[key], self._dtype, False) if key in self._shapes else frozen
            return dora.lengths(frozen.to(self._dtype), self._wrappers[owner].fan_in_fan_out)
        if ".lora_B." in name:
            return torch.zeros(shape)
        generator = torch.Generator().manual_seed(derive_seed(self._seed, "weights", name))
        return torch.nn.init.kaiming_uniform_(torch.empty(shape), a=5**0.5, generator=generator)

    def merged(self, tensors: Tensors) -> Tensors:
        """A quantized base is merged as it was trained on, so the result gives the trained logits."""
        plain = {plain_name(name): tensor for name, tensor in tensors.items() if ".lora_" not in name}
        for name in plain.keys() & self._shapes:
            plain[name] = nf4.dequantize(plain[name], self._shapes[name], self._dtype, False)
        for name, wrapper in self._wrappers.items():
            if f"{name}.lora_A.default.weight" not in tensors:
                continue
            down, up = (tensors[f"{name}.lora_{part}.default.weight"] for part in "AB")
            key = f"{plain_name(name)}.{getattr(wrapper, 'parameter_name', 'weight')}"
            if plain[key].ndim == 3:
                down, up = expert_factors(down, up, len(plain[key]))
                update = down @ up if wrapper.get_base_layer().is_transposed else up.mT @ down.mT
            else:
                update = (up @ down).t() if wrapper.fan_in_fan_out else up @ down
            plain[key] = update.mul_(wrapper.scaling["default"]).add_(plain[key])
            if (magnitude := tensors.get(f"{name}{dora.MAGNITUDE}.default.weight")) is not None:
                growth = magnitude / dora.lengths(plain[key], wrapper.fan_in_fan_out).clamp(min=1e-12)
                plain[key] *= growth if wrapper.fan_in_fan_out else growth[:, None]
        return plain

    def write(self, name: str, folder: Path, trained: Tensors) -> None:
        # PEFT keeps a copy for each module that shares a tensor.
        copies = {alias: tensor.clone() for key, tensor in trained.items() for alias in self._aliases.get(key, ())}
        named = {PREFIX + stored_name(key): value.contiguous() for key, value in (trained | copies).items()}
        write_tensors(named, folder / WEIGHTS_FILE)
        whole = self._targets.whole or None
        dataclasses.replace(self._config, inference_mode=True, modules_to_save=whole).save_pretrained(folder)
