"""A model's first weights, by their Hugging Face names. No more than one tensor is ever whole in memory."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.models.anatomy import is_inside, token_tables, towers
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.models.renaming import by_model_names, missing_weight
from trainmaster_trainer.models.stored import Computed, Stored, read_tensors
from trainmaster_trainer.runtime.seeds import derive_seed

# Many published BERTs were saved without the sentence head, which is then learned anew.
MAY_BE_MISSING = re.compile(r"pooler\.|seq_relationship\.")
_NO_WEIGHTS = re.compile(r"(inv_freq|position_ids|attn\.(masked_)?bias|attention\.(masked_)?bias)$")  # old buffers


def assign(model: torch.nn.Module, name: str, value: torch.Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, value)


def tied_groups(model: torch.nn.Module) -> list[list[str]]:
    """For each parameter, all of its names."""
    groups: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        groups.setdefault(id(parameter), []).append(name)
    return list(groups.values())


def _with_new_rows(stored: Stored, count: int, new: tuple[int, ...]) -> torch.Tensor:
    """New tokens start near the mean of the others, which disturbs the model least. Equal ones would stay equal."""
    old = stored[...].float()
    grown = torch.cat([old, old.new_zeros(count - len(old), *old.shape[1:])])
    spread, mean = torch.std_mean(old[: min(new)], dim=0)
    noise = torch.randn(len(new), *mean.shape, generator=torch.Generator().manual_seed(0))
    grown[list(new)] = mean + 0.1 * spread * noise
    return grown


class InitialWeights:
    """Pretrained if there are files, else random."""

    def __init__(self, model: ModelDescription, files: list[Path], seed: int, device: torch.device) -> None:
        self._skeleton, self._seed, self._device = model.skeleton(), seed, device
        self._head = re.compile(r"(score|classifier)\." if model.has_new_head else "(?!)")
        tensors = read_tensors(files, model.origin.config.get("quantization_config"))
        self._tensors = {name: stored for name, stored in tensors.items() if not self._head.match(name)}
        self._found, unused = by_model_names(self._skeleton, self._tensors)
        self.unused = [name for name in unused if not _NO_WEIGHTS.search(name)]
        self.is_untied = self._stores_own_head()
        if self.is_untied:  # as from_pretrained does, whatever the config claims
            model.config.tie_word_embeddings = model.text_config.tie_word_embeddings = False
            self._skeleton = model.skeleton()
        self._names = {name: names for names in tied_groups(self._skeleton) for name in names}
        self._towers = towers(self._skeleton)
        # Such as layers that predict further tokens, which only a server uses.
        known_extras = re.compile("|".join(self._skeleton._keys_to_ignore_on_load_unexpected or ()) or "(?!)")
        self.carried = list(filter(known_extras.search, self.unused)) if model.writes_text else []
        if model.new_tokens:
            self._add_rows(model.new_tokens)
        # A shard cut from a tensor of the wrong size could have the right size by chance.
        for name, parameter in self._skeleton.named_parameters():
            if (stored := self.stored(name)) and tuple(stored.get_shape()) != tuple(parameter.shape):
                raise Failure(
                    Reason.UNSUPPORTED_MODEL,
                    f"spec.model.source: {name} is stored as {tuple(stored.get_shape())}, but the config asks for "
                    f"{tuple(parameter.shape)}. model.config cannot change the size of pretrained weights.",
                )

    def _stores_own_head(self) -> bool:
        table = self._skeleton.get_input_embeddings().weight
        names = (name for name, value in self._skeleton.named_parameters(remove_duplicate=False) if value is table)
        copies = [self._found[name] for name in names if name in self._found]
        return any(not torch.equal(copies[0][...].float(), other[...].float()) for other in copies[1:])

    def _add_rows(self, new: tuple[int, ...]) -> None:
        for module in token_tables(self._skeleton):
            for own, parameter in self._skeleton.get_submodule(module).named_parameters(module):
                for name in self._names[own]:
                    if (old := self._found.get(name)) and old.get_shape()[0] <= len(parameter):
                        shape = (len(parameter), *old.get_shape()[1:])
                        self._found[name] = Computed(shape, partial(_with_new_rows, old, len(parameter), new))

    def remarks(self) -> Iterator[str]:
        """Where the files and the model differ."""
        if lost := [name for name in self.unused if name not in self.carried]:
            yield f"The model has no place for {_listed(lost)}, so the result lacks that."
        if self.carried:
            yield f"Training does not use {_listed(self.carried)}. A whole model is exported with that unchanged."
        if absent := [
            name for name in self._names if self._found and is_inside(name, self._towers) and not self.stored(name)
        ]:
            yield f"The source lacks {_listed(absent)}, so the result has random values there."
        if self.is_untied:
            yield "The config ties the head to the embeddings, but the source stores another head, which is used."

    def carried_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        return ((name, self._tensors[name][...]) for name in self.carried)

    def stored(self, name: str) -> Any:
        """The parameter or buffer, to be read by slicing. None if the files do not have it."""
        return next((self._found[alias] for alias in self._names.get(name, [name]) if alias in self._found), None)

    def whole(self, name: str) -> torch.Tensor:
        if stored := self.stored(name):
            return stored[...].to(self._device, torch.float32)
        if self._tensors and not (
            MAY_BE_MISSING.search(name) or self._head.match(name) or is_inside(name, self._towers)
        ):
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


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - 4:,} more tensors" if len(names) > 4 else ""
    return ", ".join(name[:120] for name in names[:4]) + more


def write_tensors(tensors: dict[str, torch.Tensor], file: Path) -> None:
    save_file(tensors, file, metadata={"format": "pt"})
    file.chmod(0o644)  # safetensors leaves it readable to its writer alone
