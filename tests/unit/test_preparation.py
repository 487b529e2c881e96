"""When the operator prepares a job, with what pod, and how it accounts for the GPUs' time."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.jobs import merged
from tests.unit.simulation import SHARED, Simulation
from trainmaster.api.report import OLDER_IMAGE, Outcome, Report
from trainmaster.api.site import Site
from trainmaster.controller.metrics import job_values
from trainmaster.reconcile.accounts import STAGES, gpu_seconds_by_stage
from trainmaster.reconcile.model import Cluster, Exit
from trainmaster.rendering.children import render_attempt
from trainmaster.rendering.namespace import Namespace
from trainmaster.rendering.pod import TrainerImage

ONCE = ("ReadWriteOnce",)
ON_GPUS = {
    "resources": {"nodes": 1, "gpu": {"type": "h100-sxm", "perNode": 8}, "extra": {"rdma/ib": 1}},
    "runPolicy": {"prepare": "auto"},
}


def simulation(modes=None, namespace=None, **changes):
    claims = {"data": SHARED, "models": SHARED, "rows": SHARED} | (modes or {})
    return Simulation(
        Cluster(claims=claims, namespace=Namespace(access_modes=claims, **(namespace or {}))),
        **merged(ON_GPUS, changes),
    )


def child_of(sim):
    return render_attempt(sim.job, sim.status, TrainerImage(), sim.cluster.namespace)[-1]


def trainer_of(sim):
    return child_of(sim)["spec"]["template"]["spec"]["containers"][0]


def cache_mount(trainer):
    (mount,) = (each for each in trainer["volumeMounts"] if each["name"] == "model-cache")
    return mount


def prepared(sim):
    plan = sim.start().status.plan.model_copy(update={"host_memory": "77Gi", "variables": {"A": "1"}, "checked": True})
    return sim.end(0, reason="Prepared", code=0, report=Report(plan=plan)).settle()


def test_a_small_pod_in_the_same_queue_goes_first_and_its_plan_sizes_the_training_pods():
    sim = simulation({"hub": SHARED}, namespace={"site": Site(tolerations=[{"key": "sku"}]), "model_cache": "hub"})
    sim.job.metadata.labels = {"kueue.x-k8s.io/queue-name": "q", "kueue.x-k8s.io/max-exec-time-seconds": "9"}
    sim.start().report = Report(stage="PreparingData", rows_read=12_000)
    assert (sim.settle(500).state, sim.status.attempts) == (("Starting", "Preparing"), [])
    assert "12,000 rows" in sim.status.message
    assert job_values(sim.status, sim.now)["gpus"] == 0
    child, trainer = child_of(sim), trainer_of(sim)
    assert [key for key in child["metadata"]["labels"] if "kueue" in key] == ["kueue.x-k8s.io/queue-name"]
    assert trainer["resources"] == {"requests": {"cpu": "250m", "memory": "1024Mi"}, "limits": {}}
    assert ("affinity" in (pod := child["spec"]["template"]["spec"]), pod["tolerations"][-1]) == (False, {"key": "sku"})
    assert cache_mount(trainer) == {
        "name": "model-cache",
        "mountPath": "/model-cache",
        "subPath": "team",
        "readOnly": False,
    }

    trainer = trainer_of(prepared(sim))
    assert (sim.reasons, sim.status.restarts, sim.status.active_seconds, sim.status.plan.checked) == (
        [None],
        0,
        0,
        True,
    )
    assert (trainer["resources"]["requests"]["memory"], cache_mount(trainer)["readOnly"]) == ("78848Mi", True)
    assert {"name": "A", "value": "1"} in trainer["env"]


@pytest.mark.parametrize(
    ("edit", "again"),
    [
        ({}, False),
        ({"training": {"maxSteps": 9}, "optimizer": {"learningRate": 0.1}, "env": [{"name": "A"}]}, False),
        ({"training": {"sequenceLength": 99}}, True),
        ({"data": {"train": [{"source": "pvc://data/other.jsonl"}]}}, True),
    ],
)
def test_it_is_repeated_only_for_other_inputs(edit, again):
    sim = prepared(simulation()).start().change_spec(**edit).end(0, reason="Crashed").settle()
    assert (sim.status.preparation.number, sim.status.plan.host_memory == "77Gi") == (1 + again, not again)
    at_work = simulation().start().edit(**edit)
    assert (at_work.status.preparation.reason is not None) == again


def test_its_failure_is_the_jobs_and_an_edit_tries_again():
    sim = simulation().start().end(0, reason="BadData").settle()
    assert (sim.state, sim.status.attempts, len(sim.children)) == (("Failed", "BadData"), [], 1)
    assert prepared(sim.edit(runPolicy={"backoffLimit": 1})).reasons == [None]


def test_an_older_image_trains_as_before():
    sim = simulation().start()
    sim.change_pods(
        0, exit=Exit(1, outcome=Outcome(reason="InvalidSpec", message=f"{OLDER_IMAGE}; use another."))
    ).settle()
    assert (sim.reasons, sim.status.failures, "too old" in sim.status.not_prepared) == ([None], 0, True)
    assert json.loads(trainer_of(sim)["env"][0]["value"])["formatVersion"] == 1


ROWS = {"data": {"train": [{"source": "pvc://rows/a.jsonl"}]}}


def with_trainer(**fields):
    return {"podTemplate": {"spec": {"containers": [{"name": "pytorch"} | fields]}}}


ON_THE_NODE = merged(
    with_trainer(volumeMounts=[{"name": "nvme", "mountPath": "/nvme"}]),
    {
        "data": {"train": [{"source": "/nvme/a.jsonl"}]},
        "podTemplate": {"spec": {"volumes": [{"name": "nvme", "hostPath": {"path": "/n"}}]}},
    },
)


@pytest.mark.parametrize(
    ("modes", "changes", "reach", "claims", "words"),
    [
        ({}, ROWS, {"data": True, "output": True}, {"data", "models", "rows"}, ""),
        ({"models": ONCE}, ROWS, {"data": True, "output": False}, {"data", "rows"}, "claim models"),
        ({"rows": ("ReadWriteOncePod",)}, ROWS, {"data": False, "output": False}, {"data", "models"}, "claim rows"),
        ({}, ON_THE_NODE, {"data": False, "output": False}, {"data", "models"}, "volume nvme"),
        ({"data": ONCE}, ROWS, None, None, "claim data"),
        ({"data": ONCE}, {"runPolicy": {"prepare": "always"}}, {"data": True, "output": True}, {"data", "models"}, ""),
        ({}, with_trainer(command=["sleep"]), None, None, "another command"),
        ({}, {"resources": {"gpu": None}}, None, None, ""),
        ({}, {"runPolicy": {"prepare": "never"}}, None, None, ""),
    ],
)
def test_auto_takes_no_volume_away_from_the_gpus_and_says_what_it_left_out(modes, changes, reach, claims, words):
    sim = simulation(modes, **changes).settle()
    assert (sim.status.preparation and sim.status.preparation.reach.to_json()) == reach
    assert words in sim.status.not_prepared if words else sim.status.not_prepared is None
    if reach:
        volumes = child_of(sim)["spec"]["template"]["spec"]["volumes"]
        assert {each["persistentVolumeClaim"]["claimName"] for each in volumes if "emptyDir" not in each} == claims


@given(
    st.lists(
        st.tuples(st.integers(0, 500), st.dictionaries(st.sampled_from([*STAGES, "later"]), st.floats(0, 300))),
        max_size=3,
    )
)
def test_whatever_trainers_report_the_stages_add_up_to_the_time_held(attempts):
    sim = simulation(runPolicy={"prepare": "never"})
    for seconds, reported in attempts:
        sim.start().report = Report(stage="Training", stage_seconds=reported, cost_stage="training")
        stages = gpu_seconds_by_stage(sim.settle(seconds).status, sim.status.live_attempt, sim.now)
        assert (sum(stages.values()), min(stages.values()) >= 0) == (
            job_values(sim.status, sim.now)["gpu_seconds"],
            True,
        )
        assert sim.end(0, reason="Preempted").settle().status.gpu_seconds_by_stage == stages
