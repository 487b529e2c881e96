"""Tries the fast paths on a few tokens before trusting them.

They assume things about a model that hold for most, and a model for which they fail would silently train wrongly.
"""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.data.batches import collate, collate_forest
from trainmaster_trainer.data.examples import IGNORED, Example
from trainmaster_trainer.engines.context import ContextGroup
from trainmaster_trainer.engines.fsdp2.outputs import Outputs, Root
from trainmaster_trainer.models.anatomy import text_modules
from trainmaster_trainer.models.packing import obstacle_to_packing
from trainmaster_trainer.runtime.world import World

OF_A_MODEL = (TypeError, ValueError, AttributeError, LookupError, NotImplementedError)  # and not of a GPU


@contextlib.contextmanager
def with_small_windows(model: Any, length: int) -> Iterator[None]:
    """So that a few tokens reach past them. Some models apply a window only through a mask, which a pack lacks."""
    owners = (model.config.get_text_config(), *text_modules(model).values())
    found = [
        (each, size) for each in owners if type(size := vars(each).get("sliding_window")) is int and 2 < size < length
    ]
    for owner, _ in found:
        owner.sliding_window = 2
    try:
        yield
    finally:
        for owner, size in found:
            owner.sliding_window = size


def _read(outputs: Outputs) -> torch.Tensor:
    return outputs.pooled() if outputs.root.pools else outputs.logits()


def _rounding(dtype: torch.dtype) -> float:
    return 1e-3 if dtype == torch.float32 else 0.1


def _differ(world: World, one: torch.Tensor, another: torch.Tensor, tolerance: float) -> bool:
    """On any rank."""
    close = one.shape == another.shape and bool((one - another).norm() <= tolerance * another.norm())
    return world.any(not close)[0]


@torch.no_grad()
def choose_fast_paths(root: Root, world: World, dtype: torch.dtype, length: int, want_packing: bool) -> str | None:
    """Leaves the model set up for what works. Returns why packing does not, if it was wanted."""
    config = root.model.config.get_text_config()
    vocabulary, padding = config.vocab_size, getattr(config, "pad_token_id", None)
    first, other, last = np.random.default_rng(0).integers(vocabulary, size=(3, min(length, 6)))
    last[last == padding] = first[0]  # RoBERTa gives that token no position

    def logits(*before: np.ndarray, tokens: np.ndarray = last) -> torch.Tensor:
        root.use_packed_attention(bool(before))
        subject = Example(tokens, tokens, label=0, label_place=0 if root.family.is_encoder else len(tokens) - 1)
        examples = [*(Example(each, np.full_like(each, IGNORED)) for each in before), subject]
        return root(collate([(each,) for each in examples], bool(before)).to(world.device), _read)

    def refusal(problem: str) -> Failure:
        return Failure(Reason.UNSUPPORTED_MODEL, f"spec.model.source: a {config.model_type} model {problem}")

    differ, rounding = partial(_differ, world), _rounding(dtype)
    has_linear_head, root.use_own_head = root.use_own_head, root.pools
    try:
        reference = logits()
    except OF_A_MODEL as error:
        raise refusal(f"cannot be run here ({type(error).__name__}: {str(error)[:300]}).") from error
    if not (root.pools or root.family.is_encoder) and reference.isfinite().all():
        is_earlier = np.arange(len(last)) < (half := len(last) // 2)
        if differ(logits(tokens=np.where(is_earlier, last, other))[:half], reference[:half], rounding):
            raise refusal("lets tokens see those that follow, so it cannot learn to predict them. Use a causal one.")
    root.use_own_head = root.pools or (has_linear_head and root.model.base_model is not root.model)
    if root.use_own_head and differ(logits(), reference, 1e-4 if dtype == torch.float32 else 1e-2):
        root.use_own_head = False

    obstacle = obstacle_to_packing(root.model, length) if want_packing else None
    if want_packing and not obstacle:
        with with_small_windows(root.model, length):
            packed = logits(first)
            if differ(logits(other), packed, rounding / 10):
                obstacle = "one example would see another"
            elif differ(packed, logits(), rounding):
                obstacle = "packed examples would get other logits"
    root.use_packed_attention(want_packing and not obstacle)
    return obstacle


@torch.no_grad()
def obstacle_in_a_forest(root: Root, world: World, dtype: torch.dtype, length: int) -> str | None:
    """For a model that can be packed. A branch must get the logits that its whole example gets."""
    vocabulary, size = root.model.config.get_text_config().vocab_size, min(length, 8)
    first, second = np.random.default_rng(1).integers(vocabulary, size=(2, size))
    second[: size // 2] = first[: size // 2]
    groups = [(Example(tokens, tokens, label=0, label_place=size - 1),) for tokens in (first, second)]
    alone, shared = (root(batch.to(world.device), _read) for batch in (collate(groups, True), collate_forest(groups)))
    return "a branch of a tree would get other logits" if _differ(world, shared, alone, _rounding(dtype)) else None


@torch.no_grad()
def obstacle_to_splitting(
    root: Root, context: ContextGroup, world: World, dtype: torch.dtype, length: int
) -> str | None:
    """For a model that can be packed. Leaves it split over the context group, if its logits stay the same."""
    if not root.use_own_head:
        return "it does more to its logits than our head does"
    tokens = np.random.default_rng(2).integers(root.model.config.get_text_config().vocab_size, size=min(length, 9))
    batch = collate([(Example(tokens, tokens, label=0, label_place=len(tokens) - 1),)], True).to(world.device)
    whole, root.context = root(batch, _read), context
    if _differ(world, root(batch, _read), whole, _rounding(dtype)):
        root.context = None
    return None if root.context else "it mixes tokens outside its attention"
