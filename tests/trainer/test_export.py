"""An export differs from its source only in what training changed."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import tokenizers
import torch
import transformers

from tests.support import reference
from tests.support.jobs import read_rows, write_rows
from tests.support.marks import in_acceptance
from tests.support.models import download
from tests.support.previews import generate

pytestmark = pytest.mark.slow


@pytest.fixture
def source(data, tmp_path):
    """As transformers 4 wrote it, with a tokenizer that transformers 5 would not write back as it is."""
    folder = shutil.copytree(data / "llama", tmp_path / "source")
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"]
    config |= {"rope_theta": 5e5, "rope_scaling": None, "torch_dtype": config.pop("dtype")}
    (folder / "config.json").write_text(json.dumps(config, indent=4))
    settings = {"tokenizer_class": "GPT2Tokenizer", "eos_token": "<|endoftext|>", "chat_template": "{{ messages }}"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    digits = tokenizers.pre_tokenizers.Digits(individual_digits=True)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([digits, backend.pre_tokenizer])
    backend.save(str(folder / "tokenizer.json"))
    for name in ("preprocessor_config.json", "special_tokens_map.json", "LICENSE", "modeling_own.py"):
        (folder / name).write_text("{ }")
    return folder


def differing(source, export):
    return {file.name for file in source.iterdir() if file.read_bytes() != (export / file.name).read_bytes()}


@pytest.mark.parametrize("engine", ["fsdp2", "megatron"])
def test_all_but_the_weights_is_kept_byte_for_byte(train, source, engine):
    result = train(model={"source": str(source)}, parallelism={"engine": engine})
    assert differing(source, result.folder / "model") == {"model.safetensors"}


def test_changes_are_written_in_the_sources_spelling(train, source):
    template = "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"
    model = {"source": str(source), "config": {"rope_theta": 1e6}, "addTokens": ["<city>"]}
    export = train(model=model, data={"chatTemplate": template}).folder / "model"
    assert differing(source, export) == {"model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"}
    before, after = (json.loads((folder / "config.json").read_text()) for folder in (source, export))
    assert after == before | {"rope_theta": 1e6, "vocab_size": 402}
    assert "Digits" in (export / "tokenizer.json").read_text()
    tokenizer = transformers.AutoTokenizer.from_pretrained(export)
    assert (tokenizer.chat_template, tokenizer("<city>").input_ids) == (template, [401])


@pytest.mark.parametrize(
    ("name", "lora"), [in_acceptance("llama", None), ("llama", {}), in_acceptance("qwen2", {"quantize": "nf4"})]
)
def test_new_tokens_are_learned(train, data, tmp_path, name, lora):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"<{a}>", "completion": f"<{b}>"} for a, b in ("ac", "bd")])
    result = train(
        ranks=2,
        lora=lora,
        model={"source": str(data / name), "addTokens": ["<a>", "<b>", "<c>", "<d>"]},
        data={"train": [{"source": rows}]},
        training={"maxSteps": 50},
        optimizer={"learningRate": 1e-2},
    )
    assert [generate(result.folder, prompt).strip() for prompt in ("<a>", "<b>")] == ["<c>", "<d>"]
    if lora == {}:
        model, tokenizer = (
            reference.load(data / name)[0],
            transformers.AutoTokenizer.from_pretrained(result.folder / "adapter"),
        )
        model.resize_token_embeddings(len(tokenizer))
        assert reference.answer(peft.PeftModel.from_pretrained(model, result.folder / "adapter"), tokenizer, "<a>") == (
            "<c>",
            True,
        )


_READ = """
import json, sys, torch, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
ids = tokenizer(json.load(sys.stdin)).input_ids
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
print(json.dumps([transformers.__version__, ids, model(torch.tensor(ids[:1])).logits[0, -1].tolist()]))
"""


@pytest.mark.acceptance
def test_transformers_4_reads_an_export_of_smollm2_as_ours_does(train, data, tmp_path):
    export = (
        train(
            model={"source": download("HuggingFaceTB/SmolLM2-135M")},
            training={"maxSteps": 1, "globalBatchSize": 1},
            checkpoints={"enabled": False},
        ).folder
        / "model"
    )
    uv = [Path(sys.executable).with_name("uv"), "pip", "install", "--quiet", "--python", sys.executable]
    subprocess.run([*uv, "--target", tmp_path / "old", "transformers==4.57.*"], check=True)
    texts = json.dumps(
        [f"{row['context']} {row['question']} In 1905, 12.5%." for row in read_rows(data / "train.jsonl")]
    )

    def read(setup=""):
        command = [sys.executable, "-c", setup + _READ, export]
        return json.loads(subprocess.check_output(command, input=texts.encode()))

    # Our kernels and torchao are too new for it.
    old = f"import sys; sys.path.insert(0, '{tmp_path}/old'); sys.modules.update(kernels=None, torchao=None)"
    (version, ids, logits), (_, our_ids, our_logits) = read(old), read()
    assert (version[:4], ids) == ("4.57", our_ids)
    torch.testing.assert_close(logits, our_logits, atol=1e-4, rtol=0)
