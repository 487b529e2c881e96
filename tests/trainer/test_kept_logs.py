"""The logs that outlive their pods."""

import filecmp
import json
import os
import shutil
import signal
import subprocess

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.jobs import manifest, with_faults
from tests.support.paths import TRAINMASTER
from tests.support.stores import on_stores
from tests.support.training import SHORT_RUN
from tests.support.waiting import wait_for
from trainmaster.api.kept_logs import LogOrigin
from trainmaster.api.reasons import Failure
from trainmaster_trainer.storage.kept_logs import create_log, read_logs
from trainmaster_trainer.storage.locations import locate
from trainmaster_trainer.supervisor.logs import BoundedLog
from trainmaster_trainer.tools.download import download


@given(st.lists(st.tuples(st.sampled_from([1, 3000, 40_000]), st.integers(1, 200)), max_size=4))
def test_a_log_keeps_its_beginning_and_its_end_within_its_bound(stretches):
    log, lines = BoundedLog(), ["first\n"]
    lines += ("\u00e4" * size + "\n" for size, count in stretches for _ in range(count))
    for line in (*lines, "last\n"):
        log.add(line)
    first, *kept, last = log.content().decode().splitlines()
    left_out = sum(int(line[1:].split()[0].replace(",", "")) - 1 for line in kept if "left out" in line)
    assert (first, last, len(kept) + left_out, len(log.content()) <= 1 << 20) == ("first", "last", len(lines) - 1, True)


def test_no_log_replaces_another_and_those_of_earlier_releases_are_read(tmp_path):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/attempt-1-node-0.log").write_text("old\n")
    (tmp_path / "logs/notes.log").write_text("mine\n")
    for hour, node in ((11, 0), (10, 0), (10, 1)):
        origin = LogOrigin(job="a", attempt=1, is_preparation=False, node=node, started_at=f"2026-01-01T{hour}:00:00Z")
        create_log(locate(str(tmp_path), {}), origin).write(origin.header() + f"{hour}\n".encode())
    assert [each.text for each in read_logs(locate(str(tmp_path), {}), 0)] == ["old\n", "10\n", "11\n"]


@pytest.fixture
def command(tmp_path, data, outputs):
    def arguments(**changes):
        (tmp_path / "job.yaml").write_text(json.dumps(manifest(**SHORT_RUN | changes)))
        return [TRAINMASTER, "run", tmp_path / "job.yaml", f"--volume=data={data}", f"--volume=models={outputs}"]

    return arguments


def logs(outputs):
    return subprocess.check_output([TRAINMASTER, "logs", outputs / "demo"], text=True)


@pytest.mark.slow
def test_the_log_is_there_when_every_process_of_a_pod_is_killed_at_once(command, outputs):
    """As the kernel does under cgroup v2, when a pod runs out of memory."""
    secret = [{"name": "MY_TOKEN", "value": "tokens/s  ETA"}]  # which every step's line has
    process = psutil.Popen(command(training={"maxSteps": 100_000}, env=secret), stdout=subprocess.DEVNULL)
    try:
        wait_for(lambda: any("step 3/" in file.read_text() for file in outputs.glob("demo/logs/*.log")), 120)
    finally:
        for each in (process, *process.children(recursive=True)):
            each.kill()
    said = logs(outputs)
    assert (said.startswith("--- Attempt 1"), "step 3/100000" in said, "***" in said, "ETA" in said) == (
        True,
        True,
        True,
        False,
    )


@pytest.mark.acceptance
def test_every_attempt_has_its_log_and_a_refused_job_leaves_none(command, outputs):
    assert subprocess.run(command(model={"source": "pvc://data/none"})).returncode == 1
    assert not (outputs / "demo/logs").exists()
    faults = with_faults({"1.0": [["signal_at", "training.trainer:Trainer.train_step", 3, signal.SIGSEGV]]})
    subprocess.run(command(env=faults, runPolicy={"restartsInPlace": 0}), check=True)
    first, second = logs(outputs).split("--- Attempt 2")
    assert ("Segmentation fault" in first, first.splitlines()[-1][:8], second.splitlines()[-1][:10]) == (
        True,
        "Crashed:",
        "Completed:",
    )
    assert subprocess.run(command(model={"source": "pvc://data/qwen2"})).returncode == 1
    assert len(list(outputs.glob("demo/logs/*"))) == 2


@pytest.mark.slow
def test_a_log_in_an_output_among_the_data_is_not_taken_for_data(preview, data, tmp_path):
    (rows := tmp_path / "rows/out/logs").mkdir(parents=True)
    (rows / "preparation-1-node-0.log").write_text("ModelNotFound\n")
    shutil.copy(data / "six.jsonl", tmp_path / "rows")
    assert preview(data={"train": [{"source": str(tmp_path / "rows")}]})["kept"] == 6


@pytest.mark.slow
@on_stores("az")
def test_logs_and_models_are_read_from_a_bucket(store, data, tmp_path):
    with store.in_use():
        origin = LogOrigin(job="a", attempt=1, is_preparation=False, node=0)
        for text in (b"one\n", b"two\n"):
            create_log(locate(store.url("kept"), {}), origin).write(origin.header() + text)
        assert sorted(each.text for each in read_logs(locate(store.url("kept"), {}), 0)) == ["one\n", "two\n"]
        with pytest.raises(Failure, match="Deploy once the job has succeeded"):
            download(store.url("kept"), tmp_path)
        store.files.put(f"{data}/llama/", "test/kept/model/", recursive=True)
        download(store.url("kept/model"), tmp_path)
    assert not any(filecmp.cmpfiles(data / "llama", tmp_path, os.listdir(data / "llama"), shallow=False)[1:])
