"""Runs a trial's jobs with `trainmaster run`, and reads what they leave."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from trainmaster.api.base import Json
from trainmaster.api.job import API_VERSION, KIND

_PLAIN = {
    "resources": {"gpu": {"perNode": 1}},
    "parallelism": {"engine": "fsdp2"},
    "optimizer": {"schedule": "constant", "warmupSteps": 0, "weightDecay": 0, "gradientClip": 0},
    "checkpoints": {"enabled": False},
    "runPolicy": {"backoffLimit": 0, "restartsInPlace": 0, "prepare": "never"},
}


class JobFailed(Exception):
    pass


class OutOfTime(Exception):
    pass


def merged(base: Json, *changes: Json) -> Json:
    result = dict(base)
    for key, value in (item for each in changes for item in each.items()):
        result[key] = merged(result.get(key, {}), value) if isinstance(value, dict) else value
    return result


@dataclass(frozen=True)
class Finished:
    folder: Path
    record: Json  # run.json
    first_loss: float


@dataclass(frozen=True)
class Command:
    variables: dict[str, str]
    deadline: float

    def __call__(self, spec: Json) -> None:
        file = Path(spec["output"]["location"]).with_suffix(".yaml")
        file.write_text(
            json.dumps({"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": "doctor"}, "spec": spec})
        )
        try:
            done = subprocess.run(
                [sys.executable, "-P", "-m", "trainmaster", "run", file],
                env={"OMP_NUM_THREADS": "1"} | os.environ | self.variables,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=max(0, self.deadline - time.monotonic()),
            )
        except subprocess.TimeoutExpired as error:
            raise OutOfTime from error
        if done.returncode:
            raise JobFailed(done.stderr.strip()[-600:])


@dataclass(frozen=True)
class Workplace:
    """Of one trial."""

    folder: Path
    run: Callable[[Json], None]

    def score(self, spec: Json) -> Json:
        output = self.folder / "scores"
        self.run(merged(_PLAIN, spec, {"output": {"location": str(output)}}))
        return json.loads((output / "evaluation.json").read_text())["after"]

    def train(self, spec: Json, name: str = "run") -> Finished:
        output = self.folder / name
        self.run(merged(_PLAIN, spec, {"output": {"location": str(output)}}))
        record = json.loads((output / "run.json").read_text())
        if warnings := record.get("warnings"):  # such as that a fast path was given up, which would leave it untried
            raise JobFailed(" ".join(warnings))
        return Finished(output, record, json.loads((output / "metrics.jsonl").read_text().partition("\n")[0])["loss"])
