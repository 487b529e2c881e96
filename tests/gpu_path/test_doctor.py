import json
import os
import subprocess
import sys

import pytest

from tests.null_gpu.cards import card
from trainmaster_trainer.tools.doctor.trials import trials

pytestmark = pytest.mark.null_gpu
SAMPLE = ("generation", "QLoRA, two GPUs", "speed and memory")


def doctor(variables, *only):
    done = subprocess.run(
        [sys.executable, "-m", "trainmaster", "doctor", "-o", "json", *(f"--only={name}" for name in only)],
        env=os.environ | variables,
        stdout=subprocess.PIPE,
    )
    report = json.loads(done.stdout)
    return done.returncode, {check["name"]: check for check in report["checks"]}, report["notMade"]


@pytest.mark.parametrize(
    ("variables", "name", "words"),
    [({"NULL_DRIVER": "12040"}, "driver", "built for CUDA 12"), ({"NULL_SM": "70"}, "cards", "built for this card")],
)
def test_it_stops_at_a_driver_or_card_that_torch_was_not_built_for(variables, name, words):
    code, checks, _ = doctor(variables)
    assert (code, list(checks)[-1], checks[name]["status"]) == (1, name, "failed")
    assert words in checks[name]["change"]


def assert_it_ran_and_failed(check):
    """Every number that the null GPU gives is 0. A job that broke or warned would have no figures."""
    figures = check.get("figures", {})
    is_far_off = figures.get("lossError") == 1 or figures.get("tokenErrorBefore", 0) > 1
    assert (check["status"], is_far_off) == ("failed", True), check


def test_a_gpu_that_computes_nothing_fails_the_trials_and_those_it_cannot_make_are_named():
    code, checks, not_made = doctor(card("a100-80gb", 2), *SAMPLE, "FP8")
    assert (code, checks["cards"]["status"], not_made) == (1, "ok", ["FP8"])
    assert checks["FP8"]["found"] == "This card has no FP8."
    assert "The sum was wrong" in checks["NCCL"]["found"]
    for name in SAMPLE:
        assert_it_ran_and_failed(checks[name])
    figures = checks["speed and memory"]["figures"]
    assert figures["peakMemoryBytes"] == pytest.approx(figures["estimatedMemoryBytes"], rel=0.15)
    assert 30_000 < figures["estimatedTokensPerSecond"] < 312e12 / (6 * 310e6), "the card's peak, for this model"


@pytest.mark.acceptance
@pytest.mark.parametrize("name", [each.name for each in trials(2, True) if not (each.obstacle or each.name in SAMPLE)])
def test_each_other_trial_runs_to_its_comparison(name):
    check = doctor(card("h100-sxm", 2), name)[1][name]
    assert_it_ran_and_failed(check)
    figures = check["figures"]
    assert figures.get("peakMemoryBytes", 0) <= 1.1 * figures.get("estimatedMemoryBytes", 0) + (384 << 20)
