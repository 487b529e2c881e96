"""What the CUDA path must not do, beyond failing to run."""

import json
import os
import subprocess
import sys
from functools import partial

import pytest

from tests.gpu_path.test_layouts import FSDP2, MEGATRON, SCHEDULE, case
from tests.null_gpu.cards import card
from tests.support import hooks
from tests.support.jobs import manifest, merged, with_faults
from tests.support.paths import ROOT
from tests.support.training import PREFERENCE, SHORT_RUN
from trainmaster.api.documents import dump_documents

pytestmark = pytest.mark.null_gpu


@pytest.fixture
def run(data, outputs, tmp_path):
    """Through the command and a real supervisor."""

    def run(variables, gpus=1, **changes):
        spec = merged(SHORT_RUN | {"resources": {"gpu": {"perNode": gpus}}}, changes)
        (tmp_path / "job.yaml").write_text(dump_documents([manifest(**spec)]))
        command = [
            "-m",
            "trainmaster",
            "run",
            tmp_path / "job.yaml",
            f"--volume=data={data}",
            f"--volume=models={outputs}",
        ]
        environment = os.environ | card("h100-sxm", gpus) | variables
        done = subprocess.run([sys.executable, *command], env=environment, capture_output=True, text=True)
        return done, json.loads((outputs / "demo/run.json").read_text())

    return run


@pytest.fixture
def no_compiler(tmp_path):
    """As in an image without gcc, which Triton needs."""
    caches = {name: str(tmp_path / name) for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")}
    return caches | {"CC": "/bin/false"}


def test_when_compiling_fails_the_run_goes_on_uncompiled_and_says_so(run, no_compiler):
    done, record = run(no_compiler)
    assert done.returncode == 0, done.stderr
    assert (record["plan"]["compiled"], record["result"]["step"]) == (False, 4)
    assert record["warnings"][0].startswith("Compiling failed, so the model runs uncompiled")


def test_compiling_that_was_asked_for_fails_by_its_name(train, no_compiler):
    settings = {"resources": {"gpu": {}}, "training": {"compile": True}}
    assert "training.compile" in train(environment=no_compiler, expect="CompileFailed", **settings).message


def test_blocks_that_the_compiler_passes_over_are_a_warning(train):
    result = train(resources={"gpu": {}}, hook=partial(hooks.limit_graphs, 0))
    assert "4 of the model's 4 blocks ran uncompiled" in result.report.warnings[0]


@pytest.mark.acceptance
def test_a_layout_that_the_trainer_chooses_gets_its_variables(run, tmp_path):
    """The operator cannot know that this model in a folder will have a tensor split."""
    faults = with_faults({"*": [["choose_megatron_with_a_tensor_split"], ["write_variables", str(tmp_path / "seen")]]})
    done, record = run({}, 2, env=faults, training={"compile": False})
    assert done.returncode == 0, done.stderr
    assert (record["plan"]["engine"], record["plan"]["tensor"]) == ("megatron", 2)
    assert json.loads((tmp_path / "seen").read_text())["CUDA_DEVICE_MAX_CONNECTIONS"] == "1"


def test_a_background_save_pins_what_the_plan_says(on_gpus):
    wide = {"model": {"init": "random", "config": {"intermediate_size": 33_000}}}  # just past a power of two
    seen = on_gpus(**case(settings=wide, compile=False), checkpoints={"everySteps": 1})
    state = 12 * seen.result.report.plan.parameters
    assert state <= seen.ranks[0][-1]["pinned_bytes"] <= 1.01 * state
    assert seen.result.report.plan.pinned_memory == f"{-(-state // 2**20)}Mi"


def test_each_megatron_rank_holds_only_its_share_of_a_save(on_gpus):
    seen = on_gpus(**case(4, MEGATRON, compile=False, globalBatchSize=8))
    (checkpoint,) = seen.result.folder.glob("checkpoints/*")
    written = [sum(file.stat().st_size for file in checkpoint.glob(f"__{rank}_*")) for rank in range(4)]
    assert max(written) < 0.5 * sum(written)
    assert max(lines[-1]["pinned_bytes"] for lines in seen.ranks) < 1024


def test_fp8_leaves_out_the_layers_that_the_tensor_split_makes_too_narrow(on_gpus):
    seen = on_gpus(**case(2, FSDP2 | {"tensor": 2}, precision="fp8-mixed", compile=False))
    assert seen.result.report.warnings[0].startswith("8 of 28 layers stay in bf16")


@pytest.mark.acceptance
def test_a_restart_on_another_node_compiles_nothing_on_any_gpu(on_gpus, tmp_path):
    settings = merged(SCHEDULE, case(2)) | {"backend": "inductor"}
    key = {"TRAINMASTER_COMPILE_CACHE_KEY": "only ours"}
    first = on_gpus(environment=key, **merged(settings, {"training": {"maxSteps": 3}}))
    assert all(lines[-1]["graphs"] >= 4 for lines in first.ranks), "for training and for validation"
    again = on_gpus(environment=key | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "empty")}, **settings)
    assert [(lines[-1]["graphs"] >= 4, lines[-1]["cache_misses"]) for lines in again.ranks] == [(True, 0)] * 2


def test_no_reference_model_is_held_while_training(on_gpus):
    wide = {"model": {"init": "random", "config": {"intermediate_size": 33_000}}} | PREFERENCE
    settings = case(settings=wide, compile=False)
    dpo, simpo = (on_gpus(loss, preference={"loss": loss}, **settings) for loss in ("dpo", "simpo"))
    assert dpo.ranks[0][-1]["allocated"] < simpo.ranks[0][-1]["allocated"] + dpo.result.report.plan.parameters / 4


def test_the_tests_for_real_gpus_start():
    command = [
        "-m",
        "pytest",
        "-m",
        "gpu",
        "tests/trainer/test_gpu.py",
        "-k",
        "eager",
        "-p",
        "no:cacheprovider",
    ]
    done = subprocess.run([sys.executable, *command], cwd=ROOT, capture_output=True, text=True)
    assert "1 passed" in done.stdout, done.stdout[-3000:]
