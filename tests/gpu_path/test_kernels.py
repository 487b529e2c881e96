"""Which kernels the CUDA path calls, and with how much memory."""

import json
import os
import subprocess
import sys
from functools import partial

import pytest

from tests.null_gpu.cards import card
from tests.support import hooks
from tests.support.architectures import LAYERS, PUBLISHED_HEADS, on_rows, save_tiny, token_rows, write_empty_model
from tests.support.jobs import merged, write_rows
from tests.support.marks import in_acceptance
from tests.support.paths import ROOT
from tests.support.training import FORK_SERVER, on_file, pretraining
from trainmaster.planning.presets import PRESETS

pytestmark = pytest.mark.null_gpu
FUSED = ("aten::_flash_attention_forward", "aten::_efficient_attention_forward", "aten::_cudnn_attention_forward")
LENGTH = 1000


def attention_of(file):
    """How many fused calls there were, and the operators that were given a length-by-length tensor."""
    events = json.loads(file.read_text())
    sizes = ((name, shape) for name, shapes in events for shape in shapes if len(shape) > 1)
    square = {name for name, shape in sizes if type(shape[-1]) is int and shape[-2] == shape[-1] >= 699}
    return sum(name in FUSED for name, _ in events), square


@pytest.mark.parametrize(
    ("kind", "gpu", "is_even"),
    [
        ("gemma3_text", "h100-sxm", True),
        ("gemma3_text", "t4", False),
        ("gemma4_text", "a100-80gb", False),
        ("deepseek_v3", "a100-80gb", False),
        in_acceptance("gemma3_text", "a100-80gb", False),
        in_acceptance("gemma4_text", "h100-sxm", True),
        in_acceptance("gemma4_text", "t4", False),
        in_acceptance("deepseek_v3", "h100-sxm", True),
        in_acceptance("deepseek_v3", "t4", False),
    ],
)
def test_published_heads_take_one_fused_call_for_each_layer(on_gpus, tmp_path, kind, gpu, is_even):
    source = save_tiny(kind, tmp_path / kind, **PUBLISHED_HEADS[kind])
    settings = on_rows(source, write_rows(tmp_path / "rows.jsonl", token_rows((700, 12, 200, 33))))
    if is_even:
        settings = {"task": "pretrain", "model": {"source": source}, "data": on_file("text.txt")}
    training = {"maxSteps": 1, "sequenceLength": LENGTH, "globalBatchSize": 4, "microBatchSize": 4}
    settings = merged(settings, {"training": training | {"activationCheckpointing": "none"}})
    seen = on_gpus(card=gpu, also=[("record_first_step", tmp_path / "operators")], **settings)
    assert attention_of(tmp_path / "operators") == (LAYERS, set())
    assert (seen.ranks[0][-1]["graph_breaks"], seen.result.report.plan.compiled) == ([], True)


def test_padded_batches_with_grouped_keys_hold_no_scores_on_a_t4(on_gpus, tmp_path):
    source = save_tiny("llama", tmp_path / "llama", max_position_embeddings=LENGTH)
    settings = on_rows(source, write_rows(tmp_path / "rows.jsonl", token_rows((700, 12, 200, 33))), steps=1)
    settings["training"] |= {"sequenceLength": LENGTH, "microBatchSize": 4, "packing": False, "compile": False}
    on_gpus(card="t4", also=[("record_first_step", tmp_path / "operators")], **settings)
    assert attention_of(tmp_path / "operators") == (LAYERS, set())


@pytest.mark.acceptance
@pytest.mark.parametrize("shared", [False, True])
def test_one_long_row_among_short_ones_keeps_to_the_plan_on_a_t4(on_gpus, tmp_path, shared):
    rows = token_rows((29 if shared else 34,) * 60 + (2048,))
    for row in rows[:60] if shared else ():  # with shared prefixes, the plan is for a pass that is full of keys too
        row.update(input_ids=[9] * 300 + row["input_ids"], labels=[-100] * 300 + row["labels"])
    source = write_empty_model(tmp_path / "llama", PRESETS["llama3.2-1b"].config)
    seen = on_gpus(
        card="t4",
        backend="inductor",
        model={"source": source, "tokenizer": "pvc://data/llama"},
        lora={},
        data={"train": [{"source": write_rows(tmp_path / "rows.jsonl", rows)}]},
        training={"maxSteps": 2, "globalBatchSize": 61, "sequenceLength": 2048, "microBatchSize": 2}
        | {"sharePrefixes": shared, "activationCheckpointing": "none"},
    )
    planned = sum(seen.result.report.plan.memory_bytes.model_dump(exclude={"context"}).values())
    print(f"{(peak := seen.ranks[0][-1]['allocated']) / 2**20:.0f} MiB, planned {planned / 2**20:.0f}")
    assert peak == pytest.approx(planned, rel=0.1)


