"""Runs rank 0 under Nsight Systems."""

import shutil

from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.report import Assignment
from trainmaster_trainer.storage.locations import locate


class Nsys:
    def __init__(self, output: str, assignment: Assignment) -> None:
        if not shutil.which("nsys"):
            raise Failure(
                Reason.INVALID_SPEC,
                "spec.profiling.tool: this image has no nsys. Build it on its default base, or use torch.",
            )
        self._folder = locate(output, assignment.volumes) / "profiles"
        self._attempt = assignment.attempt

    def wrapper(self, restarts: int) -> list[str]:
        # nsys reads % in a name as the start of a pattern.
        stem = str(self._folder.staging() / f"attempt-{self._attempt}-{restarts}").replace("%", "%%")
        capture = ["--capture-range=cudaProfilerApi", "--capture-range-end=stop"]
        return ["nsys", "profile", "--trace=cuda,nvtx", "--sample=none", *capture, "--force-overwrite=true", "-o", stem]

    def publish(self) -> None:
        self._folder.publish()
