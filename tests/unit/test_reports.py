import asyncio
import errno
import json
import os
import subprocess
import sys
import urllib.request

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from tests.support.jobs import job
from trainmaster.api.reasons import Reason
from trainmaster.api.report import ASSIGNMENT_VARIABLE, MAX_OUTCOME_BYTES, Assignment, Outcome, Progress, Report
from trainmaster.controller.polling import fetch_report, polling_session
from trainmaster_trainer.runtime.failures import name_failure
from trainmaster_trainer.runtime.redaction import redact
from trainmaster_trainer.supervisor.server import serve

REPORT = Report(stage="Training", progress=Progress(step=3, max_steps=9, loss=1.5))


@given(st.characters(), st.integers(0, 5000))
def test_any_last_word_fits_a_termination_message(character, count):
    outcome = Outcome.of(Reason.BAD_DATA, character * count)
    outcome.report = REPORT.model_copy(update={"warnings": ["w" * 500] * 8})
    assert len(outcome.encode()) <= MAX_OUTCOME_BYTES
    read = Outcome.parse(outcome.encode().decode())
    assert (read.cause, read.report.progress) == (Reason.BAD_DATA, REPORT.progress)


async def poll(port):
    async with polling_session() as session:
        return await fetch_report(session, "127.0.0.1", port)


def test_the_operator_and_prometheus_read_the_supervisor():
    server = serve("127.0.0.1", 0, lambda: REPORT)
    port = server.socket.getsockname()[1]
    assert asyncio.run(poll(port)) == REPORT
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
        assert b"trainmaster_trainer_loss 1.5" in response.read()
    server.shutdown()


@pytest.mark.parametrize(
    "answer",
    ["silence", "{}" + " " * 20_000, "<html>"],
    ids=["silent", "huge", "not JSON"],
)
def test_a_bad_report_is_ignored(answer):
    async def handle(_):
        await asyncio.sleep(3 if answer == "silence" else 0)
        return web.Response(text="{}" if answer == "silence" else answer)

    async def scenario():
        runner = web.ServerRunner(web.Server(handle), shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        try:
            return await poll(runner.addresses[0][1])
        finally:
            await runner.cleanup()

    assert asyncio.run(scenario()) is None


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), "StorageFull"),
        (RuntimeError("CUDA out of memory. Tried to allocate 2 GiB"), "GpuOutOfMemory"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), "HostOutOfMemory"),
        (RuntimeError("CUDA error: uncorrectable ECC error encountered"), "GpuFault"),
        (RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer"), "CollectiveFailed"),
        (KeyError("x"), "Crashed"),
        (OSError(errno.EDQUOT, "in another language"), "StorageFull"),
        (OSError(errno.EIO, "in another language"), "StorageUnreachable"),
        (OSError(errno.ESTALE, "in another language"), "StorageUnreachable"),
        (Exception("Error while serializing: I/O error: x (os error 28)"), "StorageFull"),
        (
            RuntimeError("NCCL error in: x.cpp:1, unhandled cuda error\nCuda failure 2 'out of memory'"),
            "GpuOutOfMemory",
        ),
        (RuntimeError("CUDA error: no kernel image is available for execution on the device"), "InvalidSpec"),
        (RuntimeError("CUDA error: device-side assert triggered"), "Crashed"),
    ],
)
def test_exceptions_get_names(error, reason):
    assert name_failure(error).reason == reason


def test_what_is_no_report_or_outcome_of_this_release_is_not_believed():
    assert Report.parse(json.dumps({"stage": "Judging"}).encode()) is None
    assert Outcome.parse(json.dumps({"reason": "BadReward", "message": "Why."})) is None


@pytest.mark.parametrize("version", [1, 2, 4])
def test_a_trainer_refuses_the_operator_of_another_release(version, tmp_path):
    assignment = Assignment(uid="a", attempt=1, spec=job().spec.for_trainer(), volumes={}).to_json()
    variables = {ASSIGNMENT_VARIABLE: json.dumps(assignment | {"formatVersion": version})}
    variables["TRAINMASTER_OUTCOME_FILE"] = str(tmp_path / "outcome")
    done = subprocess.run([sys.executable, "-m", "trainmaster_trainer.supervisor.main"], env=os.environ | variables)
    outcome = Outcome.parse((tmp_path / "outcome").read_text())
    assert (done.returncode, outcome.reason, "different releases" in outcome.message) == (1, "InvalidSpec", True)


def test_secrets_are_redacted(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_abcdefghij\n")
    assert redact(r"b'Bearer hf_abcdefghij\n' at https://me:pw@proxy/x") == r"b'Bearer ***\n' at https://***@proxy/x"
