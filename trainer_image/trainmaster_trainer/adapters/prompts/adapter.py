"""Prompt learning's virtual tokens, as an adapter."""

import functools
import itertools
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch

from trainmaster.api.prompts import PromptLearning
from trainmaster.api.reasons import Failure, Reason
from trainmaster.planning.templates import Template
from trainmaster_trainer.adapters.base import PROMPTS, Tensors
from trainmaster_trainer.adapters.prompts.encoders import VirtualPrompts
from trainmaster_trainer.adapters.prompts.table import SAMPLE_LENGTH, Base, PromptTable
from trainmaster_trainer.data.tokenizing import encode
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.models.files import ModelFiles
from trainmaster_trainer.models.renaming import missing_weight
from trainmaster_trainer.models.weights import InitialWeights, write_tensors
from trainmaster_trainer.runtime.seeds import derive_seed
from trainmaster_trainer.storage.paths import StoragePath

_RESTORE_FROM = "spec.promptLearning.restoreFrom"


class PromptAdapter:
    quantized: Container[str] = ()
    needs_text_settings = False

    def __init__(
        self,
        settings: PromptLearning,
        seed: int,
        model: ModelDescription,
        base: ModelFiles,
        earlier: StoragePath | None,
    ) -> None:
        self._settings, self._seed, self._model = settings, seed, model
        self._base = Base(name=base.public_name, revision=base.revision, samples={})
        self._earlier = PromptTable.read(earlier) if earlier else None
        self._tasks = dict(self._earlier.tasks if self._earlier else {})
        for task in settings.tasks:
            if self._tasks.setdefault(task.name, task) is not task:
                raise Failure(
                    Reason.INVALID_SPEC,
                    f"{_RESTORE_FROM}: it already has task {task.name}, which stays frozen. Rename the new one.",
                )
        templates = map(Template.of, self._tasks.values())
        self._leading = [each for each in templates if len(each.leading_tokens) == each.task.virtual_tokens]
        self.folders: tuple[str, ...] = ("adapter", "model") if self._leading else ("model",)
        skeleton = model.skeleton()
        self._embedding = skeleton.get_input_embeddings()
        self._embedding_name = next(
            name for name, value in skeleton.named_parameters() if value is self._embedding.weight
        )
        self._matrices = [name for name, value in skeleton.named_parameters() if value.ndim == 2]

    def _prompts(self) -> Any:
        return VirtualPrompts(self._settings, self._embedding.weight.shape[1], self._model.text_config.vocab_size)

    def check_base(self, weights: InitialWeights, warn: Callable[[str], None]) -> None:
        stored = {name: tensor for name in self._matrices if (tensor := weights.stored(name))}
        if self._embedding_name not in stored:
            raise missing_weight(self._embedding_name)
        names = list(stored)
        for name in (names[0], names[len(names) // 2], names[-2], names[-1]):
            self._base.samples[name] = stored[name][0][:SAMPLE_LENGTH].float().tolist()
        if self._earlier and not self._earlier.base.matches(lambda name: stored[name][0] if name in stored else None):
            raise self._earlier.wrong_base(_RESTORE_FROM)

    def attach(self, model: Any) -> None:
        with torch.device("meta"):
            model.add_module(PROMPTS, self._prompts())

    def first_value(self, name: str, shape: torch.Size, weights: InitialWeights) -> torch.Tensor:
        value = self._drawn[name.removeprefix(f"{PROMPTS}.")]
        if self._settings.method == "p-tuning":
            return value
        text, rows = self._settings.tasks[int(name.split(".")[2])].init_text, weights.stored(self._embedding_name)
        scale = getattr(self._embedding, "scalar_embed_scale", 1.0)  # as Gemma's lookup applies it
        if not text:
            return value * rows[:1024].float().std() * scale
        tokens = itertools.cycle(encode(self._model.tokenizer, [text])[0] or [self._model.tokenizer.eos_token_id])
        return torch.stack([rows[token].float() for token in itertools.islice(tokens, len(value))]) * scale

    @functools.cached_property
    def _drawn(self) -> Tensors:
        torch.manual_seed(derive_seed(self._seed, "weights", PROMPTS))
        return self._prompts().state_dict()

    def merged(self, tensors: Tensors) -> Tensors:
        return {name: tensor for name, tensor in tensors.items() if not name.startswith(PROMPTS)}

    @torch.no_grad()
    def write(self, name: str, folder: Path, trained: Tensors) -> None:
        prompts = self._prompts()
        prompts.load_state_dict({key.removeprefix(f"{PROMPTS}."): value for key, value in trained.items()})
        vectors = dict(self._earlier.vectors if self._earlier else {})
        vectors |= {task.name: each() for task, each in zip(self._settings.tasks, prompts.tasks.values(), strict=True)}
        if name == "model":
            PromptTable(self._base, self._model.length_limit, self._tasks, vectors).write(folder)
            self._model.tokenizer.save_pretrained(folder)
            return
        for template in self._leading:
            own = folder / quote(template.task.name, safe="").replace(".", "%2E")
            self._write_for_peft(own, vectors[template.task.name][template.leading_tokens])

    def _write_for_peft(self, folder: Path, vectors: torch.Tensor) -> None:
        import peft

        peft.PromptTuningConfig(
            task_type="CAUSAL_LM",
            num_virtual_tokens=len(vectors),
            token_dim=vectors.shape[1],
            num_transformer_submodules=1,
            base_model_name_or_path=self._base.name,
            revision=self._base.revision,
            inference_mode=True,
        ).save_pretrained(str(folder))
        write_tensors({"prompt_embeddings": vectors}, folder / "adapter_model.safetensors")
