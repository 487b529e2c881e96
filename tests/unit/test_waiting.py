"""A job in a queue, and half a job outside one."""

import pytest

from tests.unit.simulation import SHARED, Simulation
from tests.unit.test_reconciler import at_step
from trainmaster.api.site import ClusterDefaults
from trainmaster.controller.kubelet_errors import obstacle_in
from trainmaster.controller.kueue_reader import workload_of
from trainmaster.reconcile.model import Cluster, Obstacle, Workload
from trainmaster.rendering.children import render_attempt
from trainmaster.rendering.launchers import LAUNCHERS
from trainmaster.rendering.namespace import Namespace
from trainmaster.rendering.pod import TrainerImage

QUEUE = "kueue.x-k8s.io/queue-name"
NO_NODE = Obstacle("Unschedulable", "No GPU.")


def test_a_preempted_job_is_charged_for_each_admission_and_its_save_is_recorded():
    sim = Simulation(resources={"gpu": {"perNode": 4}}).start()
    for step in (5, 8):
        sim.settle(100).suspend_child().settle().end(0, 1, reason="Preempted", report=at_step(step, restarts=step % 2))
        assert (sim.settle(1000).status.phase, sim.status.checkpoints.latest.step) == ("Queued", step)
        sim.resume_child().start()
    assert (sim.status.gpu_seconds, sim.status.restarts, sim.status.attempts[0].requeues) == (8 * 200, 3, 2)
    assert [event.reason for event in sim.events].count("Preempted") == 2


def test_a_fault_after_a_readmission_is_named_by_the_new_pods():
    sim = Simulation().start().suspend_child().end(0, 1, reason="Preempted").resume_child().start()
    assert (sim.end(1, reason="Crashed").settle().reasons, sim.status.failures) == (["Crashed"], 1)


def test_a_job_that_finishes_as_it_is_preempted_succeeds_and_is_not_admitted_again():
    sim = Simulation().start().suspend_child().settle().end(0, 1, reason="Completed").settle()
    assert (sim.status.phase, sim.children) == ("Succeeded", [])


def test_a_child_that_fails_of_its_readmission_costs_nothing():
    sim = Simulation().start().suspend_child().settle().resume_child()
    sim.change_pods(0, 1, gone=True).change_child(finished_at=sim.now).settle()
    assert (sim.reasons, sim.status.failures) == (["Preempted", None], 0)


def test_new_labels_stop_no_pods_and_undo_no_admins_stop():
    sim = Simulation().start()
    sim.job.metadata.labels = {QUEUE: "other"}
    assert sim.settle().reasons == [None]
    sim.workload = Workload("Stopped.", active=False)
    assert sim.suspend_child().end(0, 1).settle().reasons == [None]
    sim.workload = None
    assert (sim.settle().reasons, sim.status.attempts[-1].queue) == (["SpecChanged", None], "other")


def test_a_label_for_which_the_child_was_refused_can_be_corrected():
    sim = Simulation()
    sim.refusal = Obstacle("InvalidSpec", "Not a queue's name.")
    assert sim.settle().settle(60).state == ("Failed", "InvalidSpec")
    sim.job.metadata.labels, sim.refusal = {QUEUE: "research"}, None
    assert sim.settle().state == ("Starting", "WaitingForPods")


def in_a_queue(launcher="auto", site=None, **namespace):
    place = Namespace(ClusterDefaults.model_validate(site or {}), **namespace)
    cluster = Cluster(frozenset(LAUNCHERS), claims={"data": SHARED, "models": SHARED}, namespace=place)
    sim = Simulation(cluster, runPolicy={"launcher": launcher})
    sim.job.metadata.labels = {} if place.default_queue else {QUEUE: "research"}
    return sim.settle()


@pytest.mark.parametrize(
    ("launcher", "namespace", "expected"),
    [
        ("auto", {}, ("Job", "research", True)),
        ("pytorchjob", {}, ("PyTorchJob", "research", True)),
        ("auto", {"default_queue": "default"}, ("Job", "default", True)),
        ("auto", {"has_kueue": False}, ("PyTorchJob", "research", None)),
    ],
)
def test_a_queued_child_is_made_suspended_so_that_only_kueue_can_start_it(launcher, namespace, expected):
    sim = in_a_queue(launcher, **namespace)
    child = render_attempt(sim.job, sim.status, TrainerImage(), sim.cluster.namespace)[-1]
    suspend = child["spec"].get("runPolicy", child["spec"]).get("suspend")
    assert (child["kind"], child["metadata"]["labels"].get(QUEUE), suspend) == expected


def test_a_label_does_not_meet_require_queue_where_there_is_no_kueue():
    sim = in_a_queue(site={"requireQueue": True}, has_kueue=False)
    assert (sim.state, sim.children) == (("Pending", "QueueRequired"), [])


