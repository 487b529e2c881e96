"""`trainmaster generate`."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from trainmaster.api.inputs import Data
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.spec import Spec
from trainmaster_trainer.adapters.prompts.model import PromptedModel
from trainmaster_trainer.models.chat_template import read_template_file
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.models.families import family_of
from trainmaster_trainer.models.images.processor import ImageProcessor
from trainmaster_trainer.output.checkpoint_files import is_checkpoint
from trainmaster_trainer.runtime.backends import use_safe_kernels
from trainmaster_trainer.sampling.plain import model_inputs
from trainmaster_trainer.storage.locations import locate
from trainmaster_trainer.storage.paths import StoragePath
from trainmaster_trainer.tools.export import export
from trainmaster_trainer.tools.predicting import predict
from trainmaster_trainer.tools.prompting import prompt_tokens, read_prompt_row
from trainmaster_trainer.tools.trained_model import find_result, load_base, load_model


def generate(
    location: str, prompt: str, task: str | None, max_tokens: int, volumes: dict[str, str], step: int | None = None
) -> str:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    use_safe_kernels()
    with tempfile.TemporaryDirectory(prefix="trainmaster-") as scratch:
        if step or is_checkpoint(location):
            export(location, step, scratch, False, volumes)
            location = scratch
        return _from_folder(locate(location.rstrip("/"), volumes), prompt, task, max_tokens, volumes)


def _from_folder(given: StoragePath, prompt: str, task: str | None, max_tokens: int, volumes: dict[str, str]) -> str:
    if not (found := find_result(given)) and (given / "config.json").exists():
        return _answer(load_model(given.fetch()), given.fetch(), prompt, None, None, max_tokens)
    if not found:
        raise Failure(
            Reason.MODEL_NOT_FOUND,
            f"{given.location} holds no finished run. Name a job's output.location or a model's folder, or add --step.",
        )
    run, spec, folder = found[0], Spec.model_validate(found[0].spec), found[1].fetch()
    if spec.prompt_learning:
        if not (row := read_prompt_row(prompt)):
            raise Failure(
                Reason.BAD_DATA, 'PROMPT: give the fields of the template as JSON, as in {"sentence": "..."}.'
            )
        prompted = PromptedModel(
            folder if found[1].name != "adapter" else (found[1].parent / "model").fetch(), load_base(spec, run, volumes)
        )
        return prompted.generate(row.values, task, max_tokens)
    if task:
        raise Failure(Reason.INVALID_SPEC, "--task: only a prompt-learning run has tasks. Leave it out.")
    if spec.kind.pools:
        return predict(spec, run, volumes, folder, prompt)
    model = load_model(folder) if (folder / "config.json").exists() else load_base(spec, run, volumes, folder)
    return _answer(model, folder, prompt, run.formats[0], spec.data, max_tokens)


def _answer(model: Any, folder: Path, prompt: str, row_format: str | None, data: Data | None, max_tokens: int) -> str:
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
    with tempfile.TemporaryDirectory(prefix="trainmaster-") as scratch:
        row_format = row_format or ("chat" if tokenizer.chat_template else "text")
        tokens, images = prompt_tokens(described, prompt, row_format, Path(scratch))
        inputs = model_inputs(torch.tensor([tokens], dtype=torch.int64), model, images)
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or len(tokens) + max_tokens
    if not 0 < len(tokens) < limit:
        raise Failure(Reason.BAD_DATA, f"PROMPT: it has {len(tokens)} tokens, and the model takes 1 to {limit - 1}.")
    output = model.generate(
        **inputs,
        attention_mask=torch.ones_like(inputs["input_ids"]),
        max_new_tokens=min(max_tokens, limit - len(tokens)),
        do_sample=False,
        eos_token_id=described.stop_tokens,
    )
    written = output[0, len(tokens) :].tolist()
    # Other special tokens, such as those around reasoning or a call, are part of the answer.
    return tokenizer.decode(written[:-1] if written[-1] in described.stop_tokens else written).strip()
