"""GRPO beside TRL's, on SmolLM2-135M-Instruct with LoRA: the time of whole steps, and what is learned."""

import statistics
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any

import peft
import torch
import transformers
import typer

from benchmarks.common import print_table, read_rows, train, write_rows
from benchmarks.peers import run_peer
from benchmarks.squad_rows import squad_prompt
from trainmaster.api.base import Json
from trainmaster.api.spec import Spec
from trainmaster_trainer.evaluation.answer_scores import measure_answers
from trainmaster_trainer.evaluation.intervals import Measurement, change
from trainmaster_trainer.functions.metrics import score
from trainmaster_trainer.sampling.base import Request
from trainmaster_trainer.sampling.sampler import Sampler

MODEL, GENERATIONS = "HuggingFaceTB/SmolLM2-135M-Instruct", 8
# TRL's default recomputes activations, which only costs time here.
TRL_SETTINGS: dict[str, Json] = {
    "a row at a time": {"per_device_train_batch_size": GENERATIONS},
    "all at once": {},
    "continuous batching": {"per_device_train_batch_size": GENERATIONS, "use_transformers_continuous_batching": True},
}


def _spec(folder: Path, rows: list[Json], batch: int, steps: int, new_tokens: int) -> Json:
    return {
        "task": "grpo",
        "model": {"source": f"hf://{MODEL}"},
        "lora": {},
        "grpo": {"rewards": [{"metric": "f1"}], "generations": GENERATIONS, "maxNewTokens": new_tokens},
        "data": {"train": [{"source": write_rows(folder / "rows.jsonl", rows)}]},
        "training": {"maxSteps": steps, "globalBatchSize": batch},
        "optimizer": {"learningRate": 5e-4, "schedule": "constant", "warmupSteps": 0, "weightDecay": 0.0},
        "checkpoints": {"enabled": False},
        "runPolicy": {"restartsInPlace": 0},  # or a spare process would import torch once, within so few steps
        "output": {"location": str(folder / "trl")},
    }