def test_another_launcher_replaces_a_child_that_kueue_ignores_but_costs_no_job_its_place():
    for exists, launchers in ((True, ["pytorchjob"]), (False, ["pytorchjob", "job"])):
        sim = in_a_queue("pytorchjob").suspend_child()
        sim.workload = Workload("Waiting.", exists=exists)
        assert sim.settle(7200).state == ("Queued", "Queued")
        assert [each.launcher for each in sim.edit(runPolicy={"launcher": "auto"}).status.attempts] == launchers


@pytest.mark.parametrize(
    ("reasons", "shown", "expected"),
    [
        ("Scheduled FailedMount", None, ("FailedMount: words", 1)),
        ("FailedCreatePodSandBox AddedInterface FailedCreatePodSandBox", None, ("FailedCreatePodSandBox: words", 0)),
        ("FailedMount Pulling", None, None),
        ("FailedAttachVolume FailedMount", None, ("FailedAttachVolume: words", None)),
        ("FailedAttachVolume SuccessfulAttachVolume", None, None),
        ("Pulling Failed BackOff", "status", ("status", 1)),
        ("Failed Pulled", "status", ("status", 0)),
        ("Failed BackOff Pulling", "status", ("status", None)),
        ("", "status", ("status", None)),
    ],
)
def test_the_kubelet_is_failing_only_while_its_last_word_is_an_error(reasons, shown, expected):
    events = [
        {
            "metadata": {"resourceVersion": str(9 + minute), "creationTimestamp": f"2026-01-01T00:0{minute}:00Z"},
            "reason": reason,
            "message": "words",
        }
        for minute, reason in enumerate(reasons.split())
    ]
    found = obstacle_in(events[::-1], shown and Obstacle("ImagePullFailed", shown))
    assert (found and (found.message, found.failing_since and found.failing_since.minute)) == expected


@pytest.mark.parametrize("case", ["new", "turned off", "has run before"])
def test_a_pod_that_the_kubelet_cannot_start_fails_a_new_job_in_five_minutes(case):
    sim = Simulation(runPolicy={"startErrorTimeout": "0s"} if case == "turned off" else {}).settle()
    if case == "has run before":
        sim.start().end(0, 1, reason="Preempted").settle()
    sim.change_pods(0, 1, node="a").change_pods(1, obstacle=Obstacle("ContainerNotCreated", "No network.", sim.now))
    assert sim.settle(299).state == ("Starting", "ContainerNotCreated")
    assert sim.settle(1).state == (("Failed", "StartTimeout") if case == "new" else ("Starting", "ContainerNotCreated"))
    assert "No network." in sim.status.message


def test_half_a_job_lets_go_again_and_again_until_its_start_timeout():
    sim, held = Simulation(runPolicy={"startTimeout": "20m", "backoffLimit": 0}), []
    while not sim.settle(10).status.finished:
        if sim.status.live_attempt:
            sim.change_pods(0, node="a").change_pods(1, obstacle=NO_NODE)
        else:
            sim.pods = []
        held.append(bool(sim.children))
    assert "1" * 15 not in "".join(str(int(each)) for each in held), "never for much longer than two minutes"
    assert (sim.state, len(held), sim.status.failures, sim.status.restarts) == (
        ("Failed", "StartTimeout"),
        pytest.approx(128, abs=10),
        0,
        0,
    )
    assert "No GPU." in sim.status.message


@pytest.mark.parametrize("case", ["queued", "no pod placed", "a slow image", "turned off"])
def test_what_does_not_let_go(case):
    sim = Simulation(runPolicy={"partialStartTimeout": "0s" if case == "turned off" else "2m"}).settle()
    if case == "queued":
        sim.suspend_child().resume_child()
    sim.change_pods(0, node=None if case == "no pod placed" else "a")
    sim.change_pods(1, **({"node": "b"} if case == "a slow image" else {"obstacle": NO_NODE}))
    assert sim.settle().settle(1800).reasons == [None]


@pytest.mark.parametrize(
    ("conditions", "checks", "words"),
    [
        ({}, [], "Its Workload is w."),
        (
            {"QuotaReserved": ("False", "no quota"), "Evicted": ("True", "Preempted")},
            [],
            "Kueue says: Preempted; no quota.",
        ),
        (
            {"QuotaReserved": ("True", "Reserved")},
            [{"name": "nodes", "state": "Pending"}],
            "Kueue says: AdmissionCheck nodes is Pending.",
        ),
    ],
)
def test_kueues_words(conditions, checks, words):
    listed = [{"type": kind, "status": truth, "message": text} for kind, (truth, text) in conditions.items()]
    body = {"metadata": {"name": "w"}, "spec": {}, "status": {"conditions": listed, "admissionChecks": checks}}
    assert workload_of(body) == Workload(words)
