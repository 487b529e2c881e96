import pytest

from tests.null_gpu.observation import growth_in_steps
from tests.support.architectures import write_empty_model
from tests.support.jobs import write_rows
from tests.support.marks import in_acceptance
from tests.support.training import grpo, reward
from trainmaster.planning.presets import PRESETS

pytestmark = pytest.mark.null_gpu
NEVER_STOPS = {"eos_token_id": 1, "bos_token_id": 1}  # the null GPU writes token 0


@pytest.fixture
def tokenizer(data, tmp_path):
    import transformers

    own = transformers.AutoTokenizer.from_pretrained(data / "llama", eos_token="!")
    own.save_pretrained(tmp_path / "tokenizer")
    return str(tmp_path / "tokenizer")


@pytest.mark.parametrize(
    ("gpus", "card", "more"), [(2, "h100-sxm", {}), in_acceptance(1, "t4", {"lora": {"quantize": "nf4"}})]
)
def test_tokens_are_written_by_graphs_with_no_wait_for_each(on_gpus, data, tmp_path, tokenizer, gpus, card, more):
    config = PRESETS["llama3.2-1b"].config | {"num_hidden_layers": 2, "vocab_size": 512} | NEVER_STOPS
    model = {"source": str(write_empty_model(tmp_path / "source", config)), "tokenizer": tokenizer}
    job = grpo(reward("by_place"), maxNewTokens=320, beta=0.1) | {"training": {"sequenceLength": 640}}
    for lines in on_gpus(gpus=gpus, card=card, model=model, checkpoints={"enabled": False}, **job, **more).ranks:
        assert set(growth_in_steps(lines, "graph_launches")) == {
            320 - 3
        }  # one token from the prompt, two from warm-ups
        assert max(growth_in_steps(lines, "syncs")[1:]) <= 320 // 16 + 3
        assert (lines[-1]["graph_breaks"], lines[-1]["graphs"]) == ([], lines[1]["graphs"])
        assert lines[-1]["reserved"] == lines[1]["reserved"]


@pytest.mark.acceptance
@pytest.mark.timeout(1800)
def test_llama_3_8b_with_lora_keeps_to_its_plan(on_gpus, tmp_path, tokenizer):
    model = {
        "source": str(write_empty_model(tmp_path / "source", PRESETS["llama3-8b"].config | NEVER_STOPS)),
        "tokenizer": tokenizer,
    }
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"{number}" + " x" * 250} for number in range(32)])
    job = grpo(reward("by_place"), generations=8, maxNewTokens=512) | {"data": {"train": [{"source": rows}]}}
    job |= {"training": {"maxSteps": 2, "globalBatchSize": 32, "sequenceLength": 1024}, "lora": {}}
    observed = on_gpus(
        backend="inductor", also=[("unlike_answers",)], model=model, checkpoints={"enabled": False}, **job
    )
    plan, last = observed.result.report.plan, observed.ranks[0][-1]
    planned = sum(plan.memory_bytes.model_dump().values()) - plan.memory_bytes.context
    print(f"Planned {planned >> 20} MiB, allocated {last['allocated'] >> 20}, reserved {last['reserved'] >> 20}")
    assert 0.6 * planned < last["allocated"] < planned, "a micro-batch takes whole groups, and so is seldom full"
    assert (last["retries"], last["graph_breaks"], observed.result.report.warnings) == (0, [], None)