def test_cudnn_attention_runs_only_in_the_steps_of_pretraining(on_gpus):
    """A teacher's and the answers' shapes vary, and each would cost a plan."""
    seen = on_gpus(
        **pretraining("llama", model={"init": "random", "config": {"head_dim": 64}}, training={"compile": False})
    )
    assert seen.ranks[0][0]["cudnn_plans"] > 0
    answers = {"data": {"validationFraction": 0.2}, "evaluation": {"generate": {"maxNewTokens": 3, "maxExamples": 1}}}
    model = {"init": "random", "config": {"head_dim": 64}}
    seen = on_gpus("answers", model=model, training={"compile": False, "maxSteps": 1}, **answers)
    assert seen.ranks[0][-1]["cudnn_plans"] == 0


def _exit_code(function, *arguments):
    process = FORK_SERVER.Process(target=function, args=arguments)
    process.start()
    process.join()
    return process.exitcode


def _copy_from_where_a_save_was_staged(unregisters):
    import ctypes
    import mmap

    import torch

    from trainmaster_trainer.engines.fsdp2.staging import HostCopy

    if not unregisters:
        torch.cuda.cudart().cudaHostUnregister = lambda _: 0
    size = 1 << 24
    address = (
        HostCopy(on_gpu=True).of({"state": torch.empty(size, dtype=torch.uint8, device="cuda")})["state"].data_ptr()
    )
    # As the weights of the model that is scored after training come to lie there.
    (remap := ctypes.CDLL(None).mmap).restype = ctypes.c_size_t
    protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    assert remap(ctypes.c_size_t(address), ctypes.c_size_t(size), protection, flags, -1, 0) == address
    torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8).cuda()


def test_a_saves_host_memory_is_unregistered_before_it_is_unmapped():
    assert _exit_code(_copy_from_where_a_save_was_staged, True) == 0
    assert _exit_code(_copy_from_where_a_save_was_staged, False) == -6, "the null GPU aborts"


def _note_kernels(file):
    import torch

    torch.backends.cuda.matmul.allow_tf32 = True  # as in NVIDIA's images

    def note():
        backends = torch.backends
        has_tf32 = backends.cuda.matmul.allow_tf32 or backends.cudnn.allow_tf32
        file.write_text(json.dumps([has_tf32, torch.nn.attention.current_flash_attention_impl()]))

    hooks._intercept("training.trainer:Trainer.train_step", 1, None, note)


FLASH_ATTENTION_3 = """
import torch

def forward(query, *_):
    if {is_broken}:
        raise RuntimeError("no kernel image is available")
    log_sums = query.new_empty(query.shape[1], len(query), dtype=torch.float32)
    return torch.empty_like(query), log_sums, None, None

torch.ops.flash_attn_3.fwd, torch.ops.flash_attn_3.bwd = forward, lambda *_: None
"""


def _with_flash_attention_3(folder):
    sys.path.append(str(folder))
    _note_kernels(folder / "kernels")


@pytest.mark.parametrize(
    ("gpu", "is_broken", "config", "expected"),
    [
        ("h100-sxm", False, {}, "FA3"),
        ("h100-sxm", True, {}, None),
        ("h100-sxm", False, {"attention_dropout": 0.1}, None),
        in_acceptance("a100-80gb", False, {}, None),
    ],
)
def test_tf32_is_off_and_hopper_takes_flash_attention_3_where_it_works(
    train, tmp_path, gpu, is_broken, config, expected
):
    (tmp_path / "flash_attn_interface.py").write_text(FLASH_ATTENTION_3.format(is_broken=is_broken))
    settings = {"resources": {"gpu": {}}, "model": {"config": config}, "training": {"compile": False, "maxSteps": 1}}
    train(hook=partial(_with_flash_attention_3, tmp_path), environment=card(gpu, 1), **settings)
    assert json.loads((tmp_path / "kernels").read_text()) == [False, expected]


def test_tritons_interpreter_gets_each_experts_products():
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(
        [sys.executable, "-m", "tests.gpu_path.interpreted"], cwd=ROOT, env=environment, text=True, capture_output=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
