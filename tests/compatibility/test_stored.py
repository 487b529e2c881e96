"""What each release stored must open in this one. The files were written by record.py, and are never edited."""

import json
import shutil
from datetime import timedelta

import pytest
import torch
from safetensors.torch import load_file

from tests.compatibility.releases import STOPPED_AFTER, stored_jobs
from tests.support.jobs import merged, read_rows
from tests.support.previews import generate
from tests.support.training import Trainer
from trainmaster.api.manifest import validate_job
from trainmaster.api.status import Status
from trainmaster.reconcile.model import Child, Cluster, Observed, Pod
from trainmaster.reconcile.reconciler import reconcile
from trainmaster_trainer.storage.markers import FORMAT_VERSION

CLUSTER = Cluster(claims=dict.fromkeys(("data", "models"), ("ReadWriteMany",)))


def decide(file, changes=None, alive=False):
    document = merged(json.loads(file.read_text()), changes or {})
    before = Status.model_validate(document["status"])
    last = before.last_attempt
    children = (Child(last.name, last.child_uid, last.number, last.launcher),) if alive else ()
    pods = tuple(Pod(f"pod-{n}", str(n), last.number, n, started=True) for n in range(last.nodes) if alive)
    last.pods_digest = None  # it names the processes of the recording
    now = last.created_at + timedelta(minutes=1)
    return before, reconcile(validate_job(document), before, Observed(children, pods, cluster=CLUSTER), now)


@stored_jobs("*")
def test_a_stored_job_is_read_whole(file):
    document = json.loads(file.read_text())
    assert validate_job(document).spec.stated() == document["spec"]
    assert (
        Status.model_validate(document["status"]).model_dump(mode="json", by_alias=True, exclude_unset=True)
        == document["status"]
    )


@stored_jobs("*-succeeded")
def test_a_finished_job_stays_finished(file):
    before, decision = decide(file)
    assert (decision.status, decision.create) == (before, None)


@stored_jobs("*-running")
def test_a_running_job_is_left_running(file):
    _, decision = decide(file, alive=True)
    assert (decision.status.phase, decision.create, decision.delete) == ("Running", None, ())


@stored_jobs("*-suspended")
def test_a_suspended_job_goes_on(file):
    before, decision = decide(file, {"spec": {"runPolicy": {"suspend": False}}})
    assert decision.create.number == 2
    assert decision.status.checkpoints == before.checkpoints


def run_again(file, outputs, without="nothing"):
    """On a copy of the job's output."""
    release, spec = file.parents[1], json.loads(file.read_text())["spec"]
    name = spec["output"]["location"].rpartition("/")[2]
    shutil.copytree(release / "models" / name, outputs / name, ignore=shutil.ignore_patterns(without))
    return Trainer(release / "data", outputs)(name, ranks=spec.get("resources", {}).get("nodes", 1), base=spec)


def tensors(folder):
    files = [file for name in ("model", "adapter") for file in folder.glob(f"{name}/**/*.safetensors")]
    return {str(file.relative_to(folder)): load_file(file) for file in files}


@pytest.mark.slow
@stored_jobs("*-running")
def test_a_half_done_run_resumes_to_the_end_that_its_release_reached(file, outputs):
    result = run_again(file, outputs)
    half, done = (file.parents[1] / "models" / result.folder.name.replace("half", each) for each in ("half", "done"))
    assert result.metrics[:STOPPED_AFTER] == read_rows(half / "metrics.jsonl")
    if "reread" in file.name:
        assert (result.column("step")[-1], "reads them differently" in result.report.warnings[0]) == (6, True)
        return
    for key in ("loss", "validationLoss", "learningRate", "tokens"):
        expected = [line[key] for line in read_rows(done / "metrics.jsonl") if key in line]
        assert result.column(key) == pytest.approx(expected, abs=1e-5)
    torch.testing.assert_close(tensors(result.folder), tensors(done), atol=1e-4, rtol=0)
    assert not [text for text in result.report.warnings or () if "were dropped" not in text]
    assert json.loads((result.folder / "run.json").read_text())["formatVersion"] == FORMAT_VERSION


@pytest.mark.slow
@stored_jobs("defaults-half-running")
def test_it_keeps_its_settings_without_its_cache_too_and_a_new_run_of_that_job_is_refused(file, outputs):
    result = run_again(file, outputs, without="cache")
    assert result.losses == pytest.approx(
        [line["loss"] for line in read_rows(file.parents[1] / "models/defaults-done/metrics.jsonl")], abs=1e-5
    )
    Trainer(file.parents[1] / "data", outputs)(
        "new", base=json.loads(file.read_text())["spec"] | {"output": {}}, expect="BadData"
    )


@pytest.mark.slow
@stored_jobs("*-succeeded")
def test_a_finished_run_is_not_trained_again_and_its_result_loads(file, outputs):
    result = run_again(file, outputs)
    stored = file.parents[1] / "models" / result.folder.name
    model = [path for path in stored.glob("model/*") if path.name != "README.md"]  # our own card is written anew
    for path in (stored / "metrics.jsonl", *model, *stored.glob("checkpoints/*/*")):
        assert (result.folder / path.relative_to(stored)).read_bytes() == path.read_bytes()
    if "bert" in file.name:
        import transformers

        _, loading = transformers.AutoModelForPreTraining.from_pretrained(stored / "model", output_loading_info=True)
        assert not any(loading.values())
    else:
        prompt = "Why?" if "classify" in file.name else '{"context": "A", "question": "Why?"}'
        assert generate(stored, prompt, "--max-tokens=4", f"--volume=data={stored.parents[1]}/data")
