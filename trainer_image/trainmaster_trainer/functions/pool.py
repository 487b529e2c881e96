"""Calls a function in worker processes, each call with a time limit."""

import contextlib
import json
import os
import select
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from trainmaster.api.base import Json
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.units import format_duration
from trainmaster_trainer.functions.source import FunctionSource
from trainmaster_trainer.runtime import liveness

_IMPORT_SECONDS = 60  # on top of a call's
# A library that saw these would take the worker for one of the ranks.
_OF_A_RANK = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class CallFailed(Exception):
    """Its text completes "the function ..."."""


class TimedOut(CallFailed):
    pass


@dataclass(frozen=True)
class Call:
    """For the answers to one row, so that a fault has a row, and no batching changes what a function sees."""

    arguments: Json
    origin: str = ""
    seed: int = 0
    state: Json = field(default_factory=dict)


@dataclass(frozen=True)
class Result:
    values: list[float | None]
    metrics: dict[str, float]
    extras: dict[str, list[str]]


class Worker:
    """Its process starts at the first call, and again after one that failed."""

    def __init__(self, file: Path, name: str) -> None:
        self._command = [sys.executable, "-P", "-m", "trainmaster_trainer.functions.worker", str(file), name]
        self._process: subprocess.Popen[bytes] | None = None

    def call(self, call: Call, seconds: float | None) -> Result:
        if not self._process:
            variables = {name: value for name, value in os.environ.items() if name not in _OF_A_RANK}
            self._process = subprocess.Popen(
                self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=variables
            )
            self._answer(seconds and seconds + _IMPORT_SECONDS)
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # the missing answer will say so
            self._process.stdin.write(json.dumps(vars(call)).encode() + b"\n")
            self._process.stdin.flush()
        return Result(**self._answer(seconds))

    def _answer(self, seconds: float | None) -> Json:
        process = self._process
        assert process and process.stdout
        if not select.select([process.stdout], [], [], seconds)[0]:
            self.close()
            raise TimedOut(f"did not return within {format_duration(seconds or 0)}")
        line = process.stdout.readline()
        answer = json.loads(line) if line else {"problem": f"ended its process, with status {process.wait()}"}
        if "problem" in answer:
            self.close()
            raise CallFailed(answer["problem"])
        return answer

    def close(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            process.wait()


class FunctionPool:
    def __init__(self, source: FunctionSource, size: int, seconds: int, limit_field: str) -> None:
        """`seconds`: 0 is no limit."""
        self._source, self._seconds, self._limit_field = source, seconds or None, limit_field
        self._file, self._threads, self._own = source.fetch(), ThreadPoolExecutor(size), threading.local()
        self._workers: list[Worker] = []

    def map(self, calls: Sequence[Call]) -> list[Result]:
        with liveness.doing("waiting"):  # it has a time limit of its own
            return list(self._threads.map(self._call, calls))

    def _call(self, call: Call) -> Result:
        if not hasattr(self._own, "worker"):
            self._own.worker = Worker(self._file, self._source.name)
            self._workers.append(self._own.worker)
        try:
            return self._own.worker.call(call, self._seconds)
        except CallFailed as failure:
            advice = f" Mend it, or raise {self._limit_field}." if isinstance(failure, TimedOut) else ""
            raise Failure(
                Reason.FUNCTION_FAILED,
                f"{self._source.field}: for the answers to {call.origin}, {self._source.name} {failure}.{advice}",
            ) from None

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.close()


def call_for(
    row: Json, texts: Sequence[str], tokens: Sequence[list[int]], columns: Sequence[str], **more: object
) -> Call:
    """As TRL calls a reward function. `columns`: all that any row has. Those that this one lacks are None."""
    own = dict.fromkeys(columns) | {"reference": next(iter(row.get("right", ())), None)} | row.get("columns", {})
    own.pop("prompt", None)
    is_chat = isinstance(row["prompt"], list)
    arguments = {name: [value] * len(texts) for name, value in (own | {"prompts": row["prompt"]}).items()}
    arguments["completions"] = [[{"role": "assistant", "content": text}] if is_chat else text for text in texts]
    return Call(arguments | {"completion_ids": list(tokens)}, row["origin"], **more)  # type: ignore[arg-type]
