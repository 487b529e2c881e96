"""Each way to train runs, validates, saves, resumes and exports on CUDA."""

import random

import pytest

from tests.gpu_path.checks import assert_steady
from tests.null_gpu.observation import growth_in_steps
from tests.support.jobs import job, merged, prompt_learning, write_rows
from tests.support.marks import sampled
from tests.support.training import CLASSIFY, DISTILL, PREFERENCE, pretraining
from tests.support.trees import tree_rows
from trainmaster.planning.gpus import CARDS
from trainmaster.planning.plan import Planner
from trainmaster.planning.presets import PRESETS

pytestmark = pytest.mark.null_gpu

LAYERS = 4
SCHEDULE = {"data": {"validationFraction": 0.2}, "evaluation": {"everySteps": 3, "maxExamples": 10}}
FSDP2, MEGATRON = {"engine": "fsdp2", "tensor": 1}, {"engine": "megatron", "tensor": 1, "pipeline": 1}
REAL_COMPILER = {"backend": "inductor"}


def case(gpus=1, parallelism=FSDP2, model="llama", settings=None, **training):
    stated = {"gpus": gpus, "parallelism": parallelism, "model": {"source": f"pvc://data/{model}"}}
    return merged(stated | {"training": training}, settings or {})


CASES = {
    "h100, tensor, recomputed": case(2, FSDP2 | {"tensor": 2}, settings=REAL_COMPILER, activationCheckpointing="full"),
    "h100, fp8": case(settings=REAL_COMPILER, precision="fp8-mixed"),
    "t4": case(settings=REAL_COMPILER | {"card": "t4"}),
    "a100, lora": case(settings=REAL_COMPILER | {"card": "a100-40gb", "lora": {"merge": True}}),
    "b200, pre-training": case(settings=REAL_COMPILER | {"card": "b200"} | pretraining("llama")),
    "sharded, selective": case(2, FSDP2 | {"keepGathered": False}, activationCheckpointing="selective"),
    "replicated, fp32": case(2, FSDP2 | {"replicate": 2}, precision="fp32"),
    "padded": case(packing=False),
    "uncompiled": case(compile=False, precision="fp16-mixed"),
    "sliding window": case(model="mistral"),
    "gpt2 with dropout": case(model="gpt2", settings={"model": {"config": {"attn_pdrop": 0.1}}}),
    "bert": case(settings=pretraining("bert")),
    "prompts": case(settings=prompt_learning(settings={"encoder": {"type": "lstm"}})),
    "preference": case(2, settings=REAL_COMPILER | PREFERENCE),
    "distill": case(2, settings=DISTILL),
    "classify, lora": case(model="roberta", settings=CLASSIFY | {"lora": {}}),
    "megatron, data": case(2, MEGATRON, settings=REAL_COMPILER),
    "megatron, tensor and pipeline": case(4, MEGATRON | {"tensor": 2, "pipeline": 2}, activationCheckpointing="full"),
    "megatron, virtual, bert": case(2, MEGATRON | {"pipeline": 2, "virtualPipeline": 2}, settings=pretraining("bert")),
    "megatron, context": case(2, MEGATRON | {"context": 2}, settings=pretraining("llama")),
    "megatron, t4": case(1, MEGATRON, "gpt2", {"card": "t4"}, activationCheckpointing="selective"),
}


MOSTLY_REPEATS = (
    "h100, fp8",
    "a100, lora",
    "b200, pre-training",
    "sharded, selective",
    "replicated, fp32",
    "megatron, data",
)


@pytest.mark.parametrize("name", sampled(CASES, *CASES.keys() - MOSTLY_REPEATS))
def test_it_is_steady_and_resumes(on_gpus, name):
    settings = merged(SCHEDULE, CASES[name])
    first = on_gpus(**merged(settings, {"training": {"maxSteps": 6}}))
    assert not first.result.report.warnings
    assert_steady(first.ranks, first.result.report.plan, LAYERS)

    resumed = on_gpus(**merged(settings, {"training": {"maxSteps": 7, "compile": False}}))
    assert resumed.result.column("step") == [1, 2, 3, 4, 5, 6, 7]
    assert [line["event"] for line in resumed.ranks[0]] == ["step", "validation", "save"]
    assert list(resumed.result.folder.glob("model/*.safetensors"))


