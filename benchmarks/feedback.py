"""KTO, reward models and embeddings on SQuAD (Rajpurkar et al. and their crowd workers): results, and speed."""

import json
import random
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks.common import print_table, read_rows, train, write_rows
from benchmarks.peers import fewest_seconds, rows_file
from benchmarks.squad_rows import squad_pairs
from trainmaster.api.base import Json
from trainmaster.api.spec import Spec

SMOLLM2, MINILM = "HuggingFaceTB/SmolLM2-135M", "sentence-transformers/all-MiniLM-L6-v2"
_HELD_OUT = 48  # pairs


def _pairs(file: Path) -> list[Json]:
    return squad_pairs([row for row in read_rows(file) if len(row["context"]) < 700])


def _questions(file: Path) -> list[Json]:
    return [{"anchor": row["question"], "positive": row["context"]} for row in read_rows(file)]


def _spec(folder: Path, task: str, model: str, rows: list[Json], held_out: list[Json], **training: int) -> Json:
    folder.mkdir()
    data = {
        role: [{"source": write_rows(folder / f"{role}.jsonl", own)}]
        for role, own in (("train", rows), ("validation", held_out))
        if own
    }
    common = {"task": task, "model": {"source": f"hf://{model}"}, "checkpoints": {"enabled": False}}
    return common | {"data": data, "training": training}


def _result(folder: Path, spec: Json, name: str, reloaded: Callable[[Path], float]) -> Json:
    import torch

    train(folder, spec)
    scores = json.loads((folder / "output/evaluation.json").read_text())
    row = {"Score": name} | {when.title(): f"{scores[when][name]:.4f}" for when in ("before", "after")}
    row["Change"] = "{low:+.4f} to {high:+.4f}, {rows} rows".format(**scores["change"][name])
    with torch.no_grad():
        return row | {"By its usual library": f"{reloaded(folder / 'output/model'):.4f}"}


def embed(data: Path, folder: Path) -> Json:
    """SQuAD's articles are split here, so that each question has some hundreds of passages to choose from."""

    def ndcg(export: Path) -> float:
        from sentence_transformers import SentenceTransformer
        from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator

        queries, corpus = ({row[column]: row[column] for row in held_out} for column in ("anchor", "positive"))
        relevant = {query: {row["positive"] for row in held_out if row["anchor"] == query} for query in queries}
        evaluator = InformationRetrievalEvaluator(queries, corpus, relevant, write_csv=False)
        return evaluator(SentenceTransformer(str(export)))["cosine_ndcg@10"]

    titles, rows = (
        [row["title"] for row in read_rows(data / "squad-train.jsonl")],
        _questions(data / "squad-train.jsonl"),
    )
    unseen = sorted(set(titles))[::4]
    trained, held_out = (
        [row for row, title in zip(rows, titles, strict=True) if (title in unseen) == side] for side in (False, True)
    )
    spec = _spec(folder, "embed", MINILM, trained, held_out, epochs=1, globalBatchSize=128)
    return _result(folder, spec, "ndcgAt10", ndcg)


def reward(data: Path, folder: Path) -> Json:
    def accuracy(export: Path) -> float:
        import transformers

        score = transformers.pipeline("text-classification", str(export), function_to_apply="none")
        sides = (
            [
                score(row["prompt"] + row[side] + score.tokenizer.eos_token)[0]["score"]
                for side in ("chosen", "rejected")
            ]
            for row in held_out
        )
        return sum(chosen > rejected for chosen, rejected in sides) / len(held_out)

    held_out = _pairs(data / "squad-validation.jsonl")[:_HELD_OUT]
    spec = _spec(
        folder, "reward", SMOLLM2, _pairs(data / "squad-train.jsonl"), held_out, maxSteps=24, globalBatchSize=8
    )
    return _result(folder, spec | {"optimizer": {"learningRate": 5e-5}}, "rewardAccuracy", accuracy)


