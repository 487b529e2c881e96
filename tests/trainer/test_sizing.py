"""The planner sizes models that it has no formula for, and never passes one unchecked in silence."""

import json
import re

import pytest
from typer.testing import CliRunner

from tests.support.jobs import job, manifest
from tools.measure_models import measured
from trainmaster.api.inputs import Model
from trainmaster.api.reasons import Failure
from trainmaster.cli.main import app
from trainmaster.planning.advice import admit
from trainmaster.planning.known_models import KNOWN_MODELS, MEASUREMENTS, expected_shape
from trainmaster.planning.plan import Planner

PUBLISHED_PARAMETERS = {
    "meta-llama/Llama-3.1-8B-Instruct": 8_030_261_248,
    "meta-llama/Llama-3.3-70B-Instruct": 70_553_706_496,
    "meta-llama/Llama-3.2-1B": 1_235_814_400,
    "meta-llama/Llama-3.2-3B-Instruct": 3_212_749_824,
    "meta-llama/Llama-2-7b-hf": 6_738_415_616,
    "meta-llama/Llama-2-13b-chat-hf": 13_015_864_320,
    "TinyLlama/TinyLlama-1.1B-Chat-v1.0": 1_100_048_384,
    "HuggingFaceTB/SmolLM2-135M": 134_515_008,
    "HuggingFaceTB/SmolLM2-360M": 361_821_120,
    "HuggingFaceTB/SmolLM2-1.7B": 1_711_376_384,
    "Qwen/Qwen2.5-0.5B-Instruct": 494_032_768,
    "Qwen/Qwen2.5-1.5B-Instruct": 1_543_714_304,
    "Qwen/Qwen2.5-3B-Instruct": 3_085_938_688,
    "Qwen/Qwen2.5-7B-Instruct": 7_615_616_512,
    "Qwen/Qwen2.5-14B": 14_770_033_664,
    "Qwen/Qwen2.5-32B": 32_763_876_352,
    "Qwen/Qwen2.5-72B": 72_706_203_648,
    "Qwen/Qwen3-0.6B": 596_049_920,
    "Qwen/Qwen3-1.7B": 1_720_574_976,
    "Qwen/Qwen3-4B-Instruct-2507": 4_022_468_096,
    "Qwen/Qwen3-8B": 8_190_735_360,
    "Qwen/Qwen3-14B": 14_768_307_200,
    "Qwen/Qwen3-32B": 32_762_123_264,
    "Qwen/Qwen3-30B-A3B": 30_532_122_624,
    "mistralai/Mistral-7B-v0.1": 7_241_732_096,
    "mistralai/Mistral-7B-Instruct-v0.3": 7_248_023_552,
    "mistralai/Mixtral-8x7B-v0.1": 46_702_792_704,
    "google/gemma-2-2b-it": 2_614_341_888,
    "google/gemma-2-9b": 9_241_705_984,
    "google/gemma-3-270m": 268_098_176,
    "google/gemma-3-1b-it": 999_885_952,
    "google/gemma-3-4b-it": 4_300_079_472,
    "google/gemma-3-12b-it": 12_187_325_040,
    "google/gemma-3-27b-it": 27_432_406_640,
    "microsoft/Phi-3-mini-4k-instruct": 3_821_079_552,
    "microsoft/phi-4": 14_659_507_200,
    "openai/gpt-oss-20b": 20_914_757_184,
    "openai/gpt-oss-120b": 116_829_156_672,
    "deepseek-ai/DeepSeek-V3": 671_026_404_352,
    "distilbert/distilgpt2": 81_912_576,
}


@pytest.mark.parametrize(("name", "count"), PUBLISHED_PARAMETERS.items())
def test_a_known_model_has_its_published_size(name, count):
    assert expected_shape(Model(source=f"hf://{name}")).parameters == count


def test_the_stored_measurements_are_current():
    stored = json.loads(MEASUREMENTS.read_text())
    assert stored == {pattern: measured(KNOWN_MODELS[pattern]) for pattern in stored}, "run make generate"


def plan(tmp_path, source):
    file = tmp_path / "job.json"
    file.write_text(json.dumps(manifest(model={"source": source}, resources={"gpu": {"type": "l4"}})))
    return json.loads(CliRunner().invoke(app, ["plan", str(file), "-o", "json"]).stdout)


@pytest.mark.parametrize("kind", ["deepseek_v3", "qwen3_next", "gemma4", "mistral3"])
def test_the_command_measures_a_config_that_is_at_hand(tmp_path, kind):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind}))
    answer = plan(tmp_path, str(tmp_path))
    assert (answer["fits"], answer["checked"]) == (False, True)


def test_a_model_that_is_not_known_is_said_to_be_unchecked(tmp_path):
    answer = plan(tmp_path, "hf://someone/something")
    assert (answer["fits"], answer["checked"], "has not been checked" in answer["warnings"][0]) == (True, False, True)


@pytest.mark.parametrize(("lora", "card"), [(None, "h100-sxm"), ({}, "rtx-pro-6000")])
def test_qlora_is_suggested_where_it_would_fit(lora, card):
    settings = {"model": {"source": "hf://meta-llama/Llama-3.3-70B-Instruct"}, "resources": {"gpu": {"type": card}}}
    with pytest.raises(Failure, match=re.escape("lora.quantize: nf4")):
        admit(Planner.of(job(lora=lora, **settings).spec))
    assert not admit(Planner.of(job(lora={"quantize": "nf4"}, **settings).spec)).is_close
