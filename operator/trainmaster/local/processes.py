"""One attempt's trainers as local processes, seen as a child and its pods."""

import json
import math
import os
import socket
import subprocess
import sys
import tempfile
import threading
import urllib.request
from collections.abc import Callable
from datetime import UTC, datetime
from http.client import HTTPException
from pathlib import Path

from trainmaster.api.job import TrainingJob
from trainmaster.api.report import (
    ASSIGNMENT_VARIABLE,
    CORES_VARIABLE,
    MAX_REPORT_BYTES,
    Assignment,
    Outcome,
    Plan,
    Report,
)
from trainmaster.api.spec import Spec
from trainmaster.api.status import Status
from trainmaster.api.units import amount
from trainmaster.planning.environment import tuning_variables
from trainmaster.reconcile.model import Child, Exit, Pod
from trainmaster.rendering.variables import assignment_of

# -P keeps the working directory off the import path.
SUPERVISOR = [sys.executable, "-P", "-m", "trainmaster_trainer.supervisor.main"]
_LOOPBACK = "127.0.0.1"


def supervisor_variables(spec: Spec, plan: Plan, assignment: Assignment) -> dict[str, str]:
    """Outside a cluster there are no Secrets: what would come from one must be in the environment."""
    stated = {variable.name: variable.value or "" for variable in spec.env if variable.value_from is None}
    if assignment.preparation and spec.preparation.cpu is not None:
        stated[CORES_VARIABLE] = str(max(1, math.ceil(amount(spec.preparation.cpu))))
    return (
        tuning_variables(spec, plan)
        | dict(os.environ)
        | stated
        | {ASSIGNMENT_VARIABLE: json.dumps(assignment.to_json())}
    )


def reserve_port() -> socket.socket:
    """Bound, but not listening: a trainer can listen on its port, and no other program is handed it."""
    reserved = socket.socket()
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.bind((_LOOPBACK, 0))
    return reserved


def _gpus_of_node(node: int, per_node: int) -> str:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    devices = visible.split(",") if visible is not None else [str(index) for index in range((node + 1) * per_node)]
    return ",".join(devices[node * per_node : (node + 1) * per_node])


class LocalAttempt:
    def __init__(self, job: TrainingJob, status: Status, volumes: dict[str, str], log: Callable[[str], None]) -> None:
        assert status.plan and status.last_attempt
        self._attempt = attempt = status.last_attempt
        self._folder = tempfile.TemporaryDirectory(prefix="trainmaster-")
        self._exits: dict[int, Exit] = {}
        self.stopping = False
        self._reserved = [reserve_port() for _ in range(3)]
        rendezvous_port, link_port, self._report_port = (each.getsockname()[1] for each in self._reserved)
        spec = job.spec
        shared = supervisor_variables(spec, status.plan, assignment_of(job, status, volumes)) | {
            "MASTER_ADDR": _LOOPBACK,
            "MASTER_PORT": str(rendezvous_port),
            "TRAINMASTER_REPORT_ADDRESS": f"{_LOOPBACK}:{self._report_port}",
            "TRAINMASTER_LINK_PORT": str(link_port),
            "TRAINMASTER_PARENT_PID": str(os.getpid()),
        }
        self._processes = []
        for node in range(attempt.nodes):
            own = {"PET_NODE_RANK": str(node), "TRAINMASTER_OUTCOME_FILE": str(self._outcome_file(node))}
            if spec.resources.gpu:
                own["CUDA_VISIBLE_DEVICES"] = _gpus_of_node(node, attempt.gpus // attempt.nodes)
            process = subprocess.Popen(
                SUPERVISOR,
                env=shared | own,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                start_new_session=True,  # Ctrl-C must reach it as an orderly stop, not directly
            )
            self._processes.append(process)
            threading.Thread(target=self._serve, args=(node, process, log), daemon=True).start()

    def _outcome_file(self, node: int) -> Path:
        return Path(self._folder.name, f"outcome-{node}")

    def _serve(self, node: int, process: subprocess.Popen[str], log: Callable[[str], None]) -> None:
        try:
            for line in process.stdout or ():
                log(line.rstrip("\n") if node == 0 else f"[node {node}] {line.rstrip()}")
        finally:
            code, file = process.wait(), self._outcome_file(node)
            outcome = Outcome.parse(file.read_text(encoding="utf-8")) if file.exists() else None
            self._exits[node] = Exit(code, datetime.now(UTC), outcome)

    @property
    def child(self) -> Child:
        return Child(self._attempt.name, self._attempt.name, self._attempt.key, "job")

    @property
    def ended(self) -> bool:
        return len(self._exits) == len(self._processes)

    def pods(self) -> tuple[Pod, ...]:
        return tuple(
            Pod(f"node-{node}", str(process.pid), self._attempt.key, node, started=True, exit=self._exits.get(node))
            for node, process in enumerate(self._processes)
        )

    def report(self) -> Report | None:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(f"http://{_LOOPBACK}:{self._report_port}/report", timeout=2) as response:
                return Report.parse(response.read(MAX_REPORT_BYTES + 1))
        except (OSError, HTTPException):
            return None

    def stop(self) -> None:
        self.stopping = True
        for process in self._processes:
            process.terminate()

    def close(self) -> None:
        """Ends at once whatever still runs."""
        for process in self._processes:
            process.kill()
            process.wait()
        for reserved in self._reserved:
            reserved.close()
        self._folder.cleanup()
