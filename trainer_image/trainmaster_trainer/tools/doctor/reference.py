"""What a job should compute, by plain transformers, PEFT and torchao in fp32 on the CPU, one row at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peft
import torch
import torch.nn.functional as F
import transformers
from torchao.quantization import to_nf4

from trainmaster.api.base import Json
from trainmaster_trainer.adapters.lora.earlier import stored_name
from trainmaster_trainer.tools.doctor import pictures
from trainmaster_trainer.tools.doctor.inputs import END, Row, is_good

Tensors = dict[str, torch.Tensor]
_PIECE = 512  # tokens of a document


def load(folder: Path | str, task: str | None = None) -> Any:
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    kind = {"reward": "AutoModelForSequenceClassification", "embed": "AutoModel"}.get(
        task or "", "AutoModelForCausalLM"
    )
    return getattr(transformers, kind).from_pretrained(folder, dtype=torch.float32, **plain)


def starting_model(spec: Json) -> Any:
    model, lora = load(spec["model"]["source"], spec.get("task")), spec.get("lora")
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("vision_tower" not in name and "multi_modal_projector" not in name)
    if not lora:
        return model
    for layer in model.model.layers.modules() if lora.get("quantize") else ():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = to_nf4(layer.weight.data, 64, 256).get_original_weight()
    model = peft.PeftModel.from_pretrained(model, lora["from"], is_trainable=True, torch_device="cpu")
    for name, module in model.named_modules():
        if name.rpartition(".")[2] in lora.get("alsoTrain", ()):
            module.requires_grad_()
    return model


def trained(model: Any) -> Tensors:
    """By their names in an export."""
    return {stored_name(name): each for name, each in model.named_parameters() if each.requires_grad}


def logits(model: Any, prompt: list[int], continuation: list[int], image: int | None = None) -> torch.Tensor:
    """Those that predict each token of the continuation."""
    tokens = [*prompt, *continuation[:-1]]
    inputs = pictures.plain_inputs(model, image, tokens) if image else {"input_ids": torch.tensor([tokens])}
    return model(**inputs, logits_to_keep=len(continuation), use_cache=False).logits[0]


def _log_prob(model: Any, prompt: list[int], continuation: list[int], image: int | None = None) -> torch.Tensor:
    return -F.cross_entropy(logits(model, prompt, continuation, image), torch.tensor(continuation), reduction="sum")


def _continuations(model: Any, rows: list[Row]) -> Iterator[tuple[list[int], list[int], int | None]]:
    for row in rows:
        tokens = [*row.answer, END]
        if row.prompt:
            yield row.prompt, tokens, row.image
            continue
        # A document. Through its windows a token sees only so far, and RoPE knows only distances, so it can be cut.
        reach = model.config.sliding_window * model.config.num_hidden_layers
        for start in range(1, len(tokens), _PIECE):
            yield tokens[max(0, start - reach) : start], tokens[start : start + _PIECE], None


def _losses(model: Any, spec: Json, rows: list[Row]) -> Iterator[torch.Tensor]:
    def last_states(*texts: list[int]) -> torch.Tensor:
        return torch.stack([model.base_model(torch.tensor([each])).last_hidden_state[0, -1] for each in texts])

    if spec.get("task") == "embed":
        anchors = F.normalize(last_states(*(row.prompt for row in rows)))
        positives = F.normalize(last_states(*(row.answer for row in rows)))
        yield F.cross_entropy(20 * anchors @ positives.t(), torch.arange(len(rows)))
        return
    if spec.get("task") == "reward":  # END is its padding too, and so is not read
        for row in rows:
            chosen, rejected = model.score(last_states(row.prompt + row.answer, row.prompt + (row.rejected or [])))[
                :, 0
            ]
            yield -F.logsigmoid(chosen - rejected) / len(rows)
        return
    if spec.get("preference", {}).get("loss") == "kto":
        for row in rows:
            own = _log_prob(model, row.prompt, [*row.answer, END]) * (-1 if is_good(row) else 1)
            yield torch.sigmoid(spec["preference"]["beta"] * (own - own.detach())) / len(rows)
        return
    if spec.get("task") == "preference":
        for row in rows:
            lead = _log_prob(model, row.prompt, [*row.answer, END])
            lead = lead - _log_prob(model, row.prompt, [*(row.rejected or ()), END])
            # At the first step, DPO's reference model is the model itself.
            yield -F.logsigmoid(spec["preference"]["beta"] * (lead - lead.detach())) / len(rows)
        return
    parts = list(_continuations(model, rows))
    targets = sum(len(continuation) for _, continuation, _ in parts)
    yield from (-_log_prob(model, *part) / targets for part in parts)


def backward(model: Any, spec: Json, rows: list[Row]) -> float:
    """Leaves a step's gradients on the model, and returns its loss."""
    model.zero_grad()
    total = 0.0
    for loss in _losses(model, spec, rows):
        loss.backward()
        total += loss.item()
    return total


def train(model: Any, spec: Json, rows: list[Row]) -> float:
    """Returns the first step's loss."""
    settings, losses = spec["optimizer"], []
    matrices = [each for each in model.model.layers.parameters() if each.ndim == 2 and settings.get("name") == "muon"]
    others, rate = [each for each in model.parameters() if each not in set(matrices)], settings["learningRate"]
    optimizers: list[Any] = [torch.optim.AdamW(others, rate, settings["betas"], settings["epsilon"], weight_decay=0)]
    optimizers += [torch.optim.Muon(matrices, rate, 0, adjust_lr_fn="match_rms_adamw")] if matrices else []
    for _ in range(spec["training"]["maxSteps"]):
        losses.append(backward(model, spec, rows))
        for optimizer in optimizers:
            optimizer.step()
    return losses[0]


def policy_backward(model: Any, rows: list[tuple[list[int], list[list[int]]]]) -> float:
    """For prompts with two answers each, of which the first is the better. Returns their tokens' mean entropy."""
    count, entropy = sum(len(answer) for _, answers in rows for answer in answers), 0.0
    for prompt, answers in rows:
        for advantage, answer in zip((0.5**0.5, -(0.5**0.5)), answers, strict=True):
            choices = torch.distributions.Categorical(logits=logits(model, prompt, answer))
            (-advantage * choices.log_prob(torch.tensor(answer)).sum() / count).backward()
            entropy += float(choices.entropy().detach().sum()) / count
    return entropy
