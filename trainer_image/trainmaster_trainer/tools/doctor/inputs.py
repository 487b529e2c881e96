"""The trials' tiny models, adapters and rows. Heads have the published sizes, which decide the kernels."""

import json
import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import peft
import tokenizers
import torch
import transformers

from trainmaster.api.base import Json
from trainmaster.planning.memory import logits_per_chunk
from trainmaster_trainer.tools.doctor import pictures

END, ROWS, LENGTH = 0, 12, 256
WORDS = ["<end>", *(f"w{number}" for number in range(1, 512))]
WINDOW = 48  # shorter than most rows
_EXPERTS, _LARGE_VOCABULARY = 8, 131_101  # which is no multiple of any kernel's block
_SIZES = {
    "vocab_size": len(WORDS),
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.05,
    "tie_word_embeddings": False,
} | {"bos_token_id": END, "eos_token_id": END, "pad_token_id": None}


class Row(NamedTuple):
    prompt: list[int]
    answer: list[int]  # the trainer adds END
    rejected: list[int] | None = None
    image: int | None = None  # the number of the picture that the prompt starts with


def _model(kind: str, **changes: object) -> Any:
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **_SIZES | changes))


def llama() -> Any:
    return _model("llama", head_dim=128)


def large_vocabulary() -> Any:
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 1}
    return _model("llama", vocab_size=_LARGE_VOCABULARY, tie_word_embeddings=True, **sizes)


def gemma3() -> Any:
    return _model("gemma3_text", sliding_window=WINDOW, layer_types=["sliding_attention", "full_attention"])


def gemma3_with_tower() -> Any:
    layers = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
    text = _SIZES | layers | {"vocab_size": len(WORDS) + len(pictures.TOKENS)}
    model = transformers.AutoModelForCausalLM.from_config(pictures.config(text, len(WORDS)))
    model.model.multi_modal_projector.mm_input_projection_weight.normal_(std=0.05)  # it starts as zeros
    return model


def one_sliding_layer() -> Any:
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": 1}
    return _model("mistral", sliding_window=WINDOW, **sizes)


def gemma4() -> Any:
    layers = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
    per_layer = {"vocab_size_per_layer_input": len(WORDS), "hidden_size_per_layer_input": 32}
    model = _model("gemma4_text", global_head_dim=512, **layers, **per_layer)
    for layer in model.model.layers:  # it does not scale its scores, and trained norms make up for that
        layer.self_attn.q_norm.weight.mul_(layer.self_attn.head_dim**-0.5)
    return model


def deepseek() -> Any:
    heads = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "num_key_value_heads": 4}
    return _model("deepseek_v3", q_lora_rank=128, kv_lora_rank=128, first_k_dense_replace=2, **heads)


def experts() -> Any:
    """Rounding must not send a token elsewhere, so its first dimensions spell out its route. The last expert idles."""
    sizes = {"num_experts": _EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "head_dim": 128}
    model = _model("qwen3_moe", norm_topk_prob=True, router_aux_loss_coef=0.0, **sizes)
    routes = model.get_input_embeddings().weight[:, :_EXPERTS]
    routes[:, :-1], routes[:, -1] = 0.05 * torch.rand(len(routes), _EXPERTS - 1).argsort(), -0.3
    for layer in model.model.layers:
        layer.mlp.gate.weight.copy_(torch.eye(*layer.mlp.gate.weight.shape))
        layer.self_attn.o_proj.weight[:_EXPERTS] = layer.mlp.experts.down_proj[:, :_EXPERTS] = 0
    return model


def cancelling_experts() -> Any:
    """The last layer's units cancel in pairs, so its output and its router's gradient come from an adapter alone."""
    model = experts()
    last = model.model.layers[-1].mlp.experts
    last.gate_up_proj[:, 1::2], last.down_proj[..., 1::2] = last.gate_up_proj[:, ::2], -last.down_proj[..., ::2]
    return model


def _adapted(model: Any, **targets: object) -> Any:
    """B is not zero, as in a new adapter, so that A has a gradient too."""
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, task_type="CAUSAL_LM", **targets))
    for name, parameter in adapted.named_parameters():
        if ".lora_B." in name:
            parameter.normal_(std=0.05)
    return adapted


def scorer() -> Any:
    config = transformers.AutoConfig.for_model("llama", **_SIZES, head_dim=128, num_labels=1)
    return transformers.AutoModelForSequenceClassification.from_config(config)


def dora_adapter(model: Any) -> Any:
    return _adapted(model, target_modules="all-linear", use_dora=True)


