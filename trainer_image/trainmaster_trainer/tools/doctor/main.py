"""Runs the checks in their order, within ten minutes."""

import os
import platform
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distributions
from pathlib import Path

import torch

from trainmaster.api.base import Json
from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.runtime.cores import granted_cores
from trainmaster_trainer.runtime.redaction import redact
from trainmaster_trainer.tools.doctor import host
from trainmaster_trainer.tools.doctor.check import Check
from trainmaster_trainer.tools.doctor.jobs import Command, Workplace
from trainmaster_trainer.tools.doctor.nccl import check_nccl

_SECONDS, _TIMED_SECONDS = 570, 120  # for all of it, and the part of that which is kept for the timed trial
_MOST_AT_ONCE = 6  # each takes about 3 GiB of host memory, and 1 GiB on a card
_LIBRARIES = (
    "trainmaster",
    "torch",
    "triton",
    "transformers",
    "peft",
    "torchao",
    "megatron-core",
    "transformer-engine",
)


def doctor(show: Callable[[Json], None], only: Sequence[str] = ()) -> Json:
    """`show` gets each check as it ends. `only`: the names of the trials to make, if not all."""
    started, checks = time.monotonic(), []
    with tempfile.TemporaryDirectory(prefix="trainmaster-", ignore_cleanup_errors=True) as folder:
        for check in _checks(Path(folder), started + _SECONDS, only):
            checks.append(check.model_copy(update={"found": redact(check.found)}).to_json())
            show(checks[-1])
    installed = {each.name.lower().replace("_", "-"): each.version for each in distributions()}
    return {
        "ok": all(check["status"] in ("ok", "skipped") for check in checks),
        "seconds": round(time.monotonic() - started),
        "python": platform.python_version(),
        "libraries": {name: installed[name] for name in _LIBRARIES if name in installed},
        "notMade": [check["name"] for check in checks if check["status"] in ("skipped", "unfinished")],
        "checks": checks,
    }


def _checks(folder: Path, deadline: float, only: Sequence[str]) -> Iterator[Check]:
    for essential in (host.check_driver, host.check_cards):
        yield (check := essential())
        if check.status == "failed":
            return
    gpus = torch.cuda.device_count()
    yield from (host.check_compiler(), host.check_locked_memory(), host.check_shared_memory(gpus))
    yield check_nccl(gpus, folder)  # before the trials, which would share the links with it
    yield from _trials(gpus, folder, deadline, only)


def _trials(gpus: int, folder: Path, deadline: float, only: Sequence[str]) -> Iterator[Check]:
    import transformers  # takes seconds, which a machine without a GPU need not wait

    from trainmaster_trainer.tools.doctor.trials import Trial, trials

    transformers.logging.disable_progress_bar()
    known = {trial.name: trial for trial in trials(gpus, has_fp8=torch.cuda.get_device_capability() >= (8, 9))}
    if unknown := [name for name in only if name not in known]:
        raise Failure(Reason.INVALID_SPEC, f"--only: there is no trial '{unknown[0]}'. There are: {'; '.join(known)}.")
    chosen = [trial for name, trial in known.items() if name in only or not only]
    devices = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
    cores = min(len(os.sched_getaffinity(0)), granted_cores() or sys.maxsize)
    at_once = min(_MOST_AT_ONCE, cores)
    torch.set_num_threads(max(1, cores // at_once))

    def check(trial: Trial, until: float) -> Check:
        if time.monotonic() >= until and not trial.obstacle:
            return Check.unfinished(trial.name)
        number = chosen.index(trial)
        first = number % len(devices)  # so that all cards get some trials
        variables = {
            "CUDA_VISIBLE_DEVICES": ",".join([*devices[first:], *devices[:first]]),
            "TORCHINDUCTOR_COMPILE_THREADS": str(min(8, cores if trial.is_timed else cores // at_once)),
        }
        (own := folder / str(number)).mkdir()
        began, found = time.monotonic(), trial.check(Workplace(own, Command(variables, until)))
        return found.model_copy(update={"seconds": round(time.monotonic() - began)})

    timed = [trial for trial in chosen if trial.is_timed]
    with ThreadPoolExecutor(at_once) as threads:
        until = deadline - _TIMED_SECONDS * len(timed)
        yield from threads.map(lambda trial: check(trial, until), (trial for trial in chosen if not trial.is_timed))
    yield from (check(trial, deadline) for trial in timed)
