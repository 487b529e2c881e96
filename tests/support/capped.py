"""Runs a command in a process of its own, and holds it to a limit of memory and of CPU time."""

import resource

from typer.testing import CliRunner

from tests.support.training import FORK_SERVER
from trainmaster.cli.main import app

BYTES = 2_000_000_000
SECONDS = 90  # a guard against hanging. The slowest case takes a tenth of it on a slow machine


def _run(arguments, pipe):
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))
    output = CliRunner().invoke(app, arguments, catch_exceptions=False).output
    pipe.send((output[-5000:], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10))


def run_capped(*arguments):
    """Its output. The libraries' own memory counts, and the time to import them does not."""
    ours, theirs = FORK_SERVER.Pipe()
    process = FORK_SERVER.Process(target=_run, args=(list(map(str, arguments)), theirs))
    process.start()
    process.join()
    assert process.exitcode == 0, f"it raised, or took over {SECONDS} s"
    output, peak = ours.recv()
    assert peak < BYTES
    return output