def linear_adapter(model: Any) -> Any:
    return _adapted(model, target_modules="all-linear")


def expert_adapter(model: Any) -> Any:
    """In the last layer its update is as small as early in a run: added to 16-bit weights, it would be lost."""
    matrices = ["experts.gate_up_proj", "experts.down_proj"]
    adapted = _adapted(model, target_modules=["q_proj"], target_parameters=matrices)
    for layer in model.model.layers:
        wrappers = (each for each in layer.mlp.modules() if hasattr(each, "parameter_name"))
        up = {each.parameter_name: each.lora_B["default"].weight for each in wrappers}
        up["down_proj"][:_EXPERTS] = 0  # the routes
    up["gate_up_proj"].zero_()
    up["down_proj"].mul_(0.002)
    return adapted


def answers(seed: int = 0) -> list[Row]:
    rolls, rows, prompt = random.Random(seed), [], list[int]()
    for _ in range(ROWS):
        own, answer = (rolls.choices(range(1, len(WORDS)), k=rolls.randint(3, LENGTH // 2 - 1)) for _ in range(2))
        prompt = [*prompt[: rolls.randint(0, len(prompt))], *own][: LENGTH // 2]  # so that the rows form trees
        rows.append(Row(prompt, answer))
    return rows


def pairs() -> list[Row]:
    return [row._replace(rejected=other.answer) for row, other in zip(answers(), answers(1), strict=True)]


def with_pictures() -> list[Row]:
    """Three pictures, each with several questions, and rows without one."""
    return [
        Row(row.prompt[: LENGTH // 4], row.answer, image=number % 4 or None) for number, row in enumerate(answers())
    ]


def copies_for_several_chunks() -> int:
    logits = _LARGE_VOCABULARY * sum(len(row.answer) + 1 for row in answers())
    return math.ceil(1.1 * logits_per_chunk(compiled=True) / logits)


def document(length: int) -> list[Row]:
    """With its END, it fills one sequence of that length."""
    return [Row([], random.Random(0).choices(range(1, len(WORDS)), k=length))]


def is_good(row: Row) -> bool:
    return row.answer[0] % 2 == 0


def _as_json(row: Row, task: str) -> Json:
    prompt, answer, rejected = (" ".join(WORDS[token] for token in tokens or ()) for tokens in row[:3])
    if task == "embed":
        return {"anchor": prompt, "positive": answer}
    if task == "kto":
        return {"prompt": prompt, "completion": f" {answer}", "label": is_good(row)}
    if rejected:
        return {"prompt": prompt, "chosen": f" {answer}", "rejected": f" {rejected}"}
    if row.image:
        return {"prompt": f"<image> {prompt}", "completion": f" {answer}", "image": pictures.url(row.image)}
    return {"prompt": prompt, "completion": f" {answer}"} if prompt else {"text": answer}


def write_rows(file: Path, rows: list[Row], task: str = "") -> list[Json]:
    """Returns it as a spec's list of sources."""
    file.write_text("".join(json.dumps(_as_json(row, task)) + "\n" for row in rows))
    return [{"source": str(file)}]


def write_tokenizer(folder: Path, special: dict[str, str] | None = None) -> None:
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token=WORDS[END]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=WORDS[END], extra_special_tokens=special or {}
    ).save_pretrained(folder)


@dataclass(frozen=True)
class Inputs:
    model: Callable[[], Any] = llama
    adapter: Callable[[Any], Any] | None = None
    rows: Callable[[], list[Row]] = answers
    copies: int = 1  # of the rows. They leave the mean as it is, so the reference needs only one
    columns_for: str = ""  # embed or kto

    @torch.no_grad()
    def write(self, folder: Path) -> Json:
        """Returns the part of a spec that takes all the rows in each step."""
        torch.manual_seed(0)
        model, rows = self.model(), self.rows() * self.copies
        for parameter in model.parameters():  # exact in every format, so that an export differs only where it learned
            parameter.copy_(parameter.bfloat16().half())
        model.save_pretrained(folder / "model")
        has_images = any(row.image for row in rows)
        write_tokenizer(folder / "model", pictures.TOKENS if has_images else None)
        if has_images:
            pictures.write_processor(folder / "model")
        if self.adapter:
            self.adapter(model).save_pretrained(folder / "adapter", save_embedding_layers=False)
        return {
            "model": {"source": str(folder / "model")},
            "data": {"train": write_rows(folder / "rows.jsonl", rows, self.columns_for)},
            "training": {"globalBatchSize": len(rows), "sequenceLength": LENGTH},
        } | ({"lora": {"from": str(folder / "adapter")}} if self.adapter else {})
