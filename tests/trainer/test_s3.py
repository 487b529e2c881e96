"""The stores that speak S3 a little differently from Amazon."""

import os
import subprocess
import sys
import time

import pytest
import torch
import transformers

from tests.support.s3 import R2, Google, behaving_like
from tests.support.training import downloaded

pytestmark = pytest.mark.slow


def small_parts():
    """So that a checkpoint of megabytes is uploaded in parts, as a real one is."""
    import s3fs

    s3fs.S3FileSystem.default_block_size = 5 << 20


def test_r2_gets_a_checkpoint_in_parts_of_one_size(train, store, data, tmp_path):
    config = transformers.AutoConfig.from_pretrained(data / "llama", intermediate_size=4096)
    config.save_pretrained(tmp_path / "wide")
    model = {"source": str(tmp_path / "wide"), "init": "random", "tokenizer": str(data / "llama")}
    with behaving_like(r2 := R2(), store.variables) as variables:
        settings = {"model": model, "training": {"maxSteps": 1}, "output": {"location": "s3://test/r2"}}
        assert train(environment=variables, hook=small_parts, **settings).report.checkpoints.latest.step == 1
    assert max(map(len, r2.uploads.values())) > 2


def as_if_large():
    """s3fs then copies every file in parts."""
    import s3fs.core

    s3fs.core.MANAGED_COPY_THRESHOLD = 1000


def test_googles_endpoint_takes_a_run_that_resumes_and_replaces_its_model(train, store, tmp_path):
    with behaving_like(Google(), store.variables) as variables:
        settings = {"environment": variables, "hook": as_if_large, "output": {"location": "s3://test/google"}}
        train(training={"maxSteps": 2}, **settings)
        train(**settings)
    result, expected = downloaded(store, "google", tmp_path / "result"), train()
    assert result.losses == expected.losses
    torch.testing.assert_close(result.weights, expected.weights)


_RIVALS = """
import threading
from concurrent.futures import ThreadPoolExecutor
from trainmaster_trainer.storage.locations import locate

claim, together = locate("s3://test/rivals/1", {}), threading.Barrier(4)
(claim.parent / "absent").remove()

def take(name):
    together.wait()
    try:
        return claim.create_exclusively(name.encode()) or name
    except FileExistsError:
        return ""

print("".join(ThreadPoolExecutor(4).map(take, "abcd")), claim.fs.cat_file(claim.path).decode())
"""


class SlowGoogle(Google):
    """The first write of the number arrives seconds after it was sent."""

    def __init__(self):
        self.delays = [4]

    def refusal(self, method, path, headers, body, exists):
        if method == "PUT" and path.endswith("/1") and self.delays:
            time.sleep(self.delays.pop())
        return super().refusal(method, path, headers, body, exists)


def test_the_ticket_of_a_killed_writer_holds_nobody_up_for_good(store, monkeypatch):
    monkeypatch.setattr("trainmaster_trainer.storage.s3._ABANDONED_SECONDS", 0.5)
    store.files.pipe_file("test/left/.1.ticket-old", b"")
    store.at("left/1").create_exclusively(b"mine")
    assert (store.files.ls("test/left"), store.files.cat("test/left/1")) == (
        ["test/left/.1.ticket-old", "test/left/1"],
        b"mine",
    )


def test_only_one_writer_gets_a_number_on_googles_endpoint_which_ignores_the_condition(store):
    with behaving_like(SlowGoogle(), store.variables) as variables:
        said = subprocess.check_output([sys.executable, "-c", _RIVALS], env=os.environ | variables, text=True)
    winners, stored = said.split()
    assert winners == stored
