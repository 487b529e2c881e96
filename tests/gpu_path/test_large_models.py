"""Expert and context parallelism, the lean optimizers and offloading, on CUDA."""

import pytest

from tests.gpu_path.checks import assert_steady
from tests.support.architectures import LAYERS, on_rows, save_tiny, token_rows
from tests.support.jobs import merged, write_rows
from tests.support.marks import sampled

pytestmark = pytest.mark.null_gpu
ON_EXPERTS = {"lora": {"rank": 4, "targetModules": ["all-linear", "experts"]}}
WITH_KERNELS = {"backend": "inductor"}


def case(kind, gpus, layout, recomputation="none", **more):
    training = {"maxSteps": 6, "microBatchSize": 4, "activationCheckpointing": recomputation}
    schedule = {"data": {"validationFraction": 0.2}, "evaluation": {"everySteps": 3}}
    return kind, merged({"gpus": gpus, "parallelism": layout, "training": training} | schedule, more)


CASES = {
    "experts, with kernels": case("qwen3_moe", 2, {"expert": 2}, "full", **WITH_KERNELS),
    "experts, sharded, muon": case("mixtral", 4, {"expert": 2}, "selective", optimizer={"name": "muon"}),
    "experts, lora": case("gpt_oss", 2, {"expert": 2}, card="a100-80gb", **ON_EXPERTS),
    "experts, qlora": case("qwen3_moe", 2, {"expert": 2}, "full", **merged(ON_EXPERTS, {"lora": {"quantize": "nf4"}})),
    "experts, context": case("qwen3_moe", 2, {"expert": 2, "context": 2}, "offloaded"),
    "context, with kernels": case("mistral", 2, {"context": 2}, "full", **WITH_KERNELS),
    "context, t4": case("llama", 4, {"context": 4}, card="t4"),
    "8 bits, offloaded": case("llama", 2, {}, "offloaded", optimizer={"name": "adamw8bit", "offload": True}),
    "8 bits, with kernels": case("llama", 1, {}, optimizer={"name": "adamw8bit"}, **WITH_KERNELS),
}


@pytest.mark.parametrize(
    "name", sampled(CASES, "experts, with kernels", "experts, sharded, muon", "experts, context", "8 bits, offloaded")
)
def test_it_is_steady_and_resumes(on_gpus, tmp_path, name):
    (kind, changes), rows = CASES[name], write_rows(tmp_path / "rows.jsonl", token_rows(range(10, 50, 2)))
    settings = merged(on_rows(save_tiny(kind, tmp_path / kind), rows), changes)
    seen = on_gpus(**settings)
    plan = seen.result.report.plan
    assert not [text for text in seen.result.report.warnings or () if "padded" not in text]
    # Recomputing a block adds no wait.
    assert_steady(seen.ranks, plan, LAYERS, syncs=1 + LAYERS * (plan.expert > 1))

    resumed = on_gpus(**merged(settings, {"training": {"maxSteps": 7, "compile": False}}))
    assert resumed.result.column("step") == [1, 2, 3, 4, 5, 6, 7]
