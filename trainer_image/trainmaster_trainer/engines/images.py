"""Brings a micro-batch's images into a Hugging Face model, as the embeddings of their tokens."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from trainmaster.api.spec import Spec
from trainmaster.api.units import amount
from trainmaster_trainer.data.images.layout import BatchImages, lay_out
from trainmaster_trainer.engines.feature_cache import FeatureCache
from trainmaster_trainer.models.anatomy import find_blocks, towers
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.models.families.vision import Vision
from trainmaster_trainer.runtime import liveness

_DECODERS = 4


class ImageInputs:
    def __init__(self, module: Any, model: ModelDescription, spec: Spec) -> None:
        """The tower takes one image at a time, so that an image's features do not depend on its neighbours."""
        family = model.family
        assert model.images and isinstance(family, Vision)
        self._module, self.library, self.family = module, model.images, family
        self._cache_size = amount(spec.training.image_cache), spec.resources.ranks_per_node
        self._cache: FeatureCache | None = None
        self._blocks = find_blocks(module)
        self._decoders = ThreadPoolExecutor(_DECODERS, "images")
        self._pixels = functools.lru_cache(2 * _DECODERS)(
            lambda key: self.library.processor.pixels(self.library.open(key))
        )

    def _tower(self) -> list[torch.Tensor]:
        return [each for name in towers(self._module) for each in self._module.get_submodule(name).parameters()]

    @property
    def has_trainable_tower(self) -> bool:
        """Also by an adapter that `lora.from` has brought, whatever `training.vision` says."""
        return any(each.requires_grad for each in self._tower())

    def keep_features(self) -> None:
        """For a tower that has its weights, and does not change."""
        self._cache = FeatureCache(self._tower(), *self._cache_size)

    def _kept(self, key: int) -> torch.Tensor | None:
        return self._cache.get(key) if self._cache else None

    def load(self, tokens: np.ndarray, paths: Sequence[np.ndarray]) -> BatchImages | None:
        """On the thread that builds batches."""
        if tokens.min() >= 0:
            return None
        images = lay_out(tokens, paths, self.library, self.family)
        found = self._decoders.map(
            lambda key: self._pixels(key) if (kept := self._kept(key)) is None else kept, images.inputs
        )
        return replace(images, inputs=dict(zip(images.inputs, found, strict=True)))

    def _through_the_tower(self, pixels: dict[str, torch.Tensor], like: torch.Tensor) -> torch.Tensor:
        self._module.config.vision_config._attn_implementation = "sdpa"  # the text model's own has spread to it
        moved = self.family.tower_inputs(self._module, pixels, like.device)
        liveness.tick()
        return self.family.image_features(self._module, moved | {"pixel_values": moved["pixel_values"].to(like.dtype)})

    def _features(self, key: int, given: Any, like: torch.Tensor, is_trained: bool) -> torch.Tensor:
        if is_trained:
            return checkpoint(self._through_the_tower, given, like.new_empty(0), use_reentrant=False)
        if (kept := given if torch.is_tensor(given) else self._kept(key)) is not None:
            return kept.to(like.device, non_blocking=True)
        for name in towers(self._module):  # dropout would be kept too
            self._module.get_submodule(name).eval()
        with torch.no_grad():
            features = self._through_the_tower(given, like)
        if self._cache:
            self._cache.put(key, features)
        return features

    @contextlib.contextmanager
    def embedded(
        self, tokens: torch.Tensor, images: BatchImages | None, own: slice = slice(None)
    ) -> Iterator[dict[str, Any]]:
        """The model's arguments, for the `own` part of each row. Its forward pass must run within."""
        embeddings = self._module.get_input_embeddings()(tokens)
        trained = [each for each in self._tower() if each.requires_grad and torch.is_grad_enabled()]
        if trained:  # ranks reduce the same gradients, whether or not they have an image
            embeddings = embeddings + 0 * torch.stack([each.flatten()[0] for each in trained]).sum().to(
                embeddings.dtype
            )
        if images is None:
            yield {"inputs_embeds": embeddings[:, own]}
            return
        every = [self._features(key, given, embeddings, bool(trained)) for key, given in images.inputs.items()]
        first, *later = torch.cat(every, dim=1).index_select(1, images.sources).to(embeddings.dtype)

        def placed(rows: torch.Tensor, among: torch.Tensor) -> torch.Tensor:
            return among.flatten(0, 1).index_copy(0, images.places, rows).view_as(among)[:, own]

        inputs = {"inputs_embeds": placed(first, embeddings)}
        if images.positions is not None:
            inputs["position_ids"] = F.pad(images.positions, (0, tokens.shape[1] - images.positions.shape[2]))[..., own]
        with contextlib.ExitStack() as hooks:
            for block, rows in zip(self._blocks, later, strict=False):
                added = placed(rows, torch.zeros_like(embeddings))
                hooks.enter_context(block.register_forward_hook(lambda _, __, output, added=added: output + added))
            yield inputs

    def token_types(self, tokens: torch.Tensor, images: BatchImages | None) -> dict[str, torch.Tensor]:
        """For padded rows, whose mask the model makes itself."""
        if not (images and self.family.attends_within_images and self.family.token_types):
            return {}
        return {
            self.family.token_types: torch.zeros_like(tokens).flatten().index_fill(0, images.places, 1).view_as(tokens)
        }
