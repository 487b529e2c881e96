import json
import os
import subprocess
import sys

import pytest

from tests.null_gpu.cards import card

pytestmark = pytest.mark.null_gpu


def doctor(variables):
    done = subprocess.run(
        [sys.executable, "-m", "trainmaster", "doctor", "-o", "json"],
        env=os.environ | variables,
        stdout=subprocess.PIPE,
    )
    return done.returncode, {check["name"]: check for check in json.loads(done.stdout)["checks"]}


@pytest.mark.parametrize(
    ("variables", "name", "words"),
    [({"NULL_DRIVER": "12040"}, "driver", "built for CUDA 12"), ({"NULL_SM": "70"}, "cards", "built for this card")],
)
def test_it_stops_at_a_driver_or_card_that_torch_was_not_built_for(variables, name, words):
    code, checks = doctor(variables)
    assert (code, list(checks)[-1], checks[name]["status"]) == (1, name, "failed")
    assert words in checks[name]["change"]


def test_every_trial_runs_and_a_gpu_that_computes_nothing_fails_each():
    code, checks = doctor(card("a100-80gb", 2))
    assert (code, checks["cards"]["status"], checks["FP8"]["status"]) == (1, "ok", "skipped")
    assert "The sum was wrong" in checks["NCCL"]["found"]
    for name in ("plain path", "packing", "shared prefixes", "compilation", "save and resume", "Megatron", "all GPUs"):
        assert (checks[name]["status"], checks[name].get("figures", {}).get("lossError")) == ("failed", 1.0), checks[
            name
        ]
