import json
import subprocess
import time
from dataclasses import replace

import pytest
import torch

from tests.support.paths import TRAINMASTER
from trainmaster_trainer.tools.doctor import host
from trainmaster_trainer.tools.doctor.nccl import transports
from trainmaster_trainer.tools.doctor.reference import build_reference
from trainmaster_trainer.tools.doctor.trials import Bench, trials

pytestmark = pytest.mark.slow


class OnCpu(Bench):
    def _run(self, spec, *others):
        super()._run(spec | {"resources": {}}, *others)


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_without_a_gpu_it_says_so():
    done = subprocess.run([TRAINMASTER, "doctor", "-o", "json"], capture_output=True, text=True)
    report = json.loads(done.stdout)
    assert (done.returncode, report["ok"], report["checks"][-1]["status"]) == (1, False, "failed")
    assert "No GPU" in report["checks"][-1]["found"]
    assert report["checks"][-1]["change"] in done.stderr


def test_a_trial_passes_in_bf16_and_fails_if_one_gradient_is_a_tenth_off(tmp_path):
    reference = build_reference(tmp_path)
    packing = next(trial for trial in trials(1, False) if trial.name == "packing")
    packing = replace(packing, training=packing.training | {"precision": "bf16-mixed"})
    bench = OnCpu(reference, ["0"], time.monotonic() + 200)
    assert (check := bench.check(0, packing)).status == "ok", check
    assert 0.001 < check.figures["tensorError"] < packing.tolerance / 2

    reference.gradients["model.layers.1.self_attn.k_proj.weight"] *= 1.1
    check = bench.check(0, packing)
    assert (check.status, check.change) == ("failed", "Set training.packing to false.")
    assert "layers.1.self_attn.k_proj" in check.found


@pytest.mark.acceptance
@pytest.mark.parametrize("name", ["shared prefixes", "save and resume", "Megatron", "compilation"])
def test_the_other_trials_pass_on_a_cpu(tmp_path, name):
    trial = next(trial for trial in trials(1, False) if trial.name == name)
    # On a CPU attention lies outside the graphs, which a recomputed block does not allow.
    trial = replace(trial, training=trial.training | {"precision": "bf16-mixed", "activationCheckpointing": "none"})
    assert (check := OnCpu(build_reference(tmp_path), ["0"], time.monotonic() + 500).check(0, trial)).status == "ok", (
        check
    )


@pytest.mark.parametrize(
    ("card", "built_for", "runs"),
    [
        ((7, 0), ["sm_75", "sm_80", "compute_120"], False),
        ((8, 9), ["sm_80", "sm_90"], True),
        ((10, 0), ["sm_80", "sm_90a"], False),
        ((10, 0), ["sm_90", "compute_90"], True),
    ],
)
def test_which_builds_run_on_which_cards(card, built_for, runs):
    assert host.has_kernels(card, built_for) == runs


@pytest.mark.parametrize(("infiniband", "status"), [(True, "failed"), (False, "ok")])
def test_little_locked_memory_matters_only_with_infiniband(monkeypatch, tmp_path, infiniband, status):
    monkeypatch.setattr(host, "_INFINIBAND", tmp_path if infiniband else tmp_path / "absent")
    monkeypatch.setattr(host.locked_memory, "raise_limit", lambda: 8 << 20)
    assert host.check_locked_memory().status == status


def test_transports_are_read_from_the_log():
    log = """n:1:2 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM
    n:1:2 [0] NCCL INFO Channel 01 : 1[1] -> 2[2] via SHM/direct/direct
    n:1:2 [0] NCCL INFO Channel 00/0 : 2[2] -> 3[3] [send] via NET/Socket/0"""
    assert transports(log) == ["NET/Socket", "P2P", "SHM"]
