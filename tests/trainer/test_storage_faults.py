"""A storage fault at any call is named by its cause, and loses nothing."""

import itertools
import shutil
from functools import partial

import pytest

from tests.support import reference
from tests.support.marks import in_acceptance
from tests.support.storage_faults import ERRORS, fail_call, list_calls

pytestmark = pytest.mark.slow
SAMPLE = 5  # make test takes every fifth call, each with one of the errors


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("engine", ["fsdp2", in_acceptance("megatron")])
@pytest.mark.parametrize("everything", [False, in_acceptance(True)], ids=["some", "all"])
def test_each_call_under_each_error(train, outputs, tmp_path, engine, everything):
    """A finished run is made longer, so that it claims, resumes, saves, prunes and replaces its model."""
    settings = {"parallelism": {"engine": engine}, "checkpoints": {"keepLast": 1}}
    train("start", training={"maxSteps": 1}, **settings)
    settings["training"] = {"maxSteps": 2}

    def from_the_start(hook):
        shutil.rmtree(outputs / "run", ignore_errors=True)
        shutil.copytree(outputs / "start", outputs / "run")
        return train("run", hook=hook, expect=None, **settings)

    unbroken = from_the_start(partial(list_calls, tmp_path / "calls"))
    assert unbroken.reason == "Completed", unbroken.message
    losses, weights = unbroken.losses, unbroken.weights
    sites = list(dict.fromkeys((tmp_path / "calls").read_text().splitlines()))
    assert len(sites) > 40
    chosen = [*sites[len(engine) % SAMPLE :: SAMPLE], *(site for site in sites if "engine:" in site)]
    cases = itertools.product(sites, ERRORS) if everything else zip(chosen, itertools.cycle(ERRORS))
    wrong = []
    for site, error in cases:
        result = from_the_start(partial(fail_call, site, error))
        if result.reason not in ("Completed", ERRORS[error]):
            wrong.append((site, error, result.reason, result.message))
        reference.load(result.folder / "model")
        if result.reason != "Completed" and (error == "EIO" or not everything):  # the others leave the same files
            result = train("run", **settings)
        if result.reason == "Completed":
            assert result.losses == losses, (site, error)
            assert all(tensor.equal(weights[name]) for name, tensor in result.weights.items()), (site, error)
    assert not wrong, "\n".join(map(str, wrong))
