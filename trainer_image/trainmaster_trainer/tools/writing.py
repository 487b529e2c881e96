"""`trainmaster generate` for a model that writes text."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from trainmaster.api.answering import Decoding, Reply
from trainmaster.api.inputs import Data
from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.data.chats.tokenizer import answer_stops
from trainmaster_trainer.data.rows import Row
from trainmaster_trainer.models.chat_template import read_template_file
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.models.families import family_of
from trainmaster_trainer.models.images.processor import ImageProcessor
from trainmaster_trainer.sampling.plain import greedy_settings, model_inputs
from trainmaster_trainer.storage.paths import StoragePath
from trainmaster_trainer.tools.prompting import prompt_tokens

_CHAT_TOKENS, _PLAIN_TOKENS = 512, 128  # a model without a template may never stop
_BATCH_TOKENS = 16_384


def _describe(model: Any, folder: Path, data: Data | None) -> ModelDescription:
    if family_of(model.config).is_encoder:
        raise Failure(Reason.UNSUPPORTED_MODEL, "A BERT fills in masks and writes no text. Load it with transformers.")
    if not (folder / "tokenizer_config.json").exists():
        raise Failure(Reason.MODEL_NOT_FOUND, "This run had no tokenizer, so it cannot read a prompt.")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    has_settings = (folder / "generation_config.json").exists()
    generation = transformers.GenerationConfig.from_pretrained(folder) if has_settings else None
    described = ModelDescription(model.config, tokenizer, generation, 0)
    if data:
        described = replace(
            described, template_options=data.format_options, reads_control_tokens=data.special_tokens == "control"
        )
    if described.family.sees_images:
        described = replace(described, image_processor=ImageProcessor(folder, model.config, {}))
        if (file := folder / "chat_template.json").exists():
            tokenizer.chat_template = read_template_file(StoragePath(str(file), str(file)))
    return described


class Writer:
    def __init__(self, model: Any, folder: Path, row_format: str | None, data: Data | None, decoding: Decoding) -> None:
        self._model, self._described = model, _describe(model, folder, data)
        self.row_format = row_format or ("chat" if self._described.tokenizer.chat_template else "text")
        self._stops = answer_stops(self._described)
        self._most = decoding.max_tokens or (_CHAT_TOKENS if self.row_format == "chat" else _PLAIN_TOKENS)
        self._limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**31
        # The model's own settings for sampling are left out, so that the flags alone say how it is done.
        sampling = {"temperature": decoding.temperature, "top_p": decoding.top_p, "top_k": 0}
        model.generation_config = transformers.GenerationConfig(
            do_sample=bool(decoding.temperature),
            eos_token_id=self._stops,
            pad_token_id=self._stops[0] if self._stops else 0,
            **(sampling if decoding.temperature else {}),
            **greedy_settings(self._described.generation),
        )

    def __call__(self, prompts: Sequence[str | Row]) -> list[Reply]:
        replies, waiting = list[Reply](), list[list[int]]()
        for prompt in prompts:
            with tempfile.TemporaryDirectory(prefix="trainmaster-") as scratch:
                tokens, images = prompt_tokens(self._described, prompt, self.row_format, Path(scratch))
                if not 0 < len(tokens) < self._limit:
                    origin = prompt.origin if isinstance(prompt, Row) else "PROMPT"
                    problem = f"it has {len(tokens)} tokens, and the model takes 1 to {self._limit - 1}"
                    raise Failure(Reason.BAD_DATA, f"{origin}: {problem}.")
                if waiting and (images or not self._fit_together([*waiting, tokens])):
                    replies, waiting = replies + self._answer(waiting), []
                if images:
                    replies += self._answer([tokens], images)
                else:
                    waiting.append(tokens)
        return replies + (self._answer(waiting) if waiting else [])

    def _fit_together(self, prompts: list[list[int]]) -> bool:
        """A long prompt must not shorten the others' answers."""
        width = max(map(len, prompts)) + self._most
        return width <= self._limit and width * len(prompts) <= _BATCH_TOKENS

    def _answer(self, prompts: list[list[int]], images: Any = None) -> list[Reply]:
        width = max(map(len, prompts))
        # A repetition penalty sees padding too, so that is a token which the prompt has anyway.
        inputs = model_inputs(
            torch.tensor([each[:1] * (width - len(each)) + each for each in prompts]), self._model, images
        )
        mask = torch.arange(width) >= torch.tensor([width - len(each) for each in prompts])[:, None]
        output = self._model.generate(
            **inputs,
            attention_mask=mask.long().to(inputs["input_ids"].device),
            max_new_tokens=min(self._most, self._limit - width),
        )
        return [self._reply(written) for written in output[:, width:].tolist()]

    def _reply(self, written: list[int]) -> Reply:
        """Other special tokens, such as those around reasoning or a call, are part of the answer."""
        end = next((place for place, token in enumerate(written) if token in self._stops), None)
        return Reply(self._described.tokenizer.decode(written[:end]).strip(), is_cut=end is None)
