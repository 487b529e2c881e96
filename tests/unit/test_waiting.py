"""A job in a queue, and half a job outside one."""

import pytest

from tests.unit.simulation import Simulation
from tests.unit.test_reconciler import at_step
from trainmaster.controller.kueue_reader import workload_of
from trainmaster.reconcile.model import Obstacle, Workload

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
