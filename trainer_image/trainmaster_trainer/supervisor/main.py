"""The pod's main process. It writes the pod's outcome."""

import json
import os
import signal
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from pydantic import ValidationError

from trainmaster.api.base import describe_errors
from trainmaster.api.placement import Resources
from trainmaster.api.reasons import Failure, Reason, Retry
from trainmaster.api.report import ASSIGNMENT_VARIABLE, LINK_PORT, NODES_FILE_VARIABLE, REPORT_PORT, Assignment, Outcome
from trainmaster.api.spec import Spec
from trainmaster_trainer.runtime.channel import SCRATCH_VARIABLE
from trainmaster_trainer.runtime.failures import name_failure
from trainmaster_trainer.runtime.processes import signal_when_parent_dies
from trainmaster_trainer.runtime.redaction import redact
from trainmaster_trainer.supervisor.failure_page import write_failure_page
from trainmaster_trainer.supervisor.log_keeper import LogKeeper
from trainmaster_trainer.supervisor.logs import held, log, stream
from trainmaster_trainer.supervisor.node import Node
from trainmaster_trainer.supervisor.server import serve


def supervise(spec: Spec, assignment: Assignment, number: int, at_the_end: ExitStack) -> Outcome:
    nsys = None
    if assignment.preparation:  # one process does it, whatever the job's size
        spec = spec.model_copy(update={"resources": Resources(), "profiling": None})
    if number == 0 and spec.profiling and spec.profiling.tool == "nsys":
        from trainmaster_trainer.supervisor.nsys import Nsys  # it needs the storage libraries

        nsys = Nsys(spec.output.location, assignment)
    node = Node(spec, assignment, number, nsys)
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, lambda *_: node.ask_to_stop())
    host, _, port = os.environ.get("TRAINMASTER_REPORT_ADDRESS", f":{REPORT_PORT}").rpartition(":")
    if number == 0:
        serve(host, int(port), node.report)
    node.link.open(os.environ["MASTER_ADDR"], host, int(os.environ.get("TRAINMASTER_LINK_PORT", LINK_PORT)))
    has_output = not assignment.preparation or (assignment.preparation.output and assignment.preparation.data)
    keeper = LogKeeper(spec.output.location, assignment, number, node.has_locked_output) if has_output else None
    outcome = node.run()
    if nsys:
        nsys.publish()
    if number == 0 and (not assignment.preparation or assignment.preparation.output):
        write_failure_page(spec.output.location, assignment, outcome)
    if keeper and (keeper.has_begun or _deserves_a_log(outcome, node.has_locked_output())):
        at_the_end.callback(keeper.finish)
    return outcome


def _deserves_a_log(outcome: Outcome, has_locked_output: bool) -> bool:
    """A local run that is refused at once has said all on its terminal. Another run's folder is never touched."""
    is_watched = "TRAINMASTER_PARENT_PID" in os.environ and outcome.cause.retry is not Retry.COUNTED
    return outcome.cause is not Reason.OUTPUT_CONFLICT and (has_locked_output or not is_watched)


def _as_admitted(spec: Spec, assignment: Assignment) -> tuple[Spec, Assignment]:
    """A queue may have admitted fewer pods than were asked for. The operator tells each pod how many."""
    if not (name := os.environ.get(NODES_FILE_VARIABLE)):
        return spec, assignment
    log("Waiting to be told how many pods the queue has admitted.")
    while not (nodes := Path(name).read_text(encoding="utf-8").strip()):
        time.sleep(0.2)
    spec = spec.on_nodes(int(nodes))
    assignment = assignment.model_copy(update={"spec": spec.for_trainer()})
    os.environ[ASSIGNMENT_VARIABLE] = json.dumps(assignment.to_json())  # for the ranks
    return spec, assignment


def _run(at_the_end: ExitStack) -> Outcome:
    try:
        assignment = Assignment.model_validate_json(os.environ[ASSIGNMENT_VARIABLE])
        spec = Spec.model_validate(assignment.spec)
    except ValidationError as error:
        return Outcome.of(
            Reason.INVALID_SPEC,
            "spec.image: the trainer and the operator are of different releases. Use the image that came with the "
            f"operator, and the job resumes from its last checkpoint. ({describe_errors(error)[0]})",
        )
    with tempfile.TemporaryDirectory(prefix="trainmaster-", ignore_cleanup_errors=True) as scratch:
        os.environ[SCRATCH_VARIABLE] = scratch
        try:
            return supervise(*_as_admitted(spec, assignment), int(os.environ["PET_NODE_RANK"]), at_the_end)
        except (Failure, OSError) as error:
            failure = name_failure(error)
            return Outcome.of(failure.reason, failure.message)


def main() -> None:
    if ASSIGNMENT_VARIABLE not in os.environ:
        sys.exit("This is the main process of a training pod. To train on this machine, use `trainmaster run`.")
    if "TRAINMASTER_PARENT_PID" in os.environ:
        signal_when_parent_dies(signal.SIGTERM)
    with ExitStack() as at_the_end:  # the outcome comes before the log's last copy: the grace period may be running out
        outcome = _run(at_the_end)
        outcome.message = redact(outcome.message)
        Path(os.environ.get("TRAINMASTER_OUTCOME_FILE", "/dev/termination-log")).write_bytes(outcome.encode())
        # `trainmaster run` prints the root cause itself.
        (held.add if "TRAINMASTER_PARENT_PID" in os.environ else log)(f"{outcome.reason}: {outcome.message}\n")
    stream().drain()
    # Kubernetes would take an early stop with exit code 0 for a success.
    sys.exit(0 if outcome.cause.is_success else 1)


if __name__ == "__main__":
    main()
