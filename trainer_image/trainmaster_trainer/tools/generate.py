"""`trainmaster generate`."""

import contextlib
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from trainmaster.api.inputs import Data
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.spec import Spec
from trainmaster_trainer.adapters.choice import adapter_for
from trainmaster_trainer.adapters.prompts.model import PromptedModel
from trainmaster_trainer.data.chats.conversations import as_turns
from trainmaster_trainer.data.chats.tokenizer import ChatTokenizer
from trainmaster_trainer.data.formats import Style, prompt_of, read_chat, shapes_of
from trainmaster_trainer.data.rows import Columns, Row
from trainmaster_trainer.data.tokenizing import encode, opening_tokens
from trainmaster_trainer.engines.base import COMPUTE_DTYPES
from trainmaster_trainer.models.description import ModelDescription, describe_model, position_limit
from trainmaster_trainer.models.families import family_of
from trainmaster_trainer.models.files import ModelFiles
from trainmaster_trainer.models.weights import InitialWeights
from trainmaster_trainer.output.record import RunRecord, find_run
from trainmaster_trainer.output.replacing import read_export
from trainmaster_trainer.run.identity import find_model
from trainmaster_trainer.runtime.backends import use_safe_kernels
from trainmaster_trainer.sampling.loading import load_for_inference
from trainmaster_trainer.storage.locations import locate
from trainmaster_trainer.tasks.classification import texts_of


def generate(location: str, prompt: str, task: str | None, max_tokens: int, volumes: dict[str, str]) -> str:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    use_safe_kernels()
    root = locate(location.rstrip("/"), volumes)
    if root.name in ("model", "adapter") and not (root / "run.json").exists():
        root = root.parent
    run = find_run(root)
    committed = {name: record for name in ("model", "adapter") if (record := read_export(root / name))}
    given = locate(location.rstrip("/"), volumes)
    if not (run and committed) and (given / "config.json").exists():
        return _answer(_load(given.fetch()), given.fetch(), prompt, None, None, max_tokens)
    if not run or not committed:
        raise Failure(
            Reason.MODEL_NOT_FOUND,
            f"{root.location} holds no finished run. Name a job's output.location, or a model's folder.",
        )
    spec, newest = Spec.model_validate(run.spec), max(committed, key=lambda name: committed[name]["step"])
    if spec.prompt_learning:
        if not (row := read_prompt_row(prompt)):
            raise Failure(
                Reason.BAD_DATA, 'PROMPT: give the fields of the template as JSON, as in {"sentence": "..."}.'
            )
        prompted = PromptedModel((root / "model").fetch(), load_base(spec, run, volumes))
        return prompted.generate(row.values, task, max_tokens)
    if task:
        raise Failure(Reason.INVALID_SPEC, "--task: only a prompt-learning run has tasks. Leave it out.")
    folder = (root / newest).fetch()
    if spec.kind.classifies:
        return _classify(spec, run, volumes, folder, prompt)
    model = _load(folder) if newest == "model" else load_base(spec, run, volumes, folder)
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
    tokens = _prompt_tokens(described, prompt, row_format or ("chat" if tokenizer.chat_template else "text"))
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or len(tokens) + max_tokens
    if not 0 < len(tokens) < limit:
        raise Failure(Reason.BAD_DATA, f"PROMPT: it has {len(tokens)} tokens, and the model takes 1 to {limit - 1}.")
    inputs = torch.tensor([tokens], device=model.device)
    output = model.generate(
        input_ids=inputs,
        attention_mask=torch.ones_like(inputs),
        max_new_tokens=min(max_tokens, limit - len(tokens)),
        do_sample=False,
        eos_token_id=described.stop_tokens,
    )
    written = output[0, len(tokens) :].tolist()
    # Other special tokens, such as those around reasoning or a call, are part of the answer.
    return tokenizer.decode(written[:-1] if written[-1] in described.stop_tokens else written).strip()


@torch.no_grad()
def _classify(spec: Spec, run: RunRecord, volumes: dict[str, str], folder: Path, prompt: str) -> str:
    labels, kind = json.loads((folder / "labels.json").read_text()), "AutoModelForSequenceClassification"
    if (folder / "config.json").exists():
        model = _load(folder, kind)
    else:
        model = load_base(spec, run, volumes, folder, len(labels))
    row = read_prompt_row(prompt) or Row({"text": prompt}, "PROMPT", Columns({}))
    length = spec.training.sequence_length or position_limit(model.config.get_text_config())
    limit = {"truncation": True, "max_length": length}
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(*texts_of(row), **limit, return_tensors="pt")
    return labels[model(**inputs.to(model.device)).logits[0].argmax()]


def _load(folder: Any, kind: str | None = None) -> Any:
    on_gpu = torch.cuda.is_available()
    auto = getattr(transformers, kind or family_of(transformers.AutoConfig.from_pretrained(folder)).auto_class)
    return auto.from_pretrained(folder, dtype="auto" if on_gpu else torch.float32).to("cuda" if on_gpu else "cpu")


def load_base(
    spec: Spec, run: RunRecord, volumes: dict[str, str], adapter_folder: Path | None = None, labels: int = 0
) -> Any:
    """As it was trained on: quantized if it was, and with any added tokens."""
    files = find_model(spec, volumes, run.pins)
    if files is None or not spec.model.pretrained:
        raise Failure(
            Reason.MODEL_NOT_FOUND, "The frozen model had random weights, which are stored nowhere. Set lora.merge."
        )
    tokenizer = replace(files, location=spec.model.tokenizer, revision=None) if spec.model.tokenizer else files
    described = describe_model(spec, files.fetch_description(), tokenizer if spec.model.add_tokens else None)
    if labels:
        described.config.num_labels = labels
        described = replace(described, has_new_head=True)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype = COMPUTE_DTYPES[run.plan["precision"]] if device.type == "cuda" else torch.float32
    weights = InitialWeights(described, files.fetch_weights(), 0, device)
    trained = ModelFiles("OUTPUT", str(adapter_folder), {})
    adapter = adapter_for(spec, described, files, None, trained) if adapter_folder else None
    return load_for_inference(described, weights, adapter, dtype, device)


def read_prompt_row(prompt: str) -> Row | None:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(values := json.loads(prompt), dict):
            return Row(values, "PROMPT", Columns({}))
    return None


def _prompt_tokens(model: ModelDescription, prompt: str, row_format: Any) -> list[int]:
    row, tokenizer = read_prompt_row(prompt), model.tokenizer
    if row_format == "chat":
        if row and row.has("prompt"):
            row = replace(row, values=row.values | {"messages": as_turns(row.nested("prompt"), "user")})
        if not (row and any(row.has(*columns) for columns in shapes_of("chat"))):
            row = Row({"messages": as_turns(prompt, "user")}, "PROMPT", Columns({}))
        if not (chat := read_chat(row, Style())).messages:
            raise row.error("it has no message.")
        return ChatTokenizer(model).prompt(row, chat)
    if row_format == "alpaca":
        prompt = prompt_of(row or Row({"instruction": prompt}, "PROMPT", Columns({})), "alpaca", Style())
    elif row and (row_format == "squad" or (row_format == "prompt-completion" and row.has("prompt"))):
        prompt = prompt_of(row, row_format, Style())
    opening, (tokens,) = opening_tokens(tokenizer), encode(tokenizer, [prompt])
    return tokens if tokens[:1] == opening else opening + tokens