def planned_layouts(count):
    """What the planner chooses for full-size jobs, as settings for a tiny model on at most four GPUs."""
    rolls, found = random.Random(0), {}
    while len(found) < count:
        gpus, card = rolls.choice([2, 4, 8, 16, 64]), rolls.choice(list(CARDS))
        task = rolls.choice([{"task": "sft"}, {"task": "sft", "lora": {}}, {"task": "pretrain"}])
        spec = job(
            model={"source": None, "preset": rolls.choice([name for name in PRESETS if "bert" not in name])},
            resources={"nodes": max(1, gpus // 8), "gpu": {"type": card, "perNode": min(8, gpus)}},
            training={"globalBatchSize": rolls.choice([64, 256]), "sequenceLength": rolls.choice([1024, 8192])},
            **task,
        ).spec
        verdict = Planner.of(spec).verdict()
        plan = verdict.plan
        degrees = {name: min(2, getattr(plan, name)) for name in ("tensor", "pipeline", "replicate")}
        stated = degrees | {
            "engine": plan.engine,
            "keepGathered": plan.keep_gathered if plan.engine == "fsdp2" else None,
        }
        model = "gpt2" if spec.model.preset == "gpt-124m" else "llama"
        settings = (pretraining(model) if task["task"] == "pretrain" else task) | {"card": card}
        ranks = max(2, degrees["tensor"] * degrees["pipeline"] * degrees["replicate"])
        if verdict.fits:
            kind = (*stated.values(), plan.activation_checkpointing, "lora" if spec.lora else spec.task)
            recomputed = plan.activation_checkpointing
            found.setdefault(kind, case(ranks, stated, model, settings, activationCheckpointing=recomputed))
    return [
        pytest.param(settings, id="-".join(map(str, kind)), marks=[pytest.mark.acceptance] * (number % 3 != 1))
        for number, (kind, settings) in enumerate(found.items())
    ]


@pytest.mark.parametrize("settings", planned_layouts(8))
def test_the_layouts_that_the_planner_chooses_run(on_gpus, settings):
    seen = on_gpus(**merged(merged(SCHEDULE, settings), {"training": {"maxSteps": 6}}))
    assert not seen.result.report.warnings
    assert_steady(seen.ranks, seen.result.report.plan, LAYERS)


def test_passes_of_different_trees_need_no_new_graph_and_no_wait(on_gpus, tmp_path):
    rows = {"data": {"train": [{"source": write_rows(tmp_path / "trees.jsonl", tree_rows(60))}]}}
    seen = on_gpus(**merged(SCHEDULE, case(settings=rows, maxSteps=12, sequenceLength=64, microBatchSize=2)))
    assert_steady(seen.ranks, seen.result.report.plan, LAYERS)
    assert set(growth_in_steps(seen.ranks[0], "graphs")) == {0}
    assert len(set(seen.result.column("computedTokens")) - set(seen.result.column("tokens"))) > 4


@pytest.mark.parametrize("is_sharded", [False, True])
def test_answers_are_written_on_gpus(on_gpus, is_sharded):
    settings = {"data": {"validationFraction": 0.2}, "evaluation": {"generate": {"maxNewTokens": 3, "maxExamples": 5}}}
    shards = ("set_constant", "evaluation.generation:Generation", "is_sharded", is_sharded)
    seen = on_gpus(gpus=2, also=[shards], training={"compile": False}, **settings)
    assert ("f1" in seen.result.report.evaluation.after, seen.result.report.warnings) == (True, None)
    assert seen.ranks[0][-1]["cudnn_plans"] == 0
