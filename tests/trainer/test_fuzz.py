"""Mutated manifests and data files give a result or a named error. The acceptance cases run ten minutes each."""

import contextlib
import json
import random
import time

import pytest

from tests.support.chats import said, user
from tests.support.jobs import job
from tests.support.paths import ROOT
from tests.trainer.test_chat import OPENAI_TOOLS, SHAREGPT_TOOLS, WITH_TOOLS
from tests.trainer.test_reading import SAME
from trainmaster.api.documents import InvalidManifest
from trainmaster.api.manifest import load_job
from trainmaster.api.reasons import Failure
from trainmaster.api.status import Status
from trainmaster.reconcile.admission import admit_job
from trainmaster.reconcile.model import Cluster
from trainmaster_trainer.data.sources import find_source
from trainmaster_trainer.run.locating import find_identity
from trainmaster_trainer.run.tasks import TASKS
from trainmaster_trainer.storage.digests import Stamps

LONG = pytest.param(600, marks=[pytest.mark.acceptance, pytest.mark.timeout(3600)])
PIECES = [
    *(bytes([byte]) for byte in b"{}[]:,\"'\\\n\r\t #&*!|>%?-=~;\0\xff"),
    *b"null true 1e999 NaN .inf 0x_ 0o9 1:2 -0 <<: &a *a --- !!set !!int !!omap !!pairs %YAML".split(),
    *rb"\ud800 \U99999999".split(),
    *b'[] {} [[]] "" [null] {"a":1} "role" "content" "data" "text" "messages" "tool_calls" "arguments"'.split(),
    b"9" * 5000,
    b"[" * 700,
    b"\xef\xbb\xbf",
]
VALUES = [None, True, 0, -1, 1.5, 10**30, "", " ", "x", "\ud800", "[1]", "{}", [], {}, [None], [[]], [{}], {"a": []}]


def with_another_value(rolls, value):
    if not value or not isinstance(value, dict | list) or rolls.random() < 0.15:
        return rolls.choice(VALUES)
    copy, key = value.copy(), rolls.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy[key] = with_another_value(rolls, value[key])
    return copy


def mutated(rolls, content):
    if content.startswith(b"{") and rolls.random() < 0.6:
        with contextlib.suppress(ValueError):
            return json.dumps(with_another_value(rolls, json.loads(content))).encode()
    for _ in range(rolls.randint(1, 3)):
        start, other = rolls.randrange(len(content) + 1), rolls.randrange(len(content) + 1)
        piece = rolls.choice(
            [b"", rolls.choice(PIECES), rolls.choice(PIECES), rolls.randbytes(1), content[other:][:20]]
        )
        content = content[:start] + piece + content[start + rolls.choice([0, 1, len(piece), rolls.randrange(20)]) :]
    return content


def fuzz(seeds, folder, seconds, read, named):
    rolls, end, counts, escapes = random.Random(seconds), time.process_time() + seconds, [0, 0], {}
    while time.process_time() < end:
        name, content = rolls.choice(seeds)
        (folder / name).write_bytes(content := mutated(rolls, content))
        try:
            read(folder / name)
            counts[0] += 1
        except named:
            counts[1] += 1
        except Exception as error:
            escapes.setdefault(f"{type(error).__name__}: {error}"[:60], (name, content[:1500]))
    print(f"{counts[0]:,} were read, and {counts[1]:,} refused by name")
    assert all(counts)
    assert not escapes, "\n".join(map(str, escapes.items()))


@pytest.mark.parametrize("seconds", [3, LONG])
def test_manifests(tmp_path, seconds):
    files = sorted(ROOT.glob("examples/*.yaml"))
    seeds = [
        ("job.yaml", each)
        for file in files
        for each in (file.read_bytes(), json.dumps(load_job(file).stated()).encode())
    ]
    fuzz(
        seeds,
        tmp_path,
        seconds,
        lambda file: admit_job(load_job(file), Cluster(), Status()),
        (InvalidManifest, Failure),
    )


@pytest.mark.parametrize("seconds", [3, LONG])
def test_data(tmp_path, data, seconds):
    spec = job(data={"chatTemplate": WITH_TOOLS.replace("<|im_end|>", "<|endoftext|>")}).spec
    task = TASKS["sft"].rows(spec, find_identity(spec, {"data": str(data)}, {}, Stamps()).describe(spec))
    squad = {"question": "Q?", "answers": [{"text": "A"}]}
    rows = [OPENAI_TOOLS, SHAREGPT_TOOLS, {"data": [{"paragraphs": [{"context": "C", "qas": [squad]}]}]}]
    rows += [
        {"instruction": "Do.", "input": "", "output": "A", "history": [["a", "b"]]},
        {"input_ids": [1, 2], "labels": [-100, 2]},
    ]
    rows += [{"prompt": [user("Q")], "completion": [said([{"text": "<think>a</think>b", "weight": 1}], train=True)]}]
    seeds = [(name, content if isinstance(content, bytes) else content.encode()) for name, content in SAME.items()]
    seeds += [("a.jsonl", json.dumps(row).encode()) for row in rows * 6] + [("a.txt", b"One.\nTwo.")]

    def read(file):
        entry = spec.data.train[0].model_copy(update={"source": str(file)})
        task.prepare(entry, find_source(entry, "source", "train", {}, {}), tmp_path)

    fuzz(seeds, tmp_path, seconds, read, Failure)
