"""Writes report.html for an attempt that failed. The ranks may be dead, so the supervisor does it."""

import contextlib
import threading

from trainmaster.api.reasons import Reason
from trainmaster.api.report import Assignment, Outcome, Report

_MOST_SECONDS = 15  # the storage may be what has failed
_WITHOUT_A_PAGE = (
    Reason.COMPLETED,
    Reason.PREPARED,
    Reason.PREEMPTED,
    Reason.OUTPUT_CONFLICT,
    Reason.EVALUATION_FAILED,
)


def write_failure_page(output: str, assignment: Assignment, outcome: Outcome) -> None:
    def write() -> None:
        from trainmaster_trainer.output.pages.facts import RunFacts
        from trainmaster_trainer.output.pages.report import write_report
        from trainmaster_trainer.storage.locations import locate

        with contextlib.suppress(Exception):
            run, report = RunFacts.read(locate(output, assignment.volumes)), outcome.report or Report()
            own = [each.get("attempt", 0) for each in run.launches if each.get("job") == assignment.uid]
            is_anothers = run.steps and not own and run.record.get("job") != assignment.uid
            if not is_anothers and max(own, default=0) <= assignment.attempt:
                report.report_page = write_report(run, outcome, report)

    if outcome.cause not in _WITHOUT_A_PAGE:
        (writer := threading.Thread(target=write, daemon=True)).start()
        writer.join(_MOST_SECONDS)
