"""`trainmaster generate` for a model that writes no text: classes with their probabilities, a number, or a vector."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from trainmaster.api.spec import Spec
from trainmaster_trainer.data.chats.tokenizer import ChatTokenizer
from trainmaster_trainer.data.examples import ANCHOR, POSITIVE
from trainmaster_trainer.data.formats import Completion, Style, read_row, tell_format
from trainmaster_trainer.data.rows import Columns, Row
from trainmaster_trainer.data.store import Tokenized
from trainmaster_trainer.models.description import ModelDescription, position_limit
from trainmaster_trainer.models.files import ModelFiles
from trainmaster_trainer.models.pooling import Pooling
from trainmaster_trainer.output.record import RunRecord
from trainmaster_trainer.tasks.classification import texts_of
from trainmaster_trainer.tasks.embedding import TextTokenizer
from trainmaster_trainer.tasks.reward import scored_tokens
from trainmaster_trainer.tools.prompting import read_prompt_row
from trainmaster_trainer.tools.trained_model import load_base, load_model

_MOST_CLASSES = 20


def _embedding(model: Any, described: ModelDescription, row: Row) -> str:
    """Of a query, unless the row names it as a document."""
    assert described.pooling
    column = next((each for each in ("anchor", "positive") if row.has(each)), "text")
    texts, role = TextTokenizer(described), POSITIVE if column == "positive" else ANCHOR
    (tokens,) = texts.tokens([row.text(column)], role == ANCHOR, described.pooling.most_tokens)
    if not tokens:
        raise row.error("it has no token.")
    hidden = model(torch.tensor([tokens], device=model.device)).last_hidden_state[0]
    vector = described.pooling(hidden, [(np.arange(len(tokens)), texts.example(np.array(tokens), role).label_place)])
    return json.dumps([float(f"{each:.7g}") for each in vector[0].tolist()])


def _reward(model: Any, described: ModelDescription, row: Row, is_chat: bool) -> str:
    side = read_row(row, tell_format(row), Style(bool(described.tokenizer.chat_template), is_chat))
    if not side or isinstance(side, Tokenized) or (is_chat and isinstance(side, Completion)):
        raise row.error('give a prompt and its answer as JSON, as in {"prompt": "...", "completion": "..."}.')
    tokens = scored_tokens(described, ChatTokenizer(described), row, side, described.sequence_length)
    if len(tokens) > described.sequence_length:
        raise row.error(f"it has over {described.sequence_length} tokens, which is all that the model takes.")
    return f"{float(model(torch.tensor([tokens], device=model.device)).logits[0, 0]):.6g}"


def _classes(logits: torch.Tensor, labels: list[str], problem: str | None) -> str:
    """The answer, and then a line for each of the likeliest classes."""
    if problem == "regression":
        return f"{float(logits[0]):.6g}"
    chances = logits.sigmoid() if problem == "multiLabel" else logits.softmax(dim=0)
    ranked = sorted(zip(labels, chances.tolist(), strict=True), key=lambda each: -each[1])
    said = [name for name, chance in ranked if chance > 0.5] if problem == "multiLabel" else [ranked[0][0]]
    return "\n".join(
        [", ".join(said), *(f"{name}: {chance:.4f}" for name, chance in ranked[: max(_MOST_CLASSES, len(said))])]
    )


class Predictor:
    def __init__(self, spec: Spec, run: RunRecord, volumes: dict[str, str], folder: Path) -> None:
        pooling = Pooling.read(ModelFiles("OUTPUT", str(folder), {})) if spec.kind.embeds else None
        labels = [] if pooling else json.loads((folder / "labels.json").read_text())
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        if (folder / "config.json").exists():
            model = load_model(folder, "AutoModel" if pooling else "AutoModelForSequenceClassification")
        else:
            model = load_base(spec, run, volumes, folder, len(labels), pooling)
            model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
        self._spec, self._run, self._labels, self._model = spec, run, labels, model
        self._described = replace(
            ModelDescription(model.config, tokenizer, None, position_limit(model.config.get_text_config())),
            pooling=pooling,
            template_options=spec.data.format_options,
            reads_control_tokens=spec.data.special_tokens == "control",
        )

    @torch.no_grad()
    def __call__(self, prompt: str | Row) -> str:
        spec, model, described, from_rows = self._spec, self._model, self._described, self._run.from_rows
        row = (
            prompt
            if isinstance(prompt, Row)
            else read_prompt_row(prompt) or Row({"text": prompt}, "PROMPT", Columns({}))
        )
        if described.pooling:
            return _embedding(model, described, row)
        if not spec.kind.has_classes:
            return _reward(model, described, row, "chat" in self._run.formats)
        most = spec.training.sequence_length or described.sequence_length
        inputs = described.tokenizer(*texts_of(row), truncation=True, max_length=most, return_tensors="pt")
        logits = model(**inputs.to(model.device)).logits[0].float()
        return _classes(logits, self._labels, from_rows.problem_type if from_rows else None)
