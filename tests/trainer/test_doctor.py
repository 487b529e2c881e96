import json
import shutil
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.jobs import merged
from tests.support.paths import TRAINMASTER
from trainmaster_trainer.tools.doctor import host
from trainmaster_trainer.tools.doctor.inputs import WINDOW
from trainmaster_trainer.tools.doctor.jobs import Command, Workplace
from trainmaster_trainer.tools.doctor.nccl import transports
from trainmaster_trainer.tools.doctor.trials import long_sequence, trials

pytestmark = pytest.mark.slow
SAMPLE = ("save and resume", "QLoRA, two GPUs", "DPO", "GRPO", "LoRA on experts", "images")


def cpu_sized(trial):
    if trial.is_timed:
        model = {"config": {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 512}}
        return replace(trial, spec=merged(trial.spec, {"model": model, "training": {"sequenceLength": 32}}))
    return long_sequence(2048) if "long" in trial.name else trial


TRIALS = {trial.name: cpu_sized(trial) for trial in trials(2, has_fp8=False) if not trial.obstacle}


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_without_a_gpu_it_says_so():
    done = subprocess.run([TRAINMASTER, "doctor", "-o", "json"], capture_output=True, text=True)
    report = json.loads(done.stdout)
    assert (done.returncode, report["ok"], report["checks"][-1]["status"]) == (1, False, "failed")
    assert "No GPU" in report["checks"][-1]["found"]
    assert report["checks"][-1]["change"] in done.stderr


@pytest.fixture
def on_cpu(train, tmp_path):
    """Makes a trial in bf16, with a rank for each GPU. `fault` changes the job, and not its reference."""

    def make(name, fault=None, afterwards=None):
        def run(spec):
            ranks, spec = spec["resources"]["gpu"]["perNode"], merged(spec, {"resources": None} | (fault or {}))
            spec["training"] = {"precision": "bf16-mixed"} | spec["training"] | {"compile": False}
            spec["optimizer"].pop("offload", None)  # which a job without a GPU warns of
            spec["data"].setdefault("train", None)
            spec["model"].setdefault("source", None)
            train(ranks=ranks, base={}, **spec)
            if afterwards:
                afterwards(Path(spec["output"]["location"]))

        return TRIALS[name].check(Workplace(Path(tempfile.mkdtemp(dir=tmp_path)), run))

    return make


@pytest.mark.parametrize(
    "name", [each if each in SAMPLE else pytest.param(each, marks=pytest.mark.acceptance) for each in TRIALS]
)
def test_a_trial_passes_in_bf16_with_room_to_spare(on_cpu, name):
    check = on_cpu(name)
    assert check.status == "ok", check
    assert check.figures.get("tensorError", 0) < 0.04


def edit_weights(file, ending, edit):
    tensors = load_file(file)
    edit(next(tensor for name, tensor in sorted(tensors.items()) if name.endswith(ending)))
    save_file(tensors, file, {"format": "pt"})


def test_one_gradient_that_is_a_tenth_off_is_named(on_cpu):
    def scale(output):
        edit_weights(output / "model/model.safetensors", "1.self_attn.k_proj.weight", lambda each: each.mul_(1.1))

    check = on_cpu("packing", afterwards=scale)
    assert (check.status, check.change) == ("failed", "Set training.packing to false.")
    assert "layers.1.self_attn.k_proj" in check.found


@pytest.mark.acceptance
def test_a_gradient_in_the_idle_expert_is_named(on_cpu):
    def soil(output):
        edit_weights(output / "model/model.safetensors", "experts.7.down_proj.weight", lambda each: each[0].add_(100))

    check = on_cpu("experts", afterwards=soil)
    assert (check.status, "down_proj[7]" in check.found) == ("failed", True), check


@pytest.mark.acceptance
def test_a_window_that_is_one_token_too_wide_fails(on_cpu):
    check = on_cpu("sliding window", {"model": {"config": {"sliding_window": WINDOW + 1}}})
    assert (check.status, check.figures["tensorError"] > check.figures["tensorTolerance"]) == ("failed", True)


@pytest.mark.acceptance
def test_answers_that_came_from_other_weights_than_the_exports_fail(on_cpu):
    def put_back(output):
        shutil.copy(output.parent / "model/model.safetensors", output / "model")

    check = on_cpu("generation", afterwards=put_back)
    assert check.status == "failed"
    assert check.figures["tokenErrorBefore"] < check.figures["tokenTolerance"] < check.figures["tokenErrorAfter"]


def test_a_trial_for_which_no_time_is_left_is_named_as_unfinished(tmp_path):
    check = TRIALS["packing"].check(Workplace(tmp_path, Command({}, deadline=0)))
    assert (check.status, check.change) == ("unfinished", "Run it alone, with --only 'packing'.")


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
