"""Runs the checks in their order, within five minutes."""

import os
import platform
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distributions
from pathlib import Path

import torch

from trainmaster.api.base import Json
from trainmaster_trainer.runtime.redaction import redact
from trainmaster_trainer.tools.doctor import host
from trainmaster_trainer.tools.doctor.check import Check
from trainmaster_trainer.tools.doctor.nccl import check_nccl

_SECONDS = 280
_LIBRARIES = ("trainmaster", "torch", "triton", "transformers", "torchao", "megatron-core", "transformer-engine")


def doctor(show: Callable[[Json], None]) -> Json:
    """`show` gets each check as it ends."""
    started, checks = time.monotonic(), []
    with tempfile.TemporaryDirectory(prefix="trainmaster-", ignore_cleanup_errors=True) as folder:
        for check in _checks(Path(folder), started + _SECONDS):
            checks.append(check.model_copy(update={"found": redact(check.found)}).to_json())
            show(checks[-1])
    installed = {each.name.lower().replace("_", "-"): each.version for each in distributions()}
    return {
        "ok": all(check["status"] != "failed" for check in checks),
        "seconds": round(time.monotonic() - started),
        "python": platform.python_version(),
        "libraries": {name: installed[name] for name in _LIBRARIES if name in installed},
        "checks": checks,
    }


def _checks(folder: Path, deadline: float) -> Iterator[Check]:
    for essential in (host.check_driver, host.check_cards):
        yield (check := essential())
        if check.status == "failed":
            return
    gpus = torch.cuda.device_count()
    yield from (host.check_compiler(), host.check_locked_memory(), host.check_shared_memory(gpus))
    yield check_nccl(gpus, folder)  # before the trials, which would share the links with it
    yield from _trials(gpus, folder, deadline)


def _trials(gpus: int, folder: Path, deadline: float) -> Iterator[Check]:
    import transformers  # takes seconds, which a machine without a GPU need not wait

    from trainmaster_trainer.tools.doctor.reference import build_reference
    from trainmaster_trainer.tools.doctor.trials import Bench, trials

    transformers.logging.disable_progress_bar()
    devices = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
    bench = Bench(build_reference(folder), devices, deadline)
    chosen = list(trials(gpus, has_fp8=torch.cuda.get_device_capability() >= (8, 9)))
    with ThreadPoolExecutor(min(4, len(os.sched_getaffinity(0)))) as threads:
        yield from threads.map(bench.check, range(len(chosen)), chosen)
