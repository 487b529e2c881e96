"""Against MLflow's real server, on loopback."""

import json
import os
import socket
import subprocess
import sys
import urllib.request
from functools import partial
from pathlib import Path

import psutil
import pytest

from tests.support import hooks
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow
QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"http://127.0.0.1:{listener.getsockname()[1]}"


def is_healthy(address):
    """An open port says too little: it can come before the server answers."""
    try:
        with urllib.request.urlopen(f"{address}/health", timeout=5) as answer:
            return answer.read() == b"OK"
    except OSError:
        return False


@pytest.fixture
def server(tmp_path):
    # It has an environment of its own, because it holds pandas and pyarrow back.
    folder, address = Path(sys.prefix, "mlflow"), free_address()
    if not (folder / "bin/mlflow").exists():
        uv = Path(sys.executable).with_name("uv")
        subprocess.run([uv, "venv", "--quiet", "--allow-existing", "--python", sys.executable, folder], check=True)
        subprocess.run([uv, "pip", "install", "--quiet", "--python", folder, "mlflow>=3,<4"], check=True)
    port = address.rpartition(":")[2]
    command = [
        folder / "bin/mlflow",
        "server",
        "--workers=1",
        f"--port={port}",
        f"--backend-store-uri=sqlite:///{tmp_path}/db",
    ]
    process = psutil.Popen(command, cwd=tmp_path, env=os.environ | QUIET)
    try:
        wait_for(lambda: is_healthy(address), 180)
        yield address
    finally:
        for each in (*process.children(recursive=True), process):
            each.kill()


def ask(address, route, **body):
    request = urllib.request.Request(
        f"{address}/api/2.0/mlflow/{route}",
        json.dumps(body).encode() if body else None,
        {"Content-Type": "application/json"},
    )
    with urllib.request.urlopen(request) as answer:
        return json.load(answer)


def test_a_restart_adds_to_the_same_run(train, server):
    settings = {"tracking": {"mlflow": {"uri": server, "experiment": "it's ours"}}, "data": {"validationFraction": 0.2}}
    train("run", hook=partial(hooks.stop_during_step, 2), expect="Preempted", **settings)
    result = train("run", ranks=2, **settings)
    (run,) = ask(server, "runs/search", experiment_ids=["1"])["runs"]
    history = ask(server, f"metrics/get-history?run_id={run['info']['run_id']}&metric_key=train/loss&max_results=99")[
        "metrics"
    ]
    assert [(each["step"], each["value"]) for each in history] == list(enumerate(result.losses, start=1))
    assert (run["info"]["status"], run["info"]["run_name"]) == ("FINISHED", "run")
    assert {"before/loss", "after/loss", "validation/loss"} <= {each["key"] for each in run["data"]["metrics"]}
    assert {"key": "optimizer.learningRate", "value": "0.001"} in run["data"]["params"]


def test_a_server_that_is_away_costs_only_a_warning(train):
    result = train(tracking={"mlflow": {"uri": free_address()}})
    assert "MLflow takes no metrics" in result.report.warnings[0]
