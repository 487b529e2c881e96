"""A model's first weights, by their Hugging Face names. No more than one tensor is ever whole in memory."""

import re
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.runtime.seeds import derive_seed

# Many published BERTs were saved without the sentence head, which is then learned anew.
MAY_BE_MISSING = re.compile(r"pooler\.|seq_relationship\.")


def assign(model: torch.nn.Module, name: str, value: torch.Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, value)


def tied_groups(model: torch.nn.Module) -> list[list[str]]:
    """For each parameter, all of its names."""
    groups: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        groups.setdefault(id(parameter), []).append(name)
    return list(groups.values())


def missing_weight(name: str) -> Failure:
    return Failure(
        Reason.UNSUPPORTED_MODEL,
        f"spec.model.source: the weights hold no {name} of the shape that the config asks for. "
        "Check that the folder is whole, and that model.config changes no size.",
    )


class FirstWeights:
    """Pretrained if there are files, else random."""

    def __init__(self, model: ModelDescription, files: list[Path], seed: int, device: torch.device) -> None:
        self._skeleton, self._seed, self._device = model.skeleton(), seed, device
        self._names = {name: names for names in tied_groups(self._skeleton) for name in names}
        self.slices: dict[str, Any] = {}
        for file in files:
            try:
                content = safe_open(file, framework="pt")
            except SafetensorError as error:
                raise Failure(
                    Reason.UNSUPPORTED_MODEL, f"spec.model.source: {file.name} is damaged ({error}). Copy it again."
                ) from error
            self.slices |= {name: content.get_slice(name) for name in content.keys()}  # noqa: SIM118 (not a dict)
        self._head = re.compile(r"(score|classifier)\." if model.has_new_head else "(?!)")
        self.slices = {name: stored for name, stored in self.slices.items() if not self._head.match(name)}
        # A shard cut from a tensor of the wrong size could have the right size by chance.
        for name, parameter in self._skeleton.named_parameters():
            if (stored := self.stored(name)) and tuple(stored.get_shape()) != tuple(parameter.shape):
                raise Failure(
                    Reason.UNSUPPORTED_MODEL,
                    f"spec.model.source: {name} is stored as {tuple(stored.get_shape())}, but the config asks for "
                    f"{tuple(parameter.shape)}. model.config cannot change the size of pretrained weights.",
                )

    def stored(self, name: str) -> Any:
        """The tensor in its file, to be read by slicing. None if it is not there as it is."""
        for alias in self._names[name]:
            legacy = alias.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")
            for key in (alias, legacy, alias.removeprefix(f"{self._skeleton.base_model_prefix}.")):
                if key in self.slices:
                    return self.slices[key]
        return None

    def whole(self, name: str) -> torch.Tensor:
        if stored := self.stored(name):
            return stored[...].to(self._device, torch.float32)
        if self.slices and not (MAY_BE_MISSING.search(name) or self._head.match(name)):
            raise missing_weight(name)
        return self._random(name)

    @torch.no_grad()
    def _random(self, name: str) -> torch.Tensor:
        """As transformers would initialize it, from a seed of its own, so that no layout or engine changes it."""
        meta = self._skeleton.get_parameter(name)
        parameter = torch.nn.Parameter(torch.zeros_like(meta, device=self._device))
        assign(self._skeleton, name, parameter)
        torch.manual_seed(derive_seed(self._seed, "weights", name))
        path = name.split(".")
        # A parent may rescale what its child drew, as GPT-2's attention does.
        for depth in reversed(range(len(path))):
            self._skeleton._init_weights(self._skeleton.get_submodule(".".join(path[:depth])))
        assign(self._skeleton, name, meta)
        return parameter.detach()


def write_tensors(tensors: dict[str, torch.Tensor], file: Path) -> None:
    save_file(tensors, file, metadata={"format": "pt"})
    file.chmod(0o644)  # safetensors leaves it readable to its writer alone
