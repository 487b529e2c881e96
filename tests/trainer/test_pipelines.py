import os
import subprocess
from functools import partial

import pytest

from tests.support import hooks
from tests.support.hub_uploads import UploadHub
from tests.support.paths import TRAINMASTER
from tests.support.pipeline import tiny_pipeline
from trainmaster.api.documents import dump_documents

pytestmark = pytest.mark.slow


@pytest.mark.acceptance
def test_the_example_runs_in_any_order_and_publishes_only_what_passes(data, outputs, tmp_path):
    jobs, hub = tiny_pipeline(outputs, output={"publish": "hf://team/approved"}), UploadHub()
    (tmp_path / "jobs.yaml").write_text(dump_documents(reversed(jobs.values())))
    command = [TRAINMASTER, "run", tmp_path / "jobs.yaml", f"--volume=data={data}", f"--volume=models={outputs}"]
    run = partial(subprocess.run, capture_output=True, text=True, env=os.environ | hub.environment(tmp_path))
    failed = run([*command, "--set=approve:evaluation.require.f1.atLeast=99"])
    assert (failed.returncode, "EvaluationFailed" in failed.stderr, hub.commits) == (1, True, 0), failed.stderr
    passed = run(command)
    hub.close()
    assert (passed.returncode, hub.commits, "step 1/" in passed.stdout) == (0, 1, False), passed.stderr
    published, weights = hub.repositories["team/approved"], "adapter_model.safetensors"
    assert published[weights] == (outputs / "dpo/adapter" / weights).read_bytes()
    assert b"| `pvc://models/sft/trials/" in published["README.md"]


def test_a_source_that_was_trained_again_is_never_used_unseen(train):
    first = train("first")
    pinned = partial(hooks.with_commits, {"pvc://models/first/model": first.report.commits.model})
    start = {"model": {"source": "pvc://models/first/model"}, "hook": pinned}
    train("second", **start)
    train("first", training={"maxSteps": 5})
    train("third", expect="SourceChanged", **start)
