"""Whether preference tuning, distillation and classification improve real models. Scored with plain transformers."""

import random
import tempfile
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import torch
import torch.nn.functional as F
import transformers
import typer

from benchmarks.common import print_table, read_rows, train, write_rows
from benchmarks.squad_rows import squad_pairs
from trainmaster.api.base import Json

SMOLLM2, STUDENT, TEACHER = "HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2", "openai-community/gpt2"
BERT = "google-bert/bert-base-uncased"


def _trained(folder: Path, model: str, rows: list[Json], steps: int, rate: float, length: int, **spec: Any) -> Path:
    folder.mkdir()
    common = {
        "model": {"source": f"hf://{model}"},
        "data": {"train": [{"source": write_rows(folder / "rows.jsonl", rows)}]},
        "training": {"maxSteps": steps, "globalBatchSize": 8, "sequenceLength": length},
        "optimizer": {"learningRate": rate},
        "checkpoints": {"enabled": False},
    }
    train(folder, common | spec)
    return folder / "output/model"


def _causal(name: str | Path) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def preference(data: Path, folder: Path) -> Json:
    def short(name: str) -> list[Json]:
        return squad_pairs([row for row in read_rows(data / name) if len(row["context"]) < 700])

    def share_right(model: Any) -> str:
        right = 0
        for pair in held_out:
            prompt = tokenizer(pair["prompt"], return_tensors="pt").input_ids
            cache, scores = model.base_model(prompt[:, :-1]).past_key_values, []
            for side in ("chosen", "rejected"):
                answer = torch.tensor([*tokenizer(pair[side]).input_ids, tokenizer.eos_token_id])
                logits = model(torch.cat([prompt[0, -1:], answer[:-1]])[None], past_key_values=cache).logits[0]
                scores.append(-F.cross_entropy(logits, answer, reduction="sum"))
                cache.crop(-len(answer))
            right += bool(scores[0] > scores[1])
        return f"{right} of {len(held_out)}"

    held_out, tokenizer = short("squad-validation.jsonl"), transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    result = _trained(folder, SMOLLM2, short("squad-train.jsonl"), 16, 2e-5, 512, task="preference")
    measure = "right span preferred, on other articles"
    return {"Measure": measure, "Start": share_right(_causal(SMOLLM2)), "Trained": share_right(_causal(result))}


def distill(data: Path, folder: Path) -> Json:
    def divergence(model: Any) -> str:
        logits = torch.cat([model(tokens).logits[0] for tokens in held_out])
        return f"{F.kl_div(logits.log_softmax(-1), taught, reduction='batchmean', log_target=True):.3f}"

    texts = [line.strip() for line in (data / "wikitext2-valid.txt").read_text().splitlines() if len(line) > 400]
    tokenizer, teacher = transformers.AutoTokenizer.from_pretrained(TEACHER), _causal(TEACHER)
    held_out = [tokenizer(text, return_tensors="pt").input_ids[:, :64] for text in texts[-200::10]]
    taught = torch.cat([teacher(tokens).logits[0].log_softmax(-1) for tokens in held_out])
    folder.mkdir()
    settings = (STUDENT, [{"text": text} for text in texts[:-300]], 16, 3e-5, 64)
    alone = _trained(folder / "alone", *settings)
    result = _trained(
        folder / "taught", *settings, task="distill", distillation={"teacher": {"source": f"hf://{TEACHER}"}}
    )
    scores = {"Start": _causal(STUDENT), "Trained": _causal(result), "Without the teacher": _causal(alone)}
    return {"Measure": "KL from gpt2 for each token of unseen text"} | {
        key: divergence(each) for key, each in scores.items()
    }


def classify(data: Path, folder: Path) -> Json:
    passages = {row["context"]: row["title"] for row in read_rows(data / "squad-train.jsonl")}
    titles = [title for title, _ in Counter(passages.values()).most_common(5)]
    rows = [{"text": text, "label": title} for text, title in passages.items() if title in titles]
    random.Random(0).shuffle(rows)
    result, held_out = _trained(folder, BERT, rows[80:], 30, 8e-5, 96, task="classify"), rows[:80]
    pipeline = transformers.pipeline("text-classification", str(result), truncation=True, max_length=96)
    right = sum(pipeline(row["text"])[0]["label"] == row["label"] for row in held_out)
    return {
        "Measure": "held-out passages given to the right one of five articles",
        "Trained": f"{right} of {len(held_out)}",
    }


def qlora(data: Path, folder: Path) -> Json:
    def validation_loss(name: str, lora: Json, steps: int) -> str:
        sources = {role: [{"source": str(data / f"squad-{role}.jsonl")}] for role in ("train", "validation")}
        settings = {"lora": lora, "data": sources, "evaluation": {"maxExamples": 64}}
        result = _trained(folder / f"{name}-{steps}", SMOLLM2, [], steps, 5e-4, 512, **settings)
        return f"{read_rows(result.parent / 'metrics.jsonl')[-1]['validationLoss']:.4f}"

    folder.mkdir()
    adapters: dict[str, Json] = {"LoRA": {}, "QLoRA": {"quantize": "nf4"}}
    losses = {
        f"{name}, {steps} steps": validation_loss(name, lora, steps)
        for steps in (16, 48)
        for name, lora in adapters.items()
    }
    return {"Measure": "validation loss on SQuAD"} | losses


@torch.no_grad()
def main(
    data: Annotated[Path, typer.Argument(help="The folder with the SQuAD and WikiText files.")],
    only: Annotated[list[str] | None, typer.Option(help="preference, distill, classify or qlora.")] = None,
) -> None:
    with tempfile.TemporaryDirectory() as folder:
        tasks = [task for task in (preference, distill, classify, qlora) if task.__name__ in (only or [task.__name__])]
        table = [{"Task": task.__name__} | task(data.resolve(), Path(folder, task.__name__)) for task in tasks]
    print_table(table, "torch", "transformers")


if __name__ == "__main__":
    typer.run(main)
