"""A tiny model with its rows, and their loss and gradients by plain transformers in fp32 on the CPU."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

import tokenizers
import torch
import transformers

ROWS, LENGTH = 12, 256
_WORDS = [f"w{number}" for number in range(1, 512)]


@dataclass(frozen=True)
class Reference:
    folder: Path  # with model/ and rows.jsonl
    weights: dict[str, torch.Tensor]
    loss: float
    gradients: dict[str, torch.Tensor]


def build_reference(folder: Path) -> Reference:
    vocabulary = {word: number for number, word in enumerate(["<end>", *_WORDS])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<end>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>").save_pretrained(folder / "model")
    # Heads of 64 with grouped keys take the same kernels as a full-size model's.
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(vocabulary), num_hidden_layers=2, bos_token_id=0, eos_token_id=0, initializer_range=0.05, **sizes
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    model.save_pretrained(folder / "model")

    rolls, total, count = random.Random(0), torch.zeros(()), 0
    prompt: list[str] = []
    with (folder / "rows.jsonl").open("w") as rows:
        for _ in range(ROWS):
            own, answer = (rolls.choices(_WORDS, k=rolls.randint(3, LENGTH // 2 - 1)) for _ in range(2))
            prompt = [*prompt[: rolls.randint(0, len(prompt))], *own][: LENGTH // 2]  # so that the rows form trees
            print(json.dumps({"prompt": " ".join(prompt), "completion": f" {' '.join(answer)}"}), file=rows)
            tokens = torch.tensor([vocabulary[word] for word in (*prompt, *answer, "<end>")])
            logits = model(tokens[None]).logits[0, len(prompt) - 1 : -1]
            total = total + torch.nn.functional.cross_entropy(logits, tokens[len(prompt) :], reduction="sum")
            count += len(logits)
    (total / count).backward()
    parameters = dict(model.named_parameters())
    weights = {name: parameter.detach() for name, parameter in parameters.items()}
    return Reference(folder, weights, total.item() / count, {name: each.grad for name, each in parameters.items()})
