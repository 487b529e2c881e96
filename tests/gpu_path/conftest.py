import os
from dataclasses import dataclass
from functools import partial

import pytest

from tests.null_gpu import cards
from tests.null_gpu.collectives import mismatches
from tests.null_gpu.observation import read_counts
from tests.support import hooks
from tests.support.jobs import merged


@pytest.fixture(scope="package", autouse=True)
def null_gpu(tmp_path_factory):
    if not cards.is_active():
        pytest.skip("needs the null GPU: make test-gpu-path")
    # Kernels of an earlier test run would hide a compiler that no longer works.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path_factory.getbasetemp().parent / "compiled")
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"


@dataclass
class Observed:
    result: object
    ranks: list  # each one's lines of counts


@pytest.fixture
def on_gpus(train, tmp_path_factory):
    """Trains on null GPUs, and checks that the ranks' collectives match. aot_eager traces, but makes no kernels."""

    def run(folder="run", gpus=1, card="h100-sxm", backend="aot_eager", environment=None, also=(), **changes):
        logs = tmp_path_factory.mktemp("observed")
        result = train(
            folder,
            hook=partial(hooks.several, ("observe_gpu", logs, backend), *also),
            environment=cards.card(card, gpus) | (environment or {}),
            **merged({"resources": {"gpu": {"type": card, "perNode": gpus}}}, changes),
        )
        if result.reason == "Completed":
            assert not mismatches(logs.glob("nccl.*"))
        return Observed(result, read_counts(logs))

    return run
