"""Answers through transformers' own `generate`, for a model that cannot use our cache. The draws are the same."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers

from trainmaster.api.base import Json
from trainmaster_trainer.engines.images import ImageInputs
from trainmaster_trainer.models.families import family_of
from trainmaster_trainer.models.images.library import ImageLibrary
from trainmaster_trainer.runtime import liveness
from trainmaster_trainer.sampling.base import Answer, GiveUp, Request
from trainmaster_trainer.sampling.choosing import choose

_SHAPE_GREEDY_ANSWERS = (
    *("repetition_penalty", "no_repeat_ngram_size", "min_new_tokens"),
    *("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias"),
)


def greedy_settings(generation: Any) -> Json:
    """Those of a model's own generation settings that hold without sampling too. Its export has them."""
    return {name: value for name in _SHAPE_GREEDY_ANSWERS if (value := getattr(generation, name, None))}


class _Watch(transformers.StoppingCriteria):
    def __init__(self, give_up: GiveUp) -> None:
        self._give_up = give_up

    def __call__(self, input_ids: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        liveness.tick()
        return torch.full((len(input_ids),), self._give_up(), device=input_ids.device)


class _Chooser(transformers.LogitsProcessor):
    """Leaves `generate` only the token that we draw."""

    def __init__(self, temperature: float, seeds: torch.Tensor) -> None:
        self._temperature, self._seeds, self.found = temperature, seeds, list[torch.Tensor]()

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        tokens, *rest = choose(scores, self._temperature, self._seeds, self._seeds.new_full((), len(self.found)))
        self.found.append(torch.stack(rest))
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens[:, None], 0.0)


def model_inputs(tokens: torch.Tensor, module: Any, library: ImageLibrary | None) -> dict[str, torch.Tensor]:
    """As the model's own processor would give them."""
    table, inputs = module.get_input_embeddings().weight, {"input_ids": tokens}
    if library and (keys := library.keys_in(tokens.flatten())):
        inputs = library.processor.pixels(*map(library.open, keys))
        inputs["pixel_values"] = inputs["pixel_values"].to(table.dtype)
        inputs["input_ids"] = tokens.masked_fill(tokens < 0, library.processor.token_id)
        if name := getattr(family_of(module.config), "token_types", None):
            inputs[name] = (tokens < 0).long()
    return {name: value.to(table.device) for name, value in inputs.items()}


def plain_answers(
    module: Any,
    requests: Sequence[Request],
    temperature: float,
    stops: list[int],
    settings: Json,
    in_step: bool,
    give_up: GiveUp,
    images: ImageInputs | None = None,
) -> list[list[Answer]]:
    """The requests have one limit. `in_step`: all ranks call it together, and none stops before the last."""
    prompts = [each.prompt for each in requests for _ in each.seeds]
    width, device = max(map(len, prompts)), module.get_input_embeddings().weight.device
    # A repetition penalty sees padding too, so that is a token which the prompt has anyway.
    tokens = torch.tensor(
        [[next(each for each in prompt if each >= 0)] * (width - len(prompt)) + prompt for prompt in prompts]
    )
    mask = torch.arange(width) >= torch.tensor([width - len(prompt) for prompt in prompts])[:, None]
    module.generation_config = transformers.GenerationConfig(
        max_new_tokens=requests[0].most_tokens,
        do_sample=False,
        use_cache=True,
        eos_token_id=stops,
        pad_token_id=stops[0],
        disable_compile=True,
        **settings,
    )
    chooser = _Chooser(temperature, torch.tensor([seed for each in requests for seed in each.seeds], device=device))
    written = module.generate(
        **model_inputs(tokens, module, images.library if images else None),
        attention_mask=mask.long().to(device),
        logits_processor=[chooser],
        stopping_criteria=[_Watch(give_up)],
        synced_gpus=in_step,
    )[:, width:].tolist()
    # The null GPU computes nothing, so ranks in step read there that all have finished before the first token.
    steps = chooser.found or [torch.zeros(2, len(prompts))]
    found: np.ndarray = torch.stack(steps, dim=2).transpose(0, 1).cpu().numpy()
    answers = (Answer.of(row, *own[:, : len(row)], stops) for row, own in zip(written, found, strict=True))  # type: ignore[call-arg]
    return [[next(answers) for _ in each.seeds] for each in requests]
