"""The default image has Transformer Engine, which cannot be imported without a driver, as in the preparation pod."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.jobs import merged, prompt_learning, read_rows, write_rows
from tests.support.models import VOCABULARY
from tests.support.paths import ROOT
from trainmaster.api.documents import load_documents
from trainmaster.api.manifest import validate_job
from trainmaster.api.report import Assignment, MountedInputs
from trainmaster_trainer.data.indexed import write_indexed

pytestmark = pytest.mark.slow
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
# It imports the libraries once, and forks a rank for each job. Then it runs each command.
_PROGRAM = """
import ctypes, json, os, sys
try:
    ctypes.CDLL("libcuda.so.1")
    sys.exit("libcuda loads")
except OSError:
    pass
from trainmaster_trainer.run import prepare, rank
import peft, megatron.core, torchao.quantization
from trainmaster.cli.main import app

jobs, commands = json.load(sys.stdin)
for variables in jobs:
    if not os.fork():
        os.environ.update(variables)
        rank.main()
    os.wait()
for command in commands:
    assert not app(command, standalone_mode=False)
"""


def examples():
    for file in sorted((ROOT / "examples").rglob("*.yaml")):
        if file.parent.name == "pipeline":  # its jobs need each other's results; test_pipelines.py runs it
            continue
        yield from (each for each in load_documents(file.read_text(), file.name) if each["kind"] == "TrainingJob")


def with_tiny_inputs(spec, data, folder, earlier_prompts):
    """Everything that names no model or data stays as the example has it."""
    is_bert = "bert" in json.dumps(spec["model"])
    family = "bert" if is_bert else "gpt2" if "gpt" in json.dumps(spec["model"]) else "llama"
    length = spec["training"].get("sequenceLength", 2048)
    config = {"n_positions" if family == "gpt2" else "max_position_embeddings": length}
    model = {"source": str(data / family), "config": config} | ({} if "source" in spec["model"] else {"init": "random"})
    rows = {
        "sft": data / ("chats.jsonl" if spec["data"].get("format") == "chat" else "train.jsonl"),
        "distill": data / "chats.jsonl",
        "grpo": data / "train.jsonl",
        "preference": data / ("rated.jsonl" if spec.get("preference", {}).get("loss") == "kto" else "pairs.jsonl"),
        "reward": data / "pairs.jsonl",
        "embed": data / "triplets.jsonl",
        "classify": data / "topics.jsonl",
        "prompt-learning": folder / "sentiment.jsonl",
        "pretrain": folder / ("tokens" if spec["data"].get("format") == "tokens" else "texts.jsonl"),
    }[spec.get("task", "sft")]
    sources = {
        part: [
            merged(each, {"source": str(rows), "split": None, "columns": None, "ignoreColumns": None})
            for each in spec["data"][part]
        ]
        for part in ("train", "validation")
        if part in spec["data"]
    }
    fractions = {key: 0.3 for key in spec["data"] if key.endswith("Fraction")}
    if "validation" in sources:
        sources["allowOverlap"] = True  # one file stands in for both
    changes = {"data": sources | fractions | ({"chatTemplate": _TEMPLATE} if rows.name == "chats.jsonl" else {})}
    if "distillation" in spec:
        changes |= {"distillation": {"teacher": {"source": str(data / "qwen2")}}, "training": {"sequenceLength": 512}}
    if "promptLearning" in spec:
        changes["promptLearning"] = {"restoreFrom": str(earlier_prompts)}
    return merged(spec | {"model": model}, changes)


def test_every_example_is_prepared_and_the_commands_for_a_lora_job_work(train, data, tmp_path):
    (site := tmp_path / "site").mkdir()
    (site / "libcuda.so.1").touch()  # found before any real one, and no library
    (site / "transformer_engine.py").write_text("import ctypes\nctypes.CDLL('libcuda.so.1')\n")
    write_rows(tmp_path / "sentiment.jsonl", [{"sentence": f"Film {n}", "label": "good"} for n in range(8)])
    write_rows(tmp_path / "texts.jsonl", [{"text": f"It is {n}. So it goes. " * 200} for n in range(20)])
    write_indexed(tmp_path / "tokens", [(list(range(400)), True)] * 50, VOCABULARY)
    prompts = train(model={"source": "pvc://data/gpt2"}, **prompt_learning()).folder / "model"
    lora = train(lora={}, model={"source": str(data / "llama")}).folder

    jobs, commands = {}, [["generate", str(lora), "The", "--max-tokens=2"]]
    for example in examples():
        name = example["metadata"]["name"]
        spec = with_tiny_inputs(example["spec"], data, tmp_path, prompts)
        job = merged(example | {"spec": spec}, {"spec": {"output": {"location": str(tmp_path / name)}}})
        spec = validate_job(job).spec
        assignment = Assignment(uid=name, attempt=1, spec=spec.for_trainer(), volumes={}, preparation=MountedInputs())
        jobs[name] = {
            "TRAINMASTER_ASSIGNMENT": json.dumps(assignment.to_json()),
            "TRAINMASTER_CHANNEL": str(tmp_path / f"{name}.said"),
        }
        if spec.lora:
            (file := tmp_path / f"{name}.yaml").write_text(json.dumps(job))
            commands += [["preview", str(file)], ["plan", str(file)]]
    variables = {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")])),
        "LD_LIBRARY_PATH": str(site),
        "LD_PRELOAD": "",
        "HF_HUB_OFFLINE": "1",
        "TRAINMASTER_SCRATCH": str(tmp_path),
        "TRAINMASTER_LAUNCH_OPTIONS": "{}",
    } | {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_PORT": "0"}
    work = json.dumps([list(jobs.values()), commands])
    subprocess.run(
        [sys.executable, "-P", "-c", _PROGRAM], input=work, env=os.environ | variables, text=True, check=True
    )

    said = {name: read_rows(tmp_path / f"{name}.said") for name in jobs}
    outcomes = {name: next(each["outcome"] for each in lines if "outcome" in each) for name, lines in said.items()}
    assert {name: each for name, each in outcomes.items() if each["reason"] != "Prepared"} == {}
    assert len(jobs) >= 13
    assert len(commands) >= 5
