"""KTO, reward models, embeddings, lists of labels and DoRA on CUDA."""

import pytest

from tests.gpu_path.checks import assert_settled
from tests.support.jobs import merged, read_rows, write_rows
from tests.support.marks import sampled
from tests.support.training import EMBED, KTO, REWARD

pytestmark = pytest.mark.null_gpu
BERT, DORA = {"model": {"source": "pvc://data/bert"}}, {"variant": "dora"}
CASES = {
    "kto, dora, two GPUs": merged(KTO, {"lora": DORA | {"quantize": "nf4"}, "gpus": 2}),
    "reward": REWARD,
    "reward, encoder, t4": merged(REWARD, BERT | {"card": "t4"}),
    "embed, encoder, two GPUs": merged(EMBED, BERT | {"gpus": 2}),
    "embed, dora, with kernels": merged(EMBED, {"lora": DORA, "backend": "inductor"}),
    "multiLabel": {"task": "classify", "label": lambda number: ["a", "b", "c"][: number % 4]},
    "regression": {"task": "classify", "label": lambda number: number / 7},
}


@pytest.mark.parametrize(
    "name", sampled(CASES, "kto, dora, two GPUs", "reward", "embed, encoder, two GPUs", "multiLabel")
)
def test_a_step_waits_for_the_gpu_once_and_compiles_nothing_new(on_gpus, data, tmp_path, name):
    settings = dict(CASES[name])
    if label := settings.pop("label", None):
        rows = [
            {"text": row["question"], "label": label(number)}
            for number, row in enumerate(read_rows(data / "six.jsonl"))
        ]
        settings["data"] = {"train": [{"source": write_rows(tmp_path / "rows.jsonl", rows)}]}
    common = {"training": {"maxSteps": 6, "microBatchSize": 1}, "evaluation": {"everySteps": 3}}
    seen = on_gpus(
        **merged(settings | common, {"data": {"validation": settings["data"]["train"], "allowOverlap": True}})
    )
    assert seen.result.report.plan.compiled and not seen.result.report.warnings
    assert_settled(seen.ranks)
