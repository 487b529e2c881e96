"""NeMo Run, in an environment of its own: its urllib3 is older than the other libraries want."""

import base64
import os
import shlex
import shutil
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.jobs import job, manifest, read_rows
from tests.support.paths import ROOT
from tests.support.training import SHORT_RUN
from tests.support.waiting import wait_for
from trainmaster.api.documents import dump_documents
from trainmaster.api.reasons import Failure
from trainmaster.local.payload import decode, encode

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("nemo")]
EXPERIMENT = """
import sys
import nemo_run as run
from trainmaster.api.manifest import load_job
from trainmaster.nemo import task

with run.Experiment("demo") as experiment:
    script = task(load_job("job.yaml"), {"data": sys.argv[1]}, python=sys.argv[2])
    experiment.add(script, executor=run.LocalExecutor(), name="train")
    experiment.run()
print("Status:", experiment.status(return_dict=True)["train"]["status"])
"""


@pytest.fixture(scope="module")
def nemo_python():
    folder = Path(sys.prefix, "nemo")
    if not (folder / "ready").exists():
        uv = Path(sys.executable).with_name("uv")
        subprocess.run([uv, "venv", "-q", "--allow-existing", "--python", sys.executable, folder], check=True)
        subprocess.run([uv, "pip", "install", "-q", "--python", folder, "-e", f"{ROOT}[nemo]"], check=True)
        # The trainer's libraries are borrowed.
        (next(folder.glob("lib/*/site-packages")) / "tests.pth").write_text(sysconfig.get_path("purelib"))
        (folder / "ready").touch()
    return folder / "bin/python"


@pytest.fixture
def call(nemo_python, tmp_path):
    stated = manifest("7b.demo", **SHORT_RUN, output={"location": "it's $here"}, env=[{"name": "A", "value": "b"}])
    (tmp_path / "job.yaml").write_text(dump_documents([stated]))

    def run(*arguments, code=0, before=()):
        variables = os.environ | {"NEMORUN_HOME": str(tmp_path / "home"), "SLURM_CONF": str(tmp_path / "slurm.conf")}
        command = [*before, nemo_python, *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run


def losses(tmp_path):
    return [line["loss"] for line in read_rows(tmp_path / "it's $here/metrics.jsonl")]


def test_a_manifest_trains_through_the_local_executor(call, train, data, tmp_path):
    assert "Status: SUCCEEDED" in call("-c", EXPERIMENT, data, sys.executable)
    assert losses(tmp_path) == train().losses


SLURM = ["-m", "trainmaster", "run", "job.yaml", "--executor=slurm", "--account=lab", "--time=1:00:00"]


@pytest.mark.acceptance
def test_a_dry_run_prints_the_batch_script(call):
    options = [
        "--partition=gpu",
        "--container-image=team/trainer:1",
        "--mount=/a:/b",
        "--volume=data=/data",
        "--dry-run",
    ]
    script = call(*SLURM, *options, "--set=resources={nodes: 2, gpu: {perNode: 8}}")
    flags = ["account=lab", "partition=gpu", "time=1:00:00", "nodes=2", "gpus-per-node=8", "ntasks-per-node=1"]
    assert all(f"#SBATCH --{flag}\n" in script for flag in flags), script
    assert "--container-image team/trainer:1 --container-mounts /data:/data,/a:/b," in script
    assert "python3 -m trainmaster task " in script
    too_large = ["--set=model.preset=llama3-70b", "--set=resources.gpu.type=l4"]
    assert "does not fit" in call(*SLURM, *options, *too_large, code=1)


def test_text_stays_text_on_sruns_line_and_variables_stay_out_of_the_script(call, tmp_path):
    image, mount = "a b$(touch made)", "/it's;`x`:/b"
    options = [f"--container-image={image}", f"--mount={mount}", "--volume=data=/my data", "--dry-run"]
    script = call(*SLURM, *options, "--set=env=[{name: PASS, value: hunter2}]")
    words = shlex.split(next(line for line in script.splitlines() if "trainmaster task" in line))
    assert words[words.index("--container-image") + 1] == image
    assert words[words.index("--container-mounts") + 1].startswith(f"/my data:/my data,{mount},")
    assert b"hunter2" not in script.encode() + base64.urlsafe_b64decode(words[-1])
    assert not any(b"hunter2" in file.read_bytes() for file in tmp_path.glob("home/**/*") if file.is_file())


def test_a_task_gets_its_variables_through_the_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    payload = encode(stated := job(env=[{"name": "PASS", "value": "hunter2"}]), {}, Path())
    assert decode(payload)[0].spec.env == stated.spec.env
    with pytest.raises(Failure, match="lacks PASS"):
        decode(payload)


@pytest.fixture
def slurm(tmp_path):
    """One node, in a network of its own that has only loopback. Gives the command that enters it."""
    if not shutil.which("slurmd") or os.geteuid():
        pytest.skip("needs root, and Debian's slurm-wlm")
    host = socket.gethostname().partition(".")[0]
    (tmp_path / "slurm.conf").write_text(
        f"""ClusterName=test
SlurmctldHost={host}(127.0.0.1)
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
SlurmUser=root
CommunicationParameters=NoAddrCache
StateSaveLocation={tmp_path}/state
SlurmdSpoolDir={tmp_path}/spool
SlurmctldPidFile={tmp_path}/slurmctld.pid
SlurmdPidFile={tmp_path}/slurmd.pid
JobCompType=jobcomp/filetxt
JobCompLoc={tmp_path}/completed
NodeName={host} NodeAddr=127.0.0.1 CPUs=1
PartitionName=main Nodes={host} Default=YES State=UP
"""
    )
    # getaddrinfo answers only if some address besides 127.0.0.1 exists.
    start = "ip link set lo up; ip address add 127.0.0.2/8 dev lo; slurmctld -D & exec slurmd -D"
    variables = os.environ | {"SLURM_CONF": str(tmp_path / "slurm.conf")}
    with (tmp_path / "slurm.log").open("w") as log:
        command = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c", start]
        daemons = subprocess.Popen(command, env=variables, stdout=log, stderr=log)
    enter = ["nsenter", f"--net=/proc/{daemons.pid}/ns/net"]
    try:
        wait_for((tmp_path / "spool").exists, 30, (tmp_path / "slurm.log").read_text)
        wait_for(
            lambda: b"idle" in subprocess.run([*enter, "sinfo"], env=variables, capture_output=True).stdout,
            30,
            (tmp_path / "slurm.log").read_text,
        )
        yield enter
    finally:
        daemons.kill()
        daemons.wait()


@pytest.mark.acceptance
def test_a_manifest_trains_through_a_real_slurm(call, slurm, train, data, tmp_path):
    call(*SLURM, "--partition=main", f"--volume=data={data}", "--detach", before=slurm)
    completed = tmp_path / "completed"
    wait_for(lambda: completed.exists() and completed.read_text())
    logs = "".join(file.read_text() for file in tmp_path.glob("home/**/*.out"))
    assert "JobState=COMPLETED" in completed.read_text(), logs
    assert losses(tmp_path) == train().losses
