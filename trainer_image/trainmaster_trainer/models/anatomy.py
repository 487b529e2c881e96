"""Finds the parts of any Hugging Face model: its blocks, linear layers, experts and token tables."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from trainmaster_trainer.models.families import family_of


def is_inside(name: str, modules: Iterable[str]) -> bool:
    return f"{name}.".startswith(tuple(f"{module}." for module in modules))


def towers(model: Any) -> list[str]:
    return family_of(model.config).towers(model)


def text_modules(model: Any) -> dict[str, Any]:
    others = towers(model)
    return {name: module for name, module in model.named_modules() if not is_inside(name, others)}


def find_blocks(model: Any) -> list[torch.nn.Module]:
    """The members of the outermost lists of modules, which is where every architecture keeps its layers."""
    lists: dict[str, torch.nn.ModuleList] = {}
    for name, module in text_modules(model).items():
        if isinstance(module, torch.nn.ModuleList) and not is_inside(name, lists):
            lists[name] = module
    return [block for blocks in lists.values() for block in blocks if any(block.children())]


def linear_layers(model: Any, in_towers: bool = False) -> dict[str, Any]:
    """Those that another layer can stand in for: not the head, nor a router that also chooses."""
    head, uncalled = model.get_output_embeddings(), family_of(model.config).reads_weights_of
    return {
        name: module
        for name, module in (dict(model.named_modules()) if in_towers else text_modules(model)).items()
        if isinstance(module, torch.nn.Linear | Conv1D)
        and module is not head
        and "Router" not in type(module).__name__
        and name.rpartition(".")[2] not in uncalled
    }


def is_experts(module: Any) -> bool:
    """Such a module holds all experts of a layer, and is called with the tokens and the experts chosen for them."""
    return hasattr(module, "is_concatenated")


def expert_modules(model: Any) -> dict[str, Any]:
    return {name: module for name, module in text_modules(model).items() if is_experts(module)}


def expert_matrices(model: Any) -> dict[str, torch.nn.Parameter]:
    found = (each for name, module in expert_modules(model).items() for each in module.named_parameters(name))
    return {name: parameter for name, parameter in found if parameter.ndim == 3}


def token_tables(model: Any) -> list[str]:
    """The modules that have a row for each token."""
    size, head = model.get_input_embeddings().num_embeddings, model.get_output_embeddings()
    modules = text_modules(model).items()
    return [name for name, module in modules if module is head or getattr(module, "num_embeddings", 0) == size]


def text_only_naming(model: Any) -> Callable[[str], str]:
    """A multimodal model's names as its text-only class has them, in which some checkpoints and adapters are."""
    if not towers(model) or family_of(model.config).is_encoder:
        return lambda name: name
    names = {module: name for name, module in model.named_modules()}
    decoder, head = names[model.get_decoder()], names.get(model.get_output_embeddings(), "lm_head")
    return lambda name: name.replace(f"{decoder}.", "model.", 1).replace(f"{head}.", "lm_head.", 1)
