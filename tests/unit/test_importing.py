"""`trainmaster import`: what each key becomes, what is refused, and what never reaches the output."""

import json
import random
import re
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from tests.support.jobs import write_rows
from trainmaster.api.documents import dump_documents, load_documents
from trainmaster.cli.main import app
from trainmaster.importing.axolotl.lora import endings_of

AXOLOTL = {
    "base_model": "Qwen/Qwen2.5-0.5B",
    "datasets": [{"path": "org/rows", "type": "alpaca"}],
    "micro_batch_size": 2,
    "gradient_accumulation_steps": 4,
    "learning_rate": 2e-4,
}
FACTORY = {"model_name_or_path": "Qwen/Qwen2.5-0.5B", "do_train": True, "dataset": "talks", "template": "llama3"}
V1 = {"model": "Qwen/Qwen3-0.6B", "train_dataset": "data/one.jsonl"}
V1_MIX = V1 | {"train_dataset": "data/mix.yaml", "max_steps": 5}
LORA = {"adapter": "lora", "lora_r": 8, "lora_alpha": 4, "lora_target_linear": True}
CHATS = {"datasets": [{"path": "org/rows", "type": "chat_template"}]}
PAIRS = {"rl": "dpo", "datasets": [{"path": "org/rows", "type": "chat_template.default"}]}
_SHAREGPT = {"hf_hub_url": "org/rows", "formatting": "sharegpt"}
CATALOGUE = {
    "talks": _SHAREGPT,
    "pairs": _SHAREGPT | {"ranking": True, "columns": {"messages": "turns", "chosen": "good", "rejected": "bad"}},
    "rated": _SHAREGPT | {"columns": {"messages": "messages", "kto_tag": "liked"}},
    "calls": _SHAREGPT | {"columns": {"messages": "messages", "tools": "tools"}},
    "pictures": _SHAREGPT | {"columns": {"messages": "messages", "images": "images"}},
    "texts": {"hf_hub_url": "org/rows", "columns": {"prompt": "body"}},
    "three": {"file_name": "three.jsonl"},
    "past": {"hf_hub_url": "org/rows", "columns": {"prompt": "q", "response": "a", "history": "earlier"}},
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/dataset_info.json").write_text(json.dumps(CATALOGUE))
    write_rows(tmp_path / "data/three.jsonl", [{"instruction": "a", "input": "b", "output": "c", "system": "d"}] * 3)
    turns = [{"role": role, "content": [{"type": "text", "value": "a"}]} for role in ("user", "assistant")]
    write_rows(tmp_path / "data/one.jsonl", [{"messages": turns}])
    write_rows(tmp_path / "data/two.jsonl", [{"messages": turns * 2}])
    write_rows(tmp_path / "data/seen.jsonl", [{"messages": [{"role": "user", "content": [{"type": "video_url"}]}]}])
    write_rows(tmp_path / "data/plain.jsonl", [{"instruction": "a", "input": "b", "output": "c"}] * 3)
    write_rows(tmp_path / "data/liked.jsonl", [{"question": "a", "completion": "b", "label": True}])
    (tmp_path / "data/hub.yaml").write_text("rows: {path: org/rows, converter: alpaca}")
    plain = {"path": "data/plain.jsonl", "source": "local", "converter": "alpaca"}
    (tmp_path / "data/mix.yaml").write_text(json.dumps({"all": plain, "some": plain | {"size": 2}}))
    return tmp_path


def run(config, *options, name="config.yaml"):
    with open(name, "wb") as file:
        file.write(config if isinstance(config, bytes) else dump_documents([config]).encode())
    return CliRunner().invoke(app, ["import", name, *options], catch_exceptions=False)


def imported(config, *options):
    done = run(config, *options)
    assert done.exit_code == 0, done.output
    return load_documents(done.stdout, "output")[0]["spec"]


def refused(config, *options):
    done = run(config, *options)
    assert (done.exit_code, done.stdout) == (2, "")
    return {line.partition(": ")[0] for line in done.stderr.splitlines()[1:]}


def field(spec, path):
    for name in path.split("."):
        spec = spec[int(name)] if isinstance(spec, list) else (spec or {}).get(name)
    return spec


def test_axolotls_defaults_are_written_out():
    assert imported(AXOLOTL) == {
        "model": {"source": "hf://Qwen/Qwen2.5-0.5B"},
        "data": {"train": [{"source": "hf://org/rows", "format": "alpaca"}], "overlong": "drop"},
        "training": {"globalBatchSize": 8, "sequenceLength": 512},
        "optimizer": {
            "learningRate": 2e-4,
            "minLearningRate": 0,
            "warmupFraction": 0.03,
            "betas": [0.9, 0.999],
            "weightDecay": 0,
        },
        "output": {"location": "model-out"},
    }


def test_llama_factorys_defaults_are_written_out():
    spec = imported(FACTORY)
    assert (spec["lora"], spec["data"]["overlong"]) == ({"rank": 8}, "truncate")
    assert spec["training"] == {"epochs": 3, "globalBatchSize": 8, "sequenceLength": 2048, "precision": "fp32"}
    assert spec["optimizer"] == {
        "learningRate": 5e-5,
        "schedule": "linear",
        "minLearningRate": 0,
        "warmupSteps": 0,
        "betas": [0.9, 0.999],
        "weightDecay": 0,
    }


def test_v1s_defaults_are_written_out():
    spec = imported(V1 | {"peft_config": {"name": "lora", "r": 4}})
    assert spec["lora"] == {"rank": 4, "alpha": 16, "dropout": 0.05}
    assert spec["data"] == {
        "train": [{"source": "data/one.jsonl"}],
        "overlong": "truncate",
        "formatOptions": {"enable_thinking": False},
    }
    assert spec["training"] == {"epochs": 3, "globalBatchSize": 1, "sequenceLength": 2048, "precision": "bf16-mixed"}
    assert spec["optimizer"] == {
        "learningRate": 1e-4,
        "schedule": "constant",
        "warmupSteps": 0,
        "betas": [0.9, 0.999],
        "weightDecay": 0.01,
    }


_GRPO = {"rl": "grpo", "datasets": [{"path": "org/rows"}]}
_GRPO |= {"trl": {"reward_funcs": ["my.rewards.tidy"], "reward_weights": [0.5], "num_generations": 4}}
_STOPS_EARLY = {"val_set_size": 0.1, "eval_steps": 5, "early_stopping_patience": 2, "load_best_model_at_end": True}
TRANSLATIONS = [
    (AXOLOTL | LORA, {"lora": {"rank": 8, "alpha": 4}}),
    (AXOLOTL | LORA | {"adapter": "qlora", "load_in_4bit": True}, {"lora.quantize": "nf4"}),
    (AXOLOTL | LORA | {"peft_use_dora": True, "lora_dropout": 0.1}, {"lora.variant": "dora", "lora.dropout": 0.1}),
    (AXOLOTL | LORA | {"adapter": None}, {"lora": None}),
    (AXOLOTL | LORA | {"processor_type": "AutoProcessor"}, {"training.vision": "train"}),
    (AXOLOTL | {"lr_scheduler": "constant", "warmup_steps": 9}, {"optimizer.warmupSteps": 0}),
    (AXOLOTL | {"lr_scheduler": "constant_with_warmup", "warmup_steps": 9}, {"optimizer.warmupSteps": 9}),
    (AXOLOTL | {"warmup_steps": 0.1}, {"optimizer.warmupFraction": 0.1}),
    (AXOLOTL | {"warmup_steps": 0}, {"optimizer.warmupSteps": 0, "optimizer.warmupFraction": None}),
    (AXOLOTL | {"max_steps": 9000, "num_epochs": 2}, {"optimizer.warmupSteps": 100, "training.epochs": None}),
    (AXOLOTL | {"cosine_min_lr_ratio": 0.1}, {"optimizer.minLearningRate": 2e-5}),
    (AXOLOTL | {"optimizer": "paged_adamw_8bit"}, {"optimizer.name": "adamw8bit"}),
    (AXOLOTL | {"bf16": False}, {"training.precision": "fp32"}),
    (AXOLOTL | {"bf16": "auto", "fp16": True}, {"training.precision": "fp16-mixed"}),
    (AXOLOTL | {"fp8": True}, {"training.precision": "fp8-mixed", "resources.gpu.perNode": 1}),
    (AXOLOTL | {"dp_shard_size": 2, "dp_replicate_size": 2}, {"training.globalBatchSize": 32}),
    (AXOLOTL | _STOPS_EARLY, {"evaluation.earlyStopping.patienceEvaluations": 2, "output.export": "best"}),
    (AXOLOTL | {"test_datasets": AXOLOTL["datasets"]}, {"data.validation.0.split": "test"}),
    (
        AXOLOTL | {"datasets": [{"path": "data/three.jsonl", "type": "alpaca"}]},
        {"data.train.0.ignoreColumns": ["system"]},
    ),
    (AXOLOTL | {"datasets": [{"path": "org/rows", "type": "completion"}]}, {"data.overlong": "error"}),
    (AXOLOTL | CHATS, {"data.chatTemplate": None, "data.specialTokens": "control"}),
    (AXOLOTL | CHATS | {"chat_template": "qwen3"}, {"data.chatTemplate": "hf://Qwen/Qwen3-8B"}),
    (AXOLOTL | CHATS | {"chat_template": "chatml", "special_tokens": {"eos_token": "<|im_end|>"}}, {"task": None}),
    (AXOLOTL | PAIRS | {"rl_beta": 0.3}, {"preference.beta": 0.3, "data.train.0.columns": {"prompt": "messages"}}),
    (AXOLOTL | PAIRS | {"rl": "simpo"}, {"preference": {"loss": "simpo", "beta": 0.1, "sftWeight": 1}}),
    (
        AXOLOTL | _GRPO,
        {"grpo.rewards": [{"function": "my/rewards.py:tidy", "weight": 0.5}], "training.globalBatchSize": 2},
    ),
    (
        AXOLOTL | {"datasets": None, "pretraining_dataset": "org/rows", "max_steps": 5, "sample_packing": True},
        {"task": "pretrain", "training.globalBatchSize": 8},
    ),
    (FACTORY | {"finetuning_type": "full", "lora_rank": 4}, {"lora": None}),
    (FACTORY | {"lora_target": "q_proj, v_proj"}, {"lora.targetModules": ["q_proj", "v_proj"]}),
    (FACTORY | {"quantization_bit": 4}, {"lora.quantize": "nf4"}),
    (FACTORY | {"max_samples": 50, "eval_dataset": "talks"}, {"data.validation.0.split": "train[:50]"}),
    (FACTORY | {"dataset": "three", "max_samples": 3}, {"data.train.0.source": "data/three.jsonl"}),
    (FACTORY | {"stage": "pt", "dataset": "texts"}, {"task": "pretrain", "data.train.0.columns": {"text": "body"}}),
    (FACTORY | {"stage": "pt", "dataset": "texts", "packing": False}, {"task": None, "data.overlong": "truncate"}),
    (FACTORY | {"stage": "rm", "dataset": "pairs"}, {"task": "reward", "data.train.0.columns.chosen": "good"}),
    (FACTORY | {"stage": "dpo", "dataset": "pairs", "pref_loss": "simpo"}, {"preference.beta": 0.1}),
    (
        FACTORY | {"stage": "dpo", "dataset": "pairs", "adapter_name_or_path": "saves/a/b"},
        {"lora": {"from": "saves/a/b"}, "preference.reference.source": "hf://Qwen/Qwen2.5-0.5B"},
    ),
    (
        FACTORY | {"stage": "kto", "dataset": "rated"},
        {"preference.desirableWeight": 1, "data.train.0.columns.label": "liked"},
    ),
    (FACTORY | {"dataset": "pictures", "template": "qwen2_vl"}, {"model.imageProcessor.max_pixels": 589824}),
    (AXOLOTL | {"eta_min": 1e-5, "adam_eps": 1}, {"optimizer.minLearningRate": 0, "optimizer.epsilon": None}),
    (
        AXOLOTL | {"rl": "kto", "datasets": [{"path": "data/liked.jsonl", "type": "chatml.intel"}]},
        {"data.train.0.columns": {"prompt": "question", "system": "question"}},
    ),
    (V1_MIX, {"data.train.0.weight": 3, "data.train.1.weight": 2, "data.formatOptions": None}),
    (V1 | {"bf16": True, "global_batch_size": 6}, {"training.precision": "fp32", "training.globalBatchSize": 6}),
    (V1 | {"dist_config": {"name": "fsdp2"}}, {"training.precision": "bf16-mixed"}),
    (
        V1 | {"dist_config": {"name": "deepspeed", "config_file": {"bf16": {"enabled": False}}}},
        {"training.precision": "fp32"},
    ),
    (V1 | {"optim_config": {"name": "muon", "wd": 0.2}}, {"optimizer.name": "muon", "optimizer.weightDecay": 0.2}),
    (V1 | {"peft_config": {"name": "lora"}, "quant_config": {"name": "bnb"}}, {"lora.quantize": "nf4"}),
]


@pytest.mark.parametrize(("config", "fields"), TRANSLATIONS)
def test_keys_become_fields_of_a_job_that_plans_and_every_key_is_accounted_for(config, fields, folder):
    spec, text = imported(config), run(config).stdout
    assert {path: field(spec, path) for path in fields} == fields
    comments = " ".join(line for line in text.splitlines() if line.startswith("#"))
    assert [key for key in config if not re.search(rf"\b{key}\b", comments)] == []
    (folder / "job.yaml").write_text(text)
    planned = CliRunner().invoke(app, ["plan", "job.yaml"])
    assert (planned.exit_code, "has no effect" in planned.output) == (0, False), planned.output


def entry(**keys):
    return {"datasets": [CHATS["datasets"][0] | keys]}


@pytest.mark.parametrize(
    ("config", "keys"),
    [
        (AXOLOTL | {"neftune_noise_alpha": 5, "train_on_inputs": True, "surprise": False}, None),
        (AXOLOTL | {"optimizer": "lion_8bit", "lr_scheduler": "rex", "num_epochs": 1.5, "val_set_size": 100}, None),
        (AXOLOTL | {"seed": "many", "weight_decay": -1, "sequence_len": [1]}, None),
        (AXOLOTL | {"plugins": ["mine.Plugin"], "load_in_4bit": True}, None),
        (AXOLOTL | {"deepspeed": {"optimizer": {"type": "Lamb"}}}, None),
        (AXOLOTL | {"early_stopping_patience": 2}, None),
        (AXOLOTL | PAIRS | {"rl": "orpo"}, {"rl"}),
        (AXOLOTL | {"base_model": "org/model-GPTQ"}, {"base_model"}),
        (AXOLOTL | {"learning_rate": None}, {"learning_rate"}),
        (AXOLOTL | {"sample_packing": True, "max_steps": 10}, {"sample_packing"}),
        (AXOLOTL | {"special_tokens": {"eos_token": "<x>", "pad_token": "<y>"}}, {"special_tokens.eos_token"}),
        (AXOLOTL | LORA | {"tokens": ["<x>"]}, {"tokens"}),
        (AXOLOTL | LORA | {"lora_target_linear": False}, {"lora_target_modules"}),
        (AXOLOTL | entry(type="jeopardy"), {"datasets[0].type"}),
        (AXOLOTL | entry(roles_to_train=["user"], shards=2), {"datasets[0].roles_to_train", "datasets[0].shards"}),
        (AXOLOTL | entry(roles={"assistant": ["human"]}), {"datasets[0].roles"}),
        (AXOLOTL | entry(path="data/three.jsonl", split="train[:2]"), {"datasets[0].split"}),
        (AXOLOTL | _GRPO | {"trl": _GRPO["trl"] | {"top_p": 0.9}}, {"trl.top_p"}),
        (FACTORY | {"use_galore": True, "mask_history": True, "packing": True, "stage": "ppo"}, None),
        (FACTORY | {"finetuning_type": "freeze", "rope_scaling": "yarn"}, None),
        (FACTORY | {"template": "unheard"}, {"template"}),
        (FACTORY | {"dataset": "unheard"}, {"dataset"}),
        (FACTORY | {"dataset_dir": "elsewhere"}, None),
        (FACTORY | {"dataset": "three", "max_samples": 2}, {"max_samples"}),
        (FACTORY | {"dataset": "pairs"}, {"dataset[pairs].ranking"}),
        (FACTORY | {"dataset": "calls"}, {"dataset[calls].columns.tools"}),
        (FACTORY | {"dataset": "past"}, {"dataset[past].columns.history"}),
        (AXOLOTL | entry(path="abfs://rows@account.dfs.core.windows.net/a.json"), {"datasets[0].path"}),
        (AXOLOTL | {"rl": "kto"} | entry(type="llama3.ultra"), {"datasets[0].type"}),
        (V1 | {"train_dataset": "data/hub.yaml"}, {"train_dataset[rows].converter"}),
        (V1_MIX | {"max_steps": 6}, {"train_dataset[some].size"}),
        (V1_MIX | {"model": "org/unheard"}, {"custom_chat_template"}),
        (V1 | {"train_dataset": "data/two.jsonl", "max_steps": 5}, {"train_dataset.path"}),
        (V1 | {"train_dataset": "data/seen.jsonl"}, {"train_dataset.path"}),
        (V1 | {"train_dataset": "data/plain.jsonl"}, {"train_dataset.converter"}),
        (V1 | {"batching_strategy": "dynamic_batching", "model_class": "cls"}, {"batching_strategy", "model_class"}),
        (V1 | {"peft_config": {"name": "freeze"}}, {"peft_config.name"}),
        (V1 | {"optim_config": {"name": "muon", "momentum": 0.9}}, {"optim_config.momentum"}),
    ],
)
def test_all_offending_keys_are_refused_at_once(config, keys):
    keys = keys or config.keys() - {*AXOLOTL, *FACTORY}
    assert refused(config) == keys


@pytest.mark.parametrize(("theirs", "ours"), [("s3", "s3"), ("gs", "gs"), ("gcs", "gs"), ("az", "az"), ("abfs", "az")])
def test_rows_may_be_in_a_bucket(theirs, ours):
    spec = imported(AXOLOTL | entry(path=f"{theirs}://rows/a.jsonl"))
    assert spec["data"]["train"][0]["source"] == f"{ours}://rows/a.jsonl"


def test_what_differs_and_what_to_fill_in_are_on_stderr_too():
    done = run(AXOLOTL | {"sample_packing": True})
    assert all(f"# {line}\n" in done.stdout for line in done.stderr.splitlines())
    assert "--row-tokens N" in done.stderr
    assert "sample_packing: a step has 8 rows" in done.stderr
    assert "Translated" not in done.stderr


def test_a_key_that_is_off_or_empty_is_not_refused():
    assert imported(AXOLOTL | {"train_on_inputs": False, "neftune_noise_alpha": 0, "older": None}) == imported(AXOLOTL)


def test_the_batch_follows_the_gpus_and_the_rows_in_a_pack():
    spec = imported(AXOLOTL | {"context_parallel_size": 2}, "--gpus=16", "--gpu=h200")
    assert spec["resources"] == {"nodes": 2, "gpu": {"type": "h200", "perNode": 8}}
    assert spec["training"]["globalBatchSize"] == 8 * 8
    packed = AXOLOTL | {"sample_packing": True, "sequence_len": 1000}
    assert imported(packed, "--row-tokens=100")["training"]["globalBatchSize"] == 80
    differences = run(packed).stdout.partition("Not quite the same here:")[2].partition("Its defaults")[0]
    assert "sample_packing: a step has 8 rows" in differences
    assert "gradient_accumulation_steps: each trained token" in differences


@pytest.mark.parametrize(
    ("expression", "endings"),
    [
        (r"model.language_model.layers.[\d]+.(mlp|self_attn).(up|q)_proj", {"mlp.up_proj", "self_attn.q_proj"}),
        (r"model\.layers\.\d+\.mlp\.(shared\.)?up_proj", {"mlp.shared.up_proj", "mlp.up_proj"}),
        (r"model.layers.(3|7).mlp.up_proj", set()),
        (r"model.layers.\d+.mlp.*", set()),
        (r"model.layers.\d+.a|b", set()),
        (r"model.layers.\d+." + "(a|b)" * 40, set()),
    ],
)
def test_an_expression_of_layers_is_spelled_out_or_refused(expression, endings):
    assert set(endings_of(expression) or ()) == endings


def test_a_config_as_people_save_it_gives_the_same_job():
    typed = "\ufeffbase_model: Qwen/Qwen2.5-0.5B\r\ndatasets:\r\n- {path: org/rows, type: alpaca, name: }\r\n"
    typed += "micro_batch_size: '2'\r\ngradient_accumulation_steps: 4.0\r\nlearning_rate: '2e-4'\r\nadapter:\r\n"
    as_json = json.dumps(AXOLOTL, indent="\t")
    for content in (typed.encode(), as_json.encode("utf-8-sig"), as_json.encode("utf-16")):
        assert imported(content) == imported(AXOLOTL)


@pytest.mark.parametrize(
    "content", [b"", b"[1]", b"a: [", b"\xff\x00\xfe", b"kind: TrainingJob", b"stage: a\nstage: b"]
)
def test_a_file_that_is_no_config_is_named(content):
    done = run(content)
    assert (done.exit_code, done.stderr.startswith("config.yaml")) == (2, True)


def test_secrets_reach_neither_the_manifest_nor_a_refusal():
    secret = "hunter2secret"
    tracked = {"hf_token": secret, "comet_api_key": secret, "mlflow_experiment_name": "a"}
    tracked |= {"mlflow_tracking_uri": f"https://me:{secret}@localhost"}
    for config, code in (
        (AXOLOTL | tracked, 0),
        (FACTORY | {"hf_hub_token": secret, "swanlab_api_key": secret}, 0),
        (AXOLOTL | {"my_token": secret, "seed": secret} | entry(path=f"https://localhost/a?key={secret}"), 2),
    ):
        done = run(config)
        assert (done.exit_code, secret in done.output) == (code, False)


def test_any_value_of_any_key_gives_a_job_or_a_refusal():
    chance, values = random.Random(0), [0, -1, 0.5, 1e300, True, "", "a\nb: c", "../a", ["a"], [{}], [1], {"a": 1}]
    keys = sorted({key for config, _ in TRANSLATIONS for key in config})
    for _ in range(400):
        config = chance.choice(TRANSLATIONS)[0] | {key: chance.choice(values) for key in chance.sample(keys, 2)}
        done = run(json.dumps(config).encode())
        assert done.exit_code == 2 or load_documents(done.stdout, "")[0]["kind"] == "TrainingJob", config


def test_it_needs_no_torch():
    run(FACTORY)
    code = "import sys; sys.modules.update(torch=None, transformers=None); import trainmaster.cli.main as m; m.app()"
    assert b"kind: TrainingJob" in subprocess.check_output([sys.executable, "-c", code, "import", "config.yaml"])