def kto(data: Path, folder: Path) -> Json:
    def rated(file: Path) -> list[Json]:
        """A third are good."""
        pairs = _pairs(file)
        random.Random(0).shuffle(pairs)
        return [
            {
                "prompt": row["prompt"],
                "completion": row["rejected" if number % 3 else "chosen"],
                "label": not number % 3,
            }
            for number, row in enumerate(pairs)
        ]

    def margin(export: Path) -> float:
        import torch
        import transformers

        tokenizer, rewards = transformers.AutoTokenizer.from_pretrained(export), torch.zeros(len(held_out))
        for source, sign in ((export, 1), (SMOLLM2, -1)):
            model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
            for number, row in enumerate(held_out):
                prompt, answer = (
                    tokenizer(row["prompt"]).input_ids,
                    [*tokenizer(row["completion"]).input_ids, tokenizer.eos_token_id],
                )
                logits = model(torch.tensor([prompt + answer[:-1]]), logits_to_keep=len(answer)).logits[0]
                rewards[number] -= (
                    0.1 * sign * torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="sum")
                )
        is_good = torch.tensor([row["label"] for row in held_out])
        return float(rewards[is_good].mean() - rewards[~is_good].mean())

    held_out = rated(data / "squad-validation.jsonl")[:36]
    spec = _spec(
        folder, "preference", SMOLLM2, rated(data / "squad-train.jsonl"), held_out, maxSteps=10, globalBatchSize=8
    )
    return _result(
        folder, spec | {"preference": {"loss": "kto"}, "optimizer": {"learningRate": 2e-5}}, "rewardMargin", margin
    )


def _timed(trainer: Any) -> float:
    return trainer.train().metrics["train_runtime"]


def _arguments(file: Path) -> Json:
    plain: Json = {
        "output_dir": str(file.parent / "peer"),
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }
    return plain | {"num_train_epochs": 1, "use_cpu": True, "bf16": False, "gradient_checkpointing": False}


def trl_seconds(spec: Spec, micro_batch: int) -> float:
    import datasets
    import torch
    import transformers
    import trl

    file, steps = rows_file(spec), spec.training.global_batch_size // micro_batch
    model = transformers.AutoModelForSequenceClassification.from_pretrained(SMOLLM2, num_labels=1, dtype=torch.float32)
    settings = trl.RewardConfig(
        per_device_train_batch_size=micro_batch, gradient_accumulation_steps=steps, **_arguments(file)
    )
    return _timed(trl.RewardTrainer(model, settings, train_dataset=datasets.Dataset.from_list(read_rows(file))))


def sentence_transformers_seconds(spec: Spec, micro_batch: int) -> float:
    import datasets
    import sentence_transformers as library
    from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss

    file, model = rows_file(spec), library.SentenceTransformer(MINILM, device="cpu")
    size, rows = spec.training.global_batch_size, datasets.Dataset.from_list(read_rows(file))
    settings = library.SentenceTransformerTrainingArguments(per_device_train_batch_size=size, **_arguments(file))
    loss = CachedMultipleNegativesRankingLoss(model, mini_batch_size=micro_batch)
    return _timed(library.SentenceTransformerTrainer(model, settings, rows, loss=loss))


def _race(folder: Path, spec: Json, peer: Callable[..., float], sizes: tuple[int, ...]) -> Json:
    ours = sum(line["seconds"] for line in train(folder, spec))
    theirs, size = fewest_seconds(peer, spec, sizes)
    return {
        "Trainmaster": f"{ours:.1f} s",
        "Peer": f"{theirs:.1f} s, micro-batch {size}",
        "Ratio": f"{theirs / ours:.2f}x",
    }


def reward_speed(data: Path, folder: Path) -> Json:
    rows = random.Random(0).sample(squad_pairs(read_rows(data / "squad-train.jsonl")), 24)
    return _race(folder, _spec(folder, "reward", SMOLLM2, rows, [], epochs=1, globalBatchSize=8), trl_seconds, (1, 2))


def embed_speed(data: Path, folder: Path) -> Json:
    rows = random.Random(0).sample(_questions(data / "squad-train.jsonl"), 256)
    return _race(
        folder,
        _spec(folder, "embed", MINILM, rows, [], epochs=1, globalBatchSize=128),
        sentence_transformers_seconds,
        (4, 16),
    )


def main(
    data: Annotated[Path, typer.Argument(help="The folder with the SQuAD files.")],
    only: Annotated[list[str] | None, typer.Option(help="embed, reward, kto, reward_speed or embed_speed.")] = None,
) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for parts in ((embed, reward, kto), (reward_speed, embed_speed)):
            chosen = [each for each in parts if each.__name__ in (only or [each.__name__])]
            if rows := [{"Task": each.__name__} | each(data, Path(folder, each.__name__)) for each in chosen]:
                print_table(rows, "torch", "transformers", "trl", "sentence-transformers")


if __name__ == "__main__":
    typer.run(main)
