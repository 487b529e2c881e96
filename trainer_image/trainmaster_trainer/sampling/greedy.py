"""Greedy answers, with a key-value cache."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers

from trainmaster.api.base import Json
from trainmaster_trainer.runtime import liveness

_SHAPE_GREEDY_ANSWERS = (
    *("repetition_penalty", "no_repeat_ngram_size", "min_new_tokens"),
    *("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias"),
)


def greedy_settings(generation: Any) -> Json:
    """Those of a model's own generation settings that hold without sampling too. Its export has them."""
    return {name: value for name in _SHAPE_GREEDY_ANSWERS if (value := getattr(generation, name, None))}


class _Watch(transformers.StoppingCriteria):
    def __init__(self, give_up: Callable[[], bool]) -> None:
        self._give_up = give_up

    def __call__(self, input_ids: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        liveness.tick()
        return torch.full((len(input_ids),), self._give_up(), device=input_ids.device)


@torch.no_grad()
def greedy_answers(
    module: Any,
    prompts: Sequence[list[int]],
    most: int,
    stops: list[int],
    settings: Json,
    in_step: bool,
    give_up: Callable[[], bool],
) -> list[list[int]]:
    """Without their stop tokens. `in_step`: all ranks call it together, and none stops before the last."""
    width = max(map(len, prompts))
    # A repetition penalty sees padding too, so that is a token which the prompt has anyway.
    tokens = torch.tensor([prompt[:1] * (width - len(prompt)) + prompt for prompt in prompts])
    mask = torch.arange(width) >= torch.tensor([width - len(prompt) for prompt in prompts])[:, None]
    module.generation_config = transformers.GenerationConfig(
        max_new_tokens=most,
        do_sample=False,
        use_cache=True,
        eos_token_id=stops,
        pad_token_id=stops[0],
        disable_compile=True,
        **settings,
    )
    device = module.get_input_embeddings().weight.device
    inputs = {"input_ids": tokens.to(device), "attention_mask": mask.long().to(device)}
    written = module.generate(**inputs, stopping_criteria=[_Watch(give_up)], synced_gpus=in_step)[:, width:].tolist()
    return [row[: next((place for place, token in enumerate(row) if token in stops), None)] for row in written]
