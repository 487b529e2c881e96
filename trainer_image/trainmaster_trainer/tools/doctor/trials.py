"""Each fast path as a real job on a tiny model, compared with the reference."""

import importlib.util
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import load_file

from trainmaster.api.base import Json
from trainmaster.api.job import API_VERSION, KIND
from trainmaster_trainer.tools.doctor.check import Check
from trainmaster_trainer.tools.doctor.reference import LENGTH, ROWS, Reference

Tensors = dict[str, torch.Tensor]
# With an epsilon far above every gradient, Adam's first step is the gradient times the rate over epsilon. That is
# made so large that the gradient can be read from the exported weights, whatever the engine and however they round.
_GAIN, _EPSILON = 1e3, 1e5
_REVEALING = {"learningRate": _GAIN * _EPSILON, "epsilon": _EPSILON, "weightDecay": 0, "gradientClip": 0}
_LOSS_TOLERANCE = 0.01


@dataclass(frozen=True)
class Trial:
    name: str
    change: str
    training: Json
    parallelism: Json = field(default_factory=lambda: {"engine": "fsdp2"})
    gpus: int = 1
    tolerance: float = 0.06  # of each tensor's gradient, relative to its norm. Rounding to bf16 costs about 0.02
    obstacle: str | None = None
    resumes: bool = False


def trials(gpus: int, has_fp8: bool) -> Iterator[Trial]:
    """The slowest first."""
    eager, megatron = {"compile": False}, {"engine": "megatron"}
    fp8, no_fp8 = {"precision": "fp8-mixed"}, None if has_fp8 else "This card has no FP8."
    no_megatron = None if importlib.util.find_spec("megatron") else "megatron-core is not installed."
    has_engine = importlib.util.find_spec("transformer_engine") is not None
    no_engine = no_megatron or (None if has_engine else "Transformer Engine is not installed.")
    yield Trial("FP8", "Leave training.precision out.", fp8, tolerance=0.35, obstacle=no_fp8)
    yield Trial("compilation", "Set training.compile to false.", {"compile": True, "activationCheckpointing": "full"})
    yield Trial("save and resume", "Set checkpoints.background to false.", eager, resumes=True)
    yield Trial("Transformer Engine" if has_engine else "Megatron", "Use fsdp2.", eager, megatron, obstacle=no_megatron)
    yield Trial("Transformer Engine, FP8", "Use fsdp2.", eager | fp8, megatron, 1, 0.35, no_engine or no_fp8)
    yield Trial("shared prefixes", "Set training.sharePrefixes to false.", eager | {"sharePrefixes": True})
    yield Trial("packing", "Set training.packing to false.", eager | {"packing": True, "sharePrefixes": False})
    yield Trial("plain path", "Have the card and its driver checked.", eager | {"packing": False})
    sharded, alone = {"engine": "fsdp2", "tensor": 1}, None if gpus > 1 else "It needs two GPUs."
    yield Trial("all GPUs", "See the NCCL check.", eager, sharded, gpus, obstacle=alone)


class _JobFailed(Exception):
    pass


@dataclass(frozen=True)
class Bench:
    reference: Reference
    devices: list[str]  # as CUDA_VISIBLE_DEVICES names them
    deadline: float

    def check(self, number: int, trial: Trial) -> Check:
        if trial.obstacle:
            return Check.skipped(trial.name, trial.obstacle)
        try:
            loss, error, tensor = (self._resumed if trial.resumes else self._first_step)(number, trial)
        except _JobFailed as failure:
            return Check.of(trial.name, False, str(failure), trial.change)
        loss_error = abs(loss / self.reference.loss - 1)
        subject = "The weights differ from an unbroken run's" if trial.resumes else "The gradients differ"
        return Check.of(
            trial.name,
            loss_error <= _LOSS_TOLERANCE and error <= trial.tolerance,
            f"The loss differs by {loss_error:.2%}. {subject} by up to {error:.1%} ({tensor}).",
            trial.change,
            {"lossError": loss_error, "tensorError": error, "tensorTolerance": trial.tolerance},
        )

    def _first_step(self, number: int, trial: Trial) -> tuple[float, float, str]:
        loss, moved = self._train(number, trial, "first", 1, _REVEALING)
        return loss, *_worst({name: -change / _GAIN for name, change in moved.items()}, self.reference.gradients)

    def _resumed(self, number: int, trial: Trial) -> tuple[float, float, str]:
        optimizer = {"learningRate": 0.01, "epsilon": 1e-3}  # Adam would blow up the noise of the smallest gradients
        _, unbroken = self._train(number, trial, "unbroken", 2, optimizer)
        self._train(number, trial, "broken", 1, optimizer)
        loss, resumed = self._train(number, trial, "broken", 2, optimizer)
        return loss, *_worst(resumed, unbroken)

    def _train(self, number: int, trial: Trial, name: str, steps: int, optimizer: Json) -> tuple[float, Tensors]:
        """The first step's loss, and how far each weight has moved."""
        inputs, output = self.reference.folder, self.reference.folder / f"{name}-{number}"
        spec = {
            "model": {"source": str(inputs / "model")},
            "data": {"train": [{"source": str(inputs / "rows.jsonl")}]},
            "resources": {"gpu": {"perNode": trial.gpus}},
            "parallelism": trial.parallelism,
            "training": {"maxSteps": steps, "globalBatchSize": ROWS, "sequenceLength": LENGTH} | trial.training,
            "optimizer": optimizer | {"schedule": "constant", "warmupSteps": 0},
            "output": {"location": str(output)},
            "runPolicy": {"backoffLimit": 0, "restartsInPlace": 0},
        }
        # Trials that run at the same time begin on different cards, so that all cards get some.
        first = number % len(self.devices)
        self._run(spec, output.with_suffix(".yaml"), [*self.devices[first:], *self.devices[:first]])
        if warnings := json.loads((output / "run.json").read_text()).get("warnings"):
            raise _JobFailed(" ".join(warnings))
        exported, before = load_file(output / "model/model.safetensors"), self.reference.weights
        loss = json.loads((output / "metrics.jsonl").read_text().partition("\n")[0])["loss"]
        return loss, {key: exported[key].float() - before[key] for key in before}

    def _run(self, spec: Json, file: Path, devices: list[str]) -> None:
        file.write_text(
            json.dumps({"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": "doctor"}, "spec": spec})
        )
        try:
            done = subprocess.run(
                [sys.executable, "-P", "-m", "trainmaster", "run", file],
                env={"OMP_NUM_THREADS": "1"} | os.environ | {"CUDA_VISIBLE_DEVICES": ",".join(devices)},
                capture_output=True,
                text=True,
                errors="replace",
                timeout=max(0, self.deadline - time.monotonic()),
            )
        except subprocess.TimeoutExpired as error:
            raise _JobFailed("It did not finish in time: it hangs, or this machine has too few cores.") from error
        if done.returncode:
            raise _JobFailed(done.stderr.strip()[-600:])


def _worst(found: Tensors, expected: Tensors) -> tuple[float, str]:
    errors = {name: (found[name] - tensor).norm() / tensor.norm() for name, tensor in expected.items()}
    return max((float(error.nan_to_num(1e9).clamp(max=1e9)), name) for name, error in errors.items())
