"""The ways in which a trial's jobs are set against the reference."""

import json
import math
import shutil
import threading
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file

from trainmaster.api.base import Json
from trainmaster.api.spec import Spec
from trainmaster.api.units import format_bytes
from trainmaster.planning.gpus import CARDS, card_named
from trainmaster.planning.plan import Planner
from trainmaster_trainer.tools.doctor import reference
from trainmaster_trainer.tools.doctor.inputs import END, WORDS, Inputs, answers, write_rows, write_tokenizer
from trainmaster_trainer.tools.doctor.jobs import Finished, Workplace, merged
from trainmaster_trainer.tools.doctor.reference import Tensors

# Trials run on threads, but transformers builds a model by changing torch's defaults, and the seed is global too.
_TORCH = threading.Lock()
_LOSS_TOLERANCE = 0.01
_GRADIENT_TOLERANCE, _FP8_TOLERANCE = 0.06, 0.35  # of each tensor's norm. Rounding to bf16 costs about 0.02
_ANSWER_TOLERANCE = 0.25  # in standard deviations of the logits. A token picked at random is about 3 behind
_MEMORY_TOLERANCE, _WORKSPACES = 0.1, 384 << 20  # cuBLAS and the compiler's tuning take the same for any model
_SLOW = 1 / 3  # of the planner's tokens/s
_NEW_TOKENS = 16
_ENTROPY_TOLERANCE = 0.001
_KEEPING_REWARD = """import json
def reward(prompts, completion_ids, **_):
    with open({!r}, "a") as notes:
        notes.write(json.dumps([prompts[0], completion_ids]) + "\\n")
    return [1, 0]
"""
_FEW_STEPS = {
    "training": {"maxSteps": 3},
    # With a smaller epsilon Adam would blow up the noise of the smallest gradients.
    "optimizer": {"learningRate": 0.01, "epsilon": 0.01, "betas": [0.9, 0.95]},
    "checkpoints": {"enabled": True, "everySteps": 1, "keepLast": 3, "background": True},
}


@dataclass(frozen=True)
class Finding:
    holds: bool
    text: str
    figures: Json

    def __and__(self, other: "Finding") -> "Finding":
        return Finding(self.holds and other.holds, f"{self.text} {other.text}", self.figures | other.figures)


def _loss(found: float, expected: float) -> Finding:
    error = abs(found / expected - 1)
    return Finding(error <= _LOSS_TOLERANCE, f"The loss differs by {error:.2%}.", {"lossError": error})


def _tensors(subject: str, found: Tensors, expected: Tensors, tolerance: float) -> Finding:
    """Each expert counts by itself. What should be zero is measured against the smallest of the others."""
    pairs = {name: (found[name], each) for name, each in expected.items() if each.ndim < 3}
    for name in expected.keys() - pairs.keys():
        pairs |= {
            f"{name}[{number}]": pair for number, pair in enumerate(zip(found[name], expected[name], strict=True))
        }
    least = min(float(each.norm()) for _, each in pairs.values() if each.any())
    errors = {name: (got - wanted).norm() / wanted.norm().clamp(min=least) for name, (got, wanted) in pairs.items()}
    error, name = max((float(error.nan_to_num(1e9).clamp(max=1e9)), name) for name, error in errors.items())
    text = f"{subject} by up to {error:.1%} ({name.removeprefix('base_model.model.')})."
    return Finding(error <= tolerance, text, {"tensorError": error, "tensorTolerance": tolerance})


def _memory(run: Finished) -> Finding:
    """The estimate's allowance for CUDA and NCCL is left out, since the allocator does not see that."""
    plan, peak = run.record["plan"], run.record["progress"]["peakMemoryBytes"]
    estimate = sum(size for part, size in plan["memoryBytes"].items() if part != "context" or not plan["gpus"])
    return Finding(
        peak <= (1 + _MEMORY_TOLERANCE) * estimate + _WORKSPACES,
        f"Peak memory is {format_bytes(peak)}, and the estimate {format_bytes(estimate)}.",
        {"peakMemoryBytes": peak, "estimatedMemoryBytes": estimate},
    )


def _moved(run: Finished, start: Tensors) -> Tensors:
    if (run.folder / "adapter").exists():
        end = load_file(run.folder / "adapter/adapter_model.safetensors")
    else:
        with _TORCH:
            end = reference.load(run.folder / "model", run.record["spec"]["task"]).state_dict()
    return {name: end[name].float() - each for name, each in start.items()}


