"""The process that runs one function. It reads a call from each line of its input, and answers with a line."""

import asyncio
import importlib.util
import inspect
import json
import math
import os
import random
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from trainmaster_trainer.runtime.processes import signal_when_parent_dies

_LONGEST_EXTRA = 200


class Problem(Exception):
    """Its text completes "the function ..."."""


def _load(file: Path, name: str) -> Callable[..., Any]:
    sys.path.insert(0, str(file.parent))
    sys.dont_write_bytecode = True
    # Under a name of its own, since the file may be called as one of Python's modules is.
    spec = importlib.util.spec_from_file_location("user_function", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if not callable(function := getattr(module, name, None)):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == spec.name]
        raise Problem(f"is not in {file.name}, which has: {', '.join(own)[:300] or 'no function'}")
    return function


def _taken_by(function: Callable[..., Any], given: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
    if missing := [each.name for each in named if each.default is each.empty and each.name not in given]:
        raise Problem(f"needs {', '.join(missing)}, which no row has. It can be given: {', '.join(given)[:400]}")
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
    return given if takes_any else {each.name: given[each.name] for each in named if each.name in given}


def _number(value: Any) -> float | None:
    if value is None:
        return None
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not abs(number) < 1e30:  # sums and squares of it must stay finite
        raise Problem(f"returned {value!r:.100}. Each value must be a finite number, or None where it does not apply")
    return number


def _call(function: Callable[..., Any], call: dict[str, Any], loop: asyncio.AbstractEventLoop) -> dict[str, Any]:
    metrics, extras, count = dict[str, float](), dict[str, list[str]](), len(call["arguments"]["completions"])

    def log_metric(name: str, value: float) -> None:
        if math.isfinite(value):
            metrics[str(name)] = float(value)

    def log_extra(column: str, values: list[Any]) -> None:
        extras[str(column)] = [str(each)[:_LONGEST_EXTRA] for each in values]

    random.seed(call["seed"])  # so that a resumed run gets the same rewards
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(call["seed"] % 2**32)
    helpers = {"trainer_state": SimpleNamespace(**call["state"]), "log_metric": log_metric, "log_extra": log_extra}
    result = function(**_taken_by(function, call["arguments"] | helpers))
    result = loop.run_until_complete(result) if inspect.isawaitable(result) else result
    try:
        values = None if isinstance(result, str | dict) else list(result)
    except TypeError:
        values = None
    if values is None or len(values) != count:
        what = f"a {type(result).__name__}" if values is None else f"{len(values)} values"
        raise Problem(f"returned {what} for {count} completions. It must return a list with one number for each")
    return {"values": list(map(_number, values)), "metrics": metrics, "extras": extras}


def _described(error: BaseException, file: Path) -> str:
    if isinstance(error, Problem):
        return str(error)
    traceback.print_exc()
    frames = [each for each in traceback.extract_tb(error.__traceback__) if each.filename == str(file)]
    place = f" in line {frames[-1].lineno} of {file.name}" if frames else ""
    return f"raised {type(error).__name__}{place}: {str(error)[:400].rstrip('.')}"


def main(file: Path, name: str) -> None:
    signal_when_parent_dies(signal.SIGKILL)
    # What the function prints or reads must not get between the calls and their answers.
    calls, answers, loop = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1), asyncio.new_event_loop()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    try:
        function = _load(file, name)
        print("{}", file=answers)
        for line in calls:
            print(json.dumps(_call(function, json.loads(line), loop)), file=answers)
    except BaseException as error:
        print(json.dumps({"problem": _described(error, file)}), file=answers)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
