import json
import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from tests.support.jobs import job, manifest, merged
from tests.support.paths import ROOT, external
from tests.unit.simulation import Simulation
from trainmaster.api.documents import dump_documents
from trainmaster.api.manifest import load_jobs
from trainmaster.api.reasons import Failure
from trainmaster.cli.main import app
from trainmaster.planning.advice import admit
from trainmaster.planning.gpus import CARDS
from trainmaster.planning.plan import Planner
from trainmaster.planning.presets import PRESETS
from trainmaster.planning.stepping_down import can_step_down

EXAMPLES = [*sorted(ROOT.glob("examples/**/*.yaml")), *sorted(external("examples").glob("*.yaml"))]


def on(preset, count, card, **more):
    return {
        "model": {"source": None, "preset": preset},
        "resources": {"nodes": max(1, count // 8), "gpu": {"type": card, "perNode": min(8, count)}},
        "training": {"sequenceLength": 4096, "globalBatchSize": 64},
    } | more


@pytest.fixture
def plan(tmp_path):
    def run(*arguments, **changes):
        (tmp_path / "job.yaml").write_text(dump_documents([manifest(**changes)]))
        return CliRunner().invoke(app, ["plan", str(tmp_path / "job.yaml"), *arguments], catch_exceptions=False)

    return run


@pytest.mark.parametrize("file", EXAMPLES, ids=lambda file: file.stem)
def test_every_example_plans_and_fits(file):
    for each in load_jobs(file):
        done = CliRunner().invoke(app, ["plan", str(file), "-o", "json", "--job", each.metadata.name])
        assert (done.exit_code, json.loads(done.stdout)["fits"]) == (0, True)


@pytest.mark.parametrize(
    ("preset", "lora", "count", "card", "fits"),
    [
        ("llama3-8b", None, 1, "h100-sxm", True),
        ("llama3-8b", None, 1, "l40s", False),
        ("llama3-8b", None, 2, "a100-40gb", False),
        ("llama3-8b", None, 8, "a100-40gb", True),
        ("llama3-70b", None, 8, "h100-sxm", False),
        ("llama3-70b", None, 64, "h100-sxm", True),
        ("llama3-70b", {}, 1, "h100-sxm", False),
        ("llama3-70b", {}, 8, "h100-sxm", True),
    ],
)
def test_what_fits(plan, preset, lora, count, card, fits):
    done = plan("-o", "json", **on(preset, count, card, lora=lora))
    assert (json.loads(done.stdout)["fits"], done.exit_code) == (fits, 0 if fits else 1)


def test_the_operator_refuses_before_any_pod_and_its_advice_works():
    sim = Simulation(**on("llama3-8b", 1, "l40s")).settle()
    assert (sim.state, sim.children) == (("Failed", "DoesNotFit"), [])
    assert "lora: {}" in sim.status.message
    count = int(re.search(r"use (\d+) GPUs", sim.status.message)[1])
    assert sim.edit(resources={"gpu": {"perNode": count}}).status.phase == "Starting"
    assert not any("tight" in warning for warning in sim.status.warnings or ())


def test_a_job_that_is_merely_close_runs_with_a_warning():
    settings = on("llama3-8b", 1, "h100-sxm", optimizer={"offload": False})
    least = Planner.of(job(**settings).spec).verdict().plan.memory_per_gpu
    sim = Simulation(**settings).edit(resources={"gpu": {"memory": least}})
    assert sim.status.phase == "Starting"
    assert any("Memory is tight" in warning for warning in sim.status.warnings)


def test_a_config_at_hand_is_read_and_without_the_trainer_an_unknown_architecture_is_unchecked(
    plan, tmp_path, monkeypatch
):
    monkeypatch.setattr("trainmaster.cli.plan.find_spec", lambda _: None)
    settings = on(None, 1, "t4") | {"model": {"source": str(tmp_path)}}
    for kind, code, words in (("llama", 1, "does not fit"), ("mamba", 0, "has not been checked")):
        (tmp_path / "config.json").write_text(json.dumps(PRESETS["llama3-8b"].config | {"model_type": kind}))
        done = plan(**settings)
        assert (done.exit_code, words in done.stdout) == (code, True)


def test_suggest_lists_the_fewest_gpus_that_fit(plan):
    suggestions = json.loads(plan("--suggest", "-o", "json", **on("llama3-8b", 1, "l4")).stdout)["suggestions"]
    fewest = {each["type"]: each["gpus"] for each in suggestions}
    assert (fewest["b200"], fewest["a100-40gb"]) == (1, 8)
    assert re.search(
        r"optimizer .*█.*Host memory.*8 a100-40gb", plan("--suggest", **on("llama3-8b", 1, "l4")).stdout, re.S
    )


def test_stepping_down_goes_from_the_micro_batch_to_recomputation_and_leaves_what_is_stated():
    spec = job(**on("llama3.2-1b", 1, "h200")).spec
    plans = [Planner.of(spec).verdict(steps).plan for steps in range(11)]
    sizes = [plan.micro_batch_size for plan in plans]
    assert sizes == sorted(sizes, reverse=True)
    assert all(plan.activation_checkpointing == "none" for plan in plans if plan.micro_batch_size > 1)
    assert (sizes[0] > 1, sizes[-1], plans[-1].activation_checkpointing) == (True, 1, "offloaded")
    assert (plans[-1].offload_optimizer, any(each.offload_optimizer for each in plans[:6])) == (True, False)
    assert (can_step_down(spec, plans[0]), can_step_down(spec, plans[-1])) == (True, False)
    stated = job(**on("llama3.2-1b", 1, "h200", training={"microBatchSize": 2})).spec
    assert Planner.of(stated).verdict(9).plan.micro_batch_size == 2


def test_the_estimates_for_llama_on_two_cards_are_near_what_the_allocator_took():
    training = {"sequenceLength": 1024, "globalBatchSize": 4, "microBatchSize": 1, "activationCheckpointing": "full"}
    settings = on("llama3-8b", 2, "h100-sxm", training=training, parallelism={"tensor": 1, "keepGathered": False})
    plan = Planner.of(job(**settings).spec).verdict().plan
    allocated = sum(plan.memory_bytes.model_dump(exclude={"context"}).values())
    assert 0.97 <= allocated / (65.71 * 2**30) <= 1.1
    assert 0.97 <= (plan.reserved_bytes - plan.memory_bytes.context) / (74.07 * 2**30) <= 1.1


def test_a_plan_with_room_to_spare_has_room_for_the_allocators_cache():
    for memory in range(36, 80, 2):
        settings = on("llama3-70b", 64, "h100-sxm")
        settings["resources"]["gpu"]["memory"] = f"{memory}Gi"
        verdict = Planner.of(job(**settings).spec).verdict()
        assert verdict.is_close or verdict.plan.reserved_bytes < memory << 30


def optional(*values):
    return st.sampled_from([None, None, *values])


JOBS = st.builds(
    lambda preset, count, card, parallelism, training, lora: (
        job(
            **on(preset, count, card, parallelism=parallelism, training=training, lora=lora),
            task="sft" if lora is not None else "pretrain",
        ).spec
    ),
    st.sampled_from(list(PRESETS)),
    st.sampled_from([1, 2, 3, 6, 8, 16, 24, 64]),
    st.sampled_from(list(CARDS)),
    st.fixed_dictionaries(
        {"engine": optional("fsdp2", "megatron"), "tensor": optional(1, 2), "pipeline": optional(1, 2)}
    ),
    st.fixed_dictionaries(
        {
            "globalBatchSize": st.sampled_from([6, 48, 192]),
            "sequenceLength": optional(512, 8192),
            "microBatchSize": optional(1, 4),
            "activationCheckpointing": optional("none", "full"),
        }
    ),
    optional({}),
)


def verdict_of(planner):
    try:
        return planner.verdict()
    except Failure:
        return None


@settings(max_examples=300)
@given(JOBS)
def test_a_chosen_layout_obeys_the_engines_and_the_spec(spec):
    planner = Planner.of(spec)
    if not (verdict := verdict_of(planner)):
        return
    plan, shape = verdict.plan, planner.shape
    assert plan.tensor * plan.pipeline * plan.context * plan.data_parallel == spec.resources.ranks
    assert shape.heads % plan.tensor == shape.kv_heads % plan.tensor == shape.layers % plan.pipeline == 0
    assert plan.data_parallel % plan.replicate == shape.heads % (plan.tensor * plan.context) == 0
    assert spec.parallelism.tensor or spec.resources.ranks_per_node % plan.tensor == 0
    assert plan.replicate == 1 if plan.engine == "megatron" else plan.pipeline == 1
    assert (
        (plan.engine, plan.tensor) == ("fsdp2", 1)
        if spec.lora
        else spec.training.global_batch_size % plan.data_parallel == 0
    )
    stated = spec.parallelism.stated() | spec.training.stated()
    assert all(plan.to_json()[key] == value for key, value in stated.items() if key in plan.to_json())


@given(JOBS, st.integers(1, 200), st.integers(0, 200))
def test_more_memory_never_turns_a_fit_into_a_refusal(spec, gibibytes, more):
    planner = Planner.of(spec)
    small, large = (
        verdict_of(replace(planner, hardware=replace(planner.hardware, memory=size << 30)))
        for size in (gibibytes, gibibytes + more)
    )
    assert (small is None) == (large is None)
    assert small is None or large.fits or not small.fits


def of_the_hub(name, gpus, length=4096, **more):
    settings = on(None, gpus, "h100-sxm") | {
        "model": {"source": f"hf://{name}"},
        "training": {"sequenceLength": length},
    }
    return Planner.of(job(**merged(settings, more)).spec)


@pytest.mark.parametrize(
    ("planner", "expected"),
    [
        (of_the_hub("Qwen/Qwen3-30B-A3B", 8), {"expert": 8}),
        (of_the_hub("openai/gpt-oss-120b", 8, lora={}), {"expert": 8}),
        (of_the_hub("meta-llama/Llama-3.1-8B", 8, 131_072), {"context": 2}),
        (of_the_hub("meta-llama/Llama-3.1-8B", 8), {}),
        (of_the_hub("meta-llama/Llama-3.1-8B", 1), {"offloadOptimizer": True}),
        (of_the_hub("meta-llama/Llama-3.1-8B", 1, 131_072, lora={}), {"activationCheckpointing": "offloaded"}),
        (of_the_hub("HuggingFaceTB/SmolLM2-135M", 8, 512, training={"globalBatchSize": 8}), {}),
        (of_the_hub("gpt2", 8, 1024), {}),
    ],
)
def test_it_splits_and_offloads_only_what_it_must(planner, expected):
    plan, plain = admit(planner).plan.to_json(), dict.fromkeys(("tensor", "pipeline", "context", "expert"), 1)
    expected = plain | {"engine": "fsdp2", "offloadOptimizer": False} | expected
    assert {key: plan[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("name", "gpus", "changes", "words"),
    [
        ("Qwen/Qwen3-30B-A3B", 8, {"parallelism": {"expert": 3}}, "128 experts. Use 1, 2, 4 or 8."),
        ("Qwen/Qwen3-30B-A3B", 6, {"parallelism": {"expert": 4}}, "6 ranks that hold a copy of the model. Use 1 or 2."),
        (
            "Qwen/Qwen2.5-7B",
            8,
            {"parallelism": {"engine": "fsdp2", "context": 8}},
            "28 attention heads.* Use 1, 2 or 4.",
        ),
        ("Qwen/Qwen2.5-7B", 8, {"parallelism": {"expert": 2}}, "has no experts"),
        ("openai/gpt-oss-20b", 8, {"parallelism": {"context": 2}}, "cannot be packed"),
        (
            "Qwen/Qwen2.5-7B",
            8,
            {"parallelism": {"pipeline": 2}, "optimizer": {"name": "muon"}},
            "only the fsdp2 engine",
        ),
        (
            "Qwen/Qwen3-4B",
            1,
            {"resources": {"gpu": {"memory": "48Gi"}, "memory": "32Gi"}},
            "optimizer.name to adamw8bit",
        ),
    ],
)
def test_what_cannot_work_is_refused_with_what_can(name, gpus, changes, words):
    with pytest.raises(Failure, match=words):
        admit(of_the_hub(name, gpus, **changes))