def _first_step(place: Workplace, inputs: Inputs, changes: Json) -> tuple[Finding, Finished]:
    with _TORCH:
        model = reference.starting_model(spec := merged(inputs.write(place.folder), changes))
        loss = reference.backward(model, spec, inputs.rows())
    start = {name: each.detach() for name, each in reference.trained(model).items()}
    expected = {name: each.grad for name, each in reference.trained(model).items() if each.grad is not None}
    # With an epsilon far above every gradient, Adam's first step is the gradient times the rate over epsilon. That is
    # made so large that the gradient can be read from the exported weights, whatever the engine and however they round.
    gain, epsilon = 1e3 / max(float(each.abs().max()) for each in expected.values()), 1e4
    optimizer = {"learningRate": gain * epsilon, "epsilon": epsilon}
    run = place.train(merged(spec, {"training": {"maxSteps": 1}, "optimizer": optimizer}))
    found = {name: -change / gain for name, change in _moved(run, start).items()}
    tolerance = _FP8_TOLERANCE if spec["training"].get("precision") == "fp8-mixed" else _GRADIENT_TOLERANCE
    return _loss(run.first_loss, loss) & _tensors("The gradients differ", found, expected, tolerance), run


def gradients(place: Workplace, inputs: Inputs, changes: Json) -> Finding:
    return _first_step(place, inputs, changes)[0]


def gradients_and_memory(place: Workplace, inputs: Inputs, changes: Json) -> Finding:
    finding, run = _first_step(place, inputs, changes)
    return finding & _memory(run)


def overlapping_save(place: Workplace, inputs: Inputs, changes: Json) -> Finding:
    """The first checkpoint is written while the second step runs. A second job goes on from it."""
    exact = {"training": {"precision": "fp32"}}  # a 16-bit export would round much of so few updates away
    with _TORCH:
        model = reference.starting_model(spec := merged(inputs.write(place.folder), _FEW_STEPS, exact, changes))
        start = {name: each.detach().clone() for name, each in reference.trained(model).items()}
        loss = reference.train(model, spec, inputs.rows())
    expected = {name: reference.trained(model)[name].detach() - each for name, each in start.items()}
    unbroken = place.train(spec, "unbroken")
    first = min((unbroken.folder / "checkpoints").iterdir())
    shutil.copytree(first, place.folder / "resumed/checkpoints" / first.name)
    shutil.copy(unbroken.folder / "metrics.jsonl", place.folder / "resumed")
    shutil.copy(unbroken.folder / "run.json", place.folder / "resumed")
    runs = {"unbroken": unbroken, "resumed": place.train(spec, "resumed")}
    findings = [
        _tensors(f"The {which} job's updates differ", _moved(run, start), expected, _GRADIENT_TOLERANCE)
        for which, run in runs.items()
    ]
    better, worse = sorted(findings, key=lambda finding: finding.figures["tensorError"])
    return _loss(unbroken.first_loss, loss) & better & worse  # the last one's figures stay


@torch.no_grad()
def _shortfall(folder: Path, samples: list[Json], when: str) -> float:
    """How far the worst token that was written is behind the best. Near a tie, rounding may choose either."""
    model, worst = reference.load(folder), 0.0
    for sample in samples:
        prompt, written = ([WORDS.index(word) for word in sample[key].split()] for key in ("prompt", when))
        written = [*written, END][:_NEW_TOKENS]
        logits = reference.logits(model, prompt, written)
        behind = (logits.amax(dim=1) - logits[range(len(written)), written]) / logits.std(dim=1)
        worst = max(worst, float(behind.nan_to_num(1e9).max()))
    return worst


def greedy_answers(place: Workplace, inputs: Inputs, changes: Json) -> Finding:
    """From the source, and after saves from the export, which is then loaded where their host memory was."""
    held_out = {
        "data": {"validation": write_rows(place.folder / "held-out.jsonl", answers(seed=2))},
        "evaluation": {"generate": {"maxNewTokens": _NEW_TOKENS}},
    }
    with _TORCH:
        spec = merged(inputs.write(place.folder), _FEW_STEPS, held_out, changes)
    run = place.train(spec)
    samples = json.loads((run.folder / "evaluation.json").read_text())["samples"]
    with _TORCH:
        before, after = (
            _shortfall(place.folder / "model", samples, "before"),
            _shortfall(run.folder / "model", samples, "after"),
        )
    return Finding(
        bool(samples) and max(before, after) <= _ANSWER_TOLERANCE,
        f"The worst token of {len(samples)} answers is {before:.2f} standard deviations behind the best one before "
        f"training, and {after:.2f} after.",
        {"tokenErrorBefore": before, "tokenErrorAfter": after, "tokenTolerance": _ANSWER_TOLERANCE},
    )


