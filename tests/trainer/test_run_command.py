"""`trainmaster run`, with its real supervisors."""

import contextlib
import fcntl
import json
import os
import pty
import re
import signal
import subprocess

import pytest

from tests.support.jobs import manifest, read_rows, with_faults
from tests.support.marks import in_acceptance
from tests.support.paths import TRAINMASTER
from tests.support.training import SHORT_RUN
from tests.support.waiting import wait_for
from trainmaster.api.documents import dump_documents

pytestmark = pytest.mark.slow


@pytest.fixture
def command(tmp_path, data, outputs):
    (tmp_path / "job.yaml").write_text(dump_documents([manifest(**SHORT_RUN)]))
    volumes = [f"--volume=data={data}", f"--volume=models={outputs}"]
    return lambda *settings: [
        TRAINMASTER,
        "run",
        tmp_path / "job.yaml",
        *volumes,
        *(f"--set={text}" for text in settings),
    ]


@pytest.mark.acceptance
def test_a_terminal_gets_a_bar_with_loss_speed_and_eta(command):
    ours, theirs = pty.openpty()
    process = subprocess.Popen(
        command("training.maxSteps=60"), stdout=theirs, env=os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    )
    os.close(theirs)
    screen = b""
    with contextlib.suppress(OSError):  # how a terminal says that the other end has closed
        while chunk := os.read(ours, 4096):
            screen += chunk
    assert process.wait() == 0
    assert re.search(r"━.*\d+/60  loss \d\.\d+  [\d,]+ tokens/s  (\d+% shared  )?ETA \d+s", screen.decode())


def test_ctrl_c_saves_and_the_same_command_resumes(command, outputs):
    process = subprocess.Popen(
        command("resources.nodes=2", "training.maxSteps=100000"), stdout=subprocess.PIPE, text=True
    )
    next(line for line in process.stdout if line.startswith("step 2/"))
    process.send_signal(signal.SIGINT)
    process.communicate()
    assert process.returncode == 1
    last = read_rows(outputs / "demo/metrics.jsonl")[-1]["step"]
    resumed = subprocess.run(command(f"training.maxSteps={last + 1}"), capture_output=True, text=True, check=True)
    assert f"Resuming after step {last}" in resumed.stdout


def test_a_failure_is_one_message_without_a_traceback(command):
    done = subprocess.run(command("data.train[0].source=nowhere.jsonl"), capture_output=True, text=True)
    assert done.returncode == 1
    assert re.fullmatch(r"Failed \(DataNotFound\): .*nowhere.jsonl does not exist.*\n", done.stdout + done.stderr)


def test_a_claim_needs_a_folder(command):
    done = subprocess.run(command()[:4], capture_output=True, text=True)
    assert (done.returncode, "--volume models=DIR" in done.stderr) == (2, True)


def test_two_nodes_restart_in_place_after_a_stall_and_step_down_when_memory_runs_out(command, outputs, train):
    faults = {
        "1.0": [["sleep_at", "training.trainer:Trainer.train_step", 3, 600, 1]],
        "1.1": [["out_of_memory", "training.trainer:Trainer.train_step", 1, 1]],
    }
    settings = ["resources.nodes=2", "checkpoints.everySteps=1", "runPolicy={stallTimeout: 8s, backoffLimit: 0}"]
    done = subprocess.run(command(*settings, f"env={json.dumps(with_faults(faults))}"), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    story = r"The stack of rank 1.*hooks\.py.*Stalled: .*GpuOutOfMemory: .*stepped down to microBatchSize 1"
    assert re.search(story, done.stdout, re.DOTALL), done.stdout
    assert json.loads((outputs / "demo/run.json").read_text())["plan"]["stepsDown"] == 1
    losses = [line["loss"] for line in read_rows(outputs / "demo/metrics.jsonl")]
    assert losses == pytest.approx(train().losses, abs=1e-4)


@pytest.mark.acceptance
def test_when_restarts_in_place_are_used_up_a_new_attempt_follows_and_the_log_is_kept(command, outputs):
    faults = {"1.0": [["signal_at", "training.trainer:Trainer.train_step", 3, signal.SIGSEGV]]}
    settings = ["runPolicy.restartsInPlace=0", f"env={json.dumps(with_faults(faults))}"]
    done = subprocess.run(command(*settings), capture_output=True, text=True, check=True)
    assert "Attempt 1 ended: Rank 0 was killed by SIGSEGV" in done.stdout
    assert "Segmentation fault" in (outputs / "demo/logs/attempt-1-node-0.log").read_text()
    assert json.loads((outputs / "demo/run.json").read_text())["lostSteps"] == 2


@pytest.mark.parametrize("reader", ["is gone", in_acceptance("has stopped reading")])
def test_saving_and_stopping_need_no_reader_of_the_output(command, outputs, reader):
    """As with `| head`, or with `| tee` when Ctrl-C ends tee first."""
    process = subprocess.Popen(command("training.maxSteps=100000"), stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    fcntl.fcntl(process.stdout, fcntl.F_SETPIPE_SZ, 4096)
    process.stdout.readline()
    if reader == "is gone":
        process.stdout.close()
    wait_for(lambda: (outputs / "demo/metrics.jsonl").read_text().count("\n") > 120, 90)
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 1
    last = read_rows(outputs / "demo/metrics.jsonl")[-1]["step"]
    assert (outputs / f"demo/checkpoints/step-{last:08d}-w1/trainmaster.json").exists()


def test_an_error_that_recurs_at_the_same_step_is_tried_twice(command):
    faults = with_faults({"*": [["raise_at", "training.trainer:Trainer.train_step", 2, "not an exception"]]})
    done = subprocess.run(command(f"env={json.dumps(faults)}"), capture_output=True, text=True)
    assert (done.stdout.count("step 1/4"), "twice at the same step" in done.stderr) == (2, True)
