"""One training process."""

import contextlib
import faulthandler
import gc
import importlib
import os
import signal
import sys
import traceback

from trainmaster.api.reasons import Failure
from trainmaster.api.report import ASSIGNMENT_VARIABLE, Assignment, Outcome
from trainmaster_trainer.runtime.channel import OPTIONS_VARIABLE, LaunchOptions, Reporter
from trainmaster_trainer.runtime.failures import name_failure
from trainmaster_trainer.runtime.liveness import start_heartbeats
from trainmaster_trainer.runtime.processes import signal_when_parent_dies
from trainmaster_trainer.runtime.redaction import redact

# Most of a start goes into importing these. They start CUDA, but take no memory on a GPU.
_SLOW_IMPORTS = (
    "trainmaster_trainer.run.main",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.auto.modeling_auto",
    "transformers.models.llama.modeling_llama",
)


def _import_libraries(assignment: Assignment) -> None:
    """Collecting garbage meanwhile would take a sixth of that time, and find next to none."""
    gc.disable()
    with contextlib.suppress(Exception):  # the launch will meet it again, and name it
        for module in (*_SLOW_IMPORTS, *(["peft"] if "lora" in assignment.spec else [])):
            importlib.import_module(module)
    gc.freeze()
    gc.enable()


def _wait_as_a_spare(assignment: Assignment) -> str:
    _import_libraries(assignment)
    return sys.stdin.readline() or sys.exit()


def _work(assignment: Assignment, options: LaunchOptions, reporter: Reporter) -> Outcome:
    """The imports are here, so that a broken image gets a named failure too."""
    import transformers

    from trainmaster_trainer.run.main import train
    from trainmaster_trainer.run.prepare import prepare
    from trainmaster_trainer.storage.unpickling import restrict_unpickling

    transformers.logging.disable_progress_bar()
    restrict_unpickling()
    if assignment.preparation:
        return prepare(assignment, assignment.preparation, reporter)
    return train(assignment, options, reporter)


def main() -> None:
    signal_when_parent_dies(signal.SIGKILL)
    faulthandler.enable(sys.__stderr__ or 2)
    faulthandler.register(signal.SIGUSR1, sys.__stderr__ or 2)
    assignment = Assignment.model_validate_json(os.environ[ASSIGNMENT_VARIABLE])
    options = LaunchOptions.model_validate_json(os.environ.get(OPTIONS_VARIABLE) or _wait_as_a_spare(assignment))
    reporter = Reporter()
    start_heartbeats(reporter.heartbeat)
    _import_libraries(assignment)
    try:
        outcome = _work(assignment, options, reporter)
    except BaseException as error:
        if not isinstance(error, Failure):
            traceback.print_exc()
        failure = name_failure(error)
        outcome = Outcome.of(failure.reason, redact(failure.message))
        step = reporter.report.progress.step if reporter.report.progress else 0
        outcome.signature = failure.signature and f"{failure.signature}@{step}"
    reporter.send(outcome)
    sys.stdout.flush()
    # Everything is on disk. Tearing the process groups down can hang on a peer that is gone.
    os._exit(0)


if __name__ == "__main__":
    main()
