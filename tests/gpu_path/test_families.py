"""Each model family, and each kind of adapter, trains and exports on CUDA."""

import pytest

from tests.gpu_path.checks import assert_steady
from tests.support.architectures import FAMILIES, LAYERS, on_rows, save_tiny, token_rows, write_empty_model
from tests.support.jobs import merged, write_rows
from tests.support.marks import in_acceptance, sampled
from trainmaster.planning.presets import PRESETS

pytestmark = pytest.mark.null_gpu
RECOMPUTED = {"training": {"activationCheckpointing": "full"}}
QLORA = {"lora": {"quantize": "nf4", "merge": True}}
ALL_LAYERS_DIFFER = ("gemma4", "nemotron_h")


@pytest.fixture
def tiny(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", token_rows(range(10, 50, 2)))
    return lambda kind: on_rows(save_tiny(kind, tmp_path / kind), rows)


@pytest.mark.parametrize("adapter", [{}, in_acceptance({"lora": {}})], ids=["full", "lora"])
@pytest.mark.parametrize("kind", sampled(FAMILIES.values(), "qwen3_moe", "gemma3", "gpt_oss"))
def test_each_family_runs(on_gpus, tiny, kind, adapter):
    seen = on_gpus(**merged(tiny(kind), RECOMPUTED | adapter))
    result = seen.result
    assert seen.ranks[0][0]["most_variants"] < LAYERS or kind in ALL_LAYERS_DIFFER, (
        "blocks of a kind share their graphs"
    )
    assert (len(result.losses), result.report.plan.checked) == (3, True)
    assert not [text for text in result.report.warnings or () if "ompil" in text]


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", QLORA | {"gpus": 2, "card": "rtx-4090"}),
        in_acceptance("llama", QLORA | {"gpus": 2, "card": "rtx-4090", "backend": "inductor"}),
        ("qwen3_moe", merged(QLORA, {"lora": {"targetModules": ["all-linear", "experts"]}} | RECOMPUTED)),
        ("qwen3_moe", {"card": "a100-80gb", "lora": {"rank": 4, "targetModules": ["experts"]}}),
        in_acceptance("gpt_oss", {"card": "l4", "backend": "inductor"}),
        ("mixtral", RECOMPUTED | {"gpus": 2, "model": {"config": {"output_router_logits": True}}}),
    ],
    ids=[
        "qlora",
        "qlora with kernels",
        "quantized and adapted experts",
        "adapted experts on an a100",
        "experts on an l4",
        "balancing loss",
    ],
)
def test_it_is_steady(on_gpus, tiny, kind, changes):
    schedule = {"data": {"validationFraction": 0.2}, "evaluation": {"everySteps": 3}, "training": {"maxSteps": 6}}
    seen = on_gpus(**merged(merged(tiny(kind), schedule), changes))
    assert_steady(seen.ranks, seen.result.report.plan, LAYERS)


@pytest.mark.acceptance
def test_qlora_of_llama_8b_peaks_under_7_4_gib_loading_included(on_gpus, data, tmp_path):
    rows = [{"input_ids": [number] * 2048, "labels": [number] * 2048} for number in range(1, 9)]
    settings = {
        "model": {
            "source": write_empty_model(tmp_path / "llama", PRESETS["llama3-8b"].config),
            "tokenizer": str(data / "llama"),
        },
        "lora": {"rank": 8, "quantize": "nf4"},
        "data": {"train": [{"source": write_rows(tmp_path / "rows.jsonl", rows)}]},
        "training": {"globalBatchSize": 2, "microBatchSize": 2, "sequenceLength": 2048},
    }
    peak = on_gpus(
        card="rtx-4090", backend="inductor", **merged(settings, RECOMPUTED)
    ).result.report.progress.peak_memory_bytes
    print(f"{peak / 2**30:.2f} GiB")
    assert peak < 7.4 * 2**30