def rollouts(place: Workplace, inputs: Inputs, changes: Json) -> Finding:
    """The reward function keeps the answers. Their entropy shows the sampler's logits, and their gradient the rest."""
    with _TORCH:
        spec = merged(inputs.write(place.folder), changes)
    notes, function = place.folder / "answers.jsonl", place.folder / "reward.py"
    function.write_text(_KEEPING_REWARD.format(str(notes)))
    settings = {"rewards": [{"function": f"{function}:reward"}], "generations": 2, "maxNewTokens": 40}
    gain, epsilon = 1e4, 1e4  # as in `_first_step`
    job = {
        "task": "grpo",
        "grpo": settings,
        "training": {"maxSteps": 1},
        "optimizer": {"learningRate": gain * epsilon, "epsilon": epsilon},
    }
    run = place.train(merged(spec, job))
    kept = [json.loads(line) for line in notes.read_text().splitlines()][1:]  # the first call was a trial
    with _TORCH:
        model = reference.starting_model(spec)
        entropy = reference.policy_backward(
            model, [([WORDS.index(word) for word in prompt.split()], own) for prompt, own in kept]
        )
    start = {name: each.detach() for name, each in reference.trained(model).items()}
    found = {name: -change / gain for name, change in _moved(run, start).items()}
    expected = {name: each.grad for name, each in reference.trained(model).items() if each.grad is not None}
    error = abs(run.record["progress"]["metrics"]["entropy"] / entropy - 1)
    sampled = Finding(
        error <= _ENTROPY_TOLERANCE, f"The answers' entropy differs by {error:.2%}.", {"lossError": error}
    )
    return sampled & _tensors("The gradients differ", found, expected, _GRADIENT_TOLERANCE)


def sweep_and_scores(place: Workplace, inputs: Inputs, changes: Json) -> Finding:
    """The second of two like trials trains on the frozen weights that the first has loaded."""
    with _TORCH:
        spec = merged(inputs.write(place.folder), changes)
    rows = {"validation": spec["data"]["train"], "allowOverlap": True}
    sweep = {"parameters": {"optimizer.weightDecay": [0, 1e-12]}, "stopEarly": False}
    run = place.train(merged(spec, {"data": rows, "training": {"maxSteps": 2}, "sweep": sweep}))
    first, second = (each["score"] for each in json.loads((run.folder / "sweep.json").read_text())["trials"])
    scored = {"task": "evaluate", "lora": {"from": str(run.folder / "adapter")}, "data": {"train": None} | rows}
    return _loss(second, first) & _loss(place.score(merged(spec, scored))["loss"], min(first, second))


def _estimated_speed(spec: Json, plan: Json) -> float | None:
    """Tokens a second with the layout that ran, on a card that the planner knows."""
    card = card_named(torch.cuda.get_device_name()) if plan["gpus"] else None
    if card is None:
        return None
    steps, training = 10**6, spec["training"]  # so many, since a plan rounds its time
    as_run = {
        "resources": {"gpu": {"type": next(name for name, each in CARDS.items() if each == card)}},
        "training": {"maxSteps": steps} | {key: plan[key] for key in ("microBatchSize", "activationCheckpointing")},
    }
    hours = Planner.of(Spec.model_validate(merged(spec, as_run))).verdict().plan.gpu_hours
    return hours and steps * training["globalBatchSize"] * training["sequenceLength"] / (3600 * hours)


def speed_and_memory(place: Workplace, _: Inputs, changes: Json) -> Finding:
    """On random weights and tokens. The model is too large for the CPU, but its first loss follows from its sizes."""
    write_tokenizer(place.folder / "tokenizer")
    run = place.train(merged(changes, {"model": {"tokenizer": str(place.folder / "tokenizer")}}))
    config, speed = changes["model"]["config"], run.record["progress"]["tokensPerSecond"]
    variance = config["hidden_size"] * config["initializer_range"] ** 2  # of a logit
    estimate = _estimated_speed(run.record["spec"], run.record["plan"])
    beside = f"and the estimate {estimate:,.0f}" if estimate else "and the planner has no estimate for this card"
    return (
        _loss(run.first_loss, math.log(config["vocab_size"]) + variance / 2)
        & Finding(
            speed >= _SLOW * (estimate or 0),
            f"Tokens/s are {speed:,}, {beside}.",
            {"tokensPerSecond": speed, "estimatedTokensPerSecond": estimate and round(estimate)},
        )
        & _memory(run)
    )