def trl_grpo(spec: Spec, **settings: Any) -> list[Json]:
    """For each step, what our own metrics.jsonl would say. The adapter is left in the spec's output."""
    import datasets
    import trl

    assert spec.grpo and spec.data.train
    rows, ends = read_rows(Path(spec.data.train[0].source)), [time.perf_counter()]
    is_squad = "answers" in rows[0]
    rows = [
        {"prompt": squad_prompt(row), "right": row["answers"]["text"]}
        if is_squad
        else {"prompt": row["prompt"], "right": [row["answer"]]}
        for row in rows
    ]

    def f1(completions: list[Any], right: list[list[str]], **_: Any) -> list[float]:
        texts = [each if isinstance(each, str) else each[0]["content"] for each in completions]
        return [score("f1", text, own, is_squad) / 100 for text, own in zip(texts, right, strict=True)]

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    answers = spec.training.global_batch_size * GENERATIONS
    options = {
        "per_device_train_batch_size": answers,
        "pad_to_multiple_of": None,
        "gradient_checkpointing": False,
    } | settings
    options |= {"gradient_accumulation_steps": answers // options["per_device_train_batch_size"]}
    options |= {"max_steps": spec.training.max_steps, "max_completion_length": spec.grpo.max_new_tokens}
    options |= {"learning_rate": spec.optimizer.learning_rate, "lr_scheduler_type": "constant", "adam_beta2": 0.95}
    options |= {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", "logging_steps": 1}
    trainer = trl.GRPOTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        f1,
        trl.GRPOConfig(spec.output.location, **options),
        datasets.Dataset.from_list(rows),
        peft_config=peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
        callbacks=[Clock()],
    )
    trainer.train()
    trainer.save_model()
    steps = zip(trainer.state.log_history, ends, ends[1:], strict=False)
    return [{"seconds": end - start, "completionLength": log["completions/mean_length"]} for log, start, end in steps]


def _timed(name: str, trainer: str, lines: list[Json]) -> Json:
    """The first step warms up."""
    seconds, length = (statistics.mean(line[key] for line in lines[1:]) for key in ("seconds", "completionLength"))
    return {
        "Workload": name,
        "Trainer": trainer,
        "Seconds a step": round(seconds, 1),
        "Tokens an answer": round(length, 1),
    }


def speed(data: Path, folder: Path, steps: int, peers: list[str]) -> list[Json]:
    """Each step takes all the rows, so that both trainers have the same prompts."""
    stories = [
        {
            "prompt": [{"role": "user", "content": f"Write a long story about {topic}."}],
            "answer": f"a story of {topic} and its day",
        }
        for topic in ("a lighthouse", "a fox")
    ]
    table, squad = [], read_rows(data / "squad-train.jsonl")[250::1500]
    for name, rows, new_tokens in (("SQuAD", squad, 16), ("short prompts", stories, 128)):
        spec = _spec(folder, rows, len(rows), steps, new_tokens)
        spec["optimizer"]["learningRate"] = 1e-6  # so that the answers keep their length
        table.append(_timed(name, "Trainmaster", train(folder / name, spec)))
        table += [
            _timed(name, f"TRL, {each}", run_peer(trl_grpo, Spec.model_validate(spec), TRL_SETTINGS[each]))
            for each in peers
        ]
    return table


def _f1_of(adapter: Path | None, rows: list[Json]) -> Measurement:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = peft.PeftModel.from_pretrained(model, adapter).merge_and_unload() if adapter else model
    requests = [Request(tokenizer(squad_prompt(row)).input_ids, 16) for row in rows]
    answers = Sampler(model, [tokenizer.eos_token_id]).answers(requests, 0)
    texts = [tokenizer.decode(each.text_tokens) for (each,) in answers]
    return measure_answers(["f1"], texts, [row["answers"]["text"] for row in rows], is_squad=True)


def learning(data: Path, folder: Path, steps: int) -> list[Json]:
    """On short passages, and scored on other articles."""
    rows = [row for row in read_rows(data / "squad-train.jsonl") if len(row["context"]) < 400]
    spec, held_out = _spec(folder, rows, 4, steps, 16), read_rows(data / "squad-validation.jsonl")
    train(folder / "ours", spec)
    run_peer(trl_grpo, Spec.model_validate(spec), TRL_SETTINGS["a row at a time"])
    start, ours, theirs = (_f1_of(each, held_out) for each in (None, folder / "ours/output/adapter", folder / "trl"))

    def row(name: str, before: Measurement, after: Measurement) -> Json:
        found = change("f1", before, after)
        assert found
        scores = f"{before.scores['f1']:.1f} to {after.scores['f1']:.1f}"
        return {
            "Comparison": name,
            "F1": scores,
            "95% interval": f"{found.low:+.1f} to {found.high:+.1f}",
            "Rows": found.rows,
        }

    return [
        row("start, Trainmaster", start, ours),
        row("start, TRL", start, theirs),
        row("TRL, Trainmaster", theirs, ours),
    ]


def main(
    data: Annotated[Path, typer.Argument(help="The folder with the SQuAD files.")],
    learn: Annotated[bool, typer.Option(help="Measure what is learned, not the speed.")] = False,
    steps: Annotated[int | None, typer.Option(help="Default: 3, or 16 to learn.")] = None,
    peer: Annotated[list[str] | None, typer.Option(help="Of TRL's settings. Default: all.")] = None,
) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        data, folder = data.resolve(), Path(scratch)
        peers = [each for each in TRL_SETTINGS if each in (peer or [each])]
        table = learning(data, folder, steps or 16) if learn else speed(data, folder, steps or 3, peers)
    print_table(table, "torch", "transformers", "trl")


if __name__ == "__main__":
    typer.run(main)
