"""`python -m tests.compatibility.record RELEASE`: stores what this checkout writes, for later releases to open.

It works in /volumes, as a pod does, because some files hold the paths that they were written at.
"""

import json
import os
import shutil
import sys
import threading
from pathlib import Path

import torch
import transformers

from tests.compatibility.releases import STOPPED_AFTER, STORED
from tests.support import models
from tests.support.jobs import job, merged, prompt_learning, read_rows, with_faults, write_rows
from tests.support.paths import QUICKSTART
from trainmaster.local.runner import run_locally

VOLUMES = {name: f"/volumes/{name}" for name in ("data", "models")}

_COMMON = {
    "training": {"maxSteps": 6, "globalBatchSize": 4, "sequenceLength": 256},
    "optimizer": {"learningRate": 1e-3},
    "checkpoints": {"keepLast": 1},
    "data": {"validationFraction": 0.2},
    "evaluation": {"everySteps": 2},
}
_PRETRAINING = {
    "task": "pretrain",
    "data": {"train": [{"source": "pvc://data/text.txt"}]},
    "training": {"sequenceLength": 32},
}
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ '<think></think>' if m.role == 'assistant' }}{{ m.content }}{{ eos_token }}"
    "{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
)
CASES = {
    "fsdp2": {"resources": {"nodes": 2}},
    "megatron": _PRETRAINING | {"resources": {"nodes": 2}, "parallelism": {"engine": "megatron"}},
    "lora": {"lora": {"rank": 2, "merge": True}},
    "prompts": prompt_learning(),
}
# What each release did otherwise than the next.
OWN_CASES = {
    "2309f00": {
        "bert": _PRETRAINING | {"model": {"source": "pvc://data/bert"}},
        # It passed over a file of this folder, and left the opening of each answer untrained.
        "reread": {"data": {"train": [{"source": "pvc://data/chats"}], "chatTemplate": _TEMPLATE}},
    },
    "5061f2c": {
        # It cut rows, left a file and columns out, and held out copies of rows that it trained on.
        "defaults": {
            "data": {"train": [{"source": "pvc://data/lossy"}]},
            "training": {"sequenceLength": None},
            "evaluation": {"generate": {"maxNewTokens": 4}},
        },
        "classify": {
            "task": "classify",
            "model": {"source": "pvc://data/bert"},
            "data": {"train": [{"source": "pvc://data/scores.jsonl"}]},
        },
        "experts": _PRETRAINING | {"model": {"source": "pvc://data/mixtral", "init": "random"}},
        "preference": {"task": "preference", "data": {"train": [{"source": "pvc://data/pairs.jsonl"}]}},
    },
}


def _write_inputs(folder):
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    rows = read_rows(QUICKSTART / "train.jsonl")[:20]
    text = "\n".join(f"{row['context']} {row['question']}" for row in rows)
    torch.manual_seed(0)
    llama = transformers.LlamaConfig(**sizes, vocab_size=models.VOCABULARY, bos_token_id=0, eos_token_id=0)
    bert = transformers.BertConfig(**sizes, vocab_size=200)
    for name, model, tokenizer in (
        ("llama", transformers.LlamaForCausalLM(llama), models.tiny_tokenizer()),
        ("bert", transformers.BertForPreTraining(bert), models.word_pieces(text, 200)),
    ):
        models.roughened(model).save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    (folder / "text.txt").write_text(text)
    write_rows(folder / "train.jsonl", rows)
    (folder / "chats").mkdir()
    for name, part in (("a.jsonl", rows[:12]), ("readme_qa.jsonl", rows[12:])):
        turns = [[("user", row["question"]), ("assistant", row["answers"]["text"][0])] for row in part]
        write_rows(
            folder / "chats" / name,
            [{"messages": [{"role": role, "content": text} for role, text in each]} for each in turns],
        )
    mixtral = transformers.MixtralConfig(
        **sizes, num_key_value_heads=2, num_local_experts=4, vocab_size=models.VOCABULARY
    )
    mixtral.save_pretrained(folder / "mixtral")
    models.tiny_tokenizer().save_pretrained(folder / "mixtral")
    asked = [{"prompt": row["question"], "context": row["context"], "hint": "Be brief."} for row in rows[:8]]
    answered = [row | {"completion": f" {number}"} for number, row in enumerate(asked)]
    (folder / "lossy").mkdir()
    write_rows(folder / "lossy/a.jsonl", [*answered * 2, {"prompt": text * 4, "completion": " Too late."}])
    write_rows(folder / "lossy/dev-ops.jsonl", answered[:1])
    write_rows(folder / "pairs.jsonl", [row | {"chosen": " Yes.", "rejected": " No."} for row in asked])
    labels = ("0.5", "NULL", "1,0", "1")
    write_rows(
        folder / "scores.jsonl", [{"text": row["question"], "label": labels[n % 4]} for n, row in enumerate(rows)]
    )
    write_rows(folder / "labelled.jsonl", [row | {"label": row["answers"]["text"][0]} for row in rows])


def _run(name, settings, folder):
    """Keeps the TrainingJob as it last was in each phase that it can be found in after an upgrade."""
    stated = job(name, **merged(merged(_COMMON, settings), {"output": {"location": f"pvc://models/{name}"}}))
    interrupted = threading.Event()

    def keep(decision):
        status, document = decision.status, stated.stated()
        if status.phase == "Restarting":
            interrupted.set()
        if status.phase == "Suspended":
            document = merged(document, {"spec": {"runPolicy": {"suspend": True}}})
        if status.phase in ("Suspended", "Succeeded") or (status.phase == "Running" and name.endswith("half")):
            file = folder / f"{name}-{status.phase.lower()}.json"
            file.write_text(json.dumps(document | {"status": status.to_json()}, indent=1) + "\n")

    assert run_locally(stated, VOLUMES, keep, print, interrupted).phase in ("Suspended", "Succeeded")


def main(release):
    (jobs := STORED / release / "jobs").mkdir(parents=True)
    for folder in VOLUMES.values():
        Path(folder).mkdir(parents=True)
    _write_inputs(Path(VOLUMES["data"]))
    for stage, faults in (("done", {}), ("half", {"*": [["stop_during_step", STOPPED_AFTER]]})):
        os.environ |= {variable["name"]: variable["value"] for variable in with_faults(faults)}
        for name, settings in (CASES | OWN_CASES.get(release, {})).items():
            _run(f"{name}-{stage}", settings, jobs)
    for name, folder in VOLUMES.items():
        shutil.move(folder, STORED / release / name)


if __name__ == "__main__":
    main(sys.argv[1])
