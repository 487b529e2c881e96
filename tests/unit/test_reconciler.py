from datetime import timedelta

import pytest

from tests.unit.simulation import SHARED, Simulation
from trainmaster.api.reasons import Reason
from trainmaster.api.report import Checkpoint, Outcome, Progress, Report, SavedCheckpoints
from trainmaster.reconcile.model import Cluster, Obstacle
from trainmaster.rendering.pod import TrainerImage, pod_template

CLAIMS = {"data": SHARED, "models": SHARED}
DRAINED = Outcome.of(Reason.PREEMPTED, "Drained.")


def at_step(step, **more):
    saved = SavedCheckpoints(latest=Checkpoint(step=step, location="x"))
    return Report(stage="Training", progress=Progress(step=step, max_steps=9, eta="1m"), checkpoints=saved, **more)


def test_a_job_from_creation_to_success():
    sim = Simulation()
    assert sim.decide(act=False).create.number == sim.status.live_attempt.number == 1
    assert sim.settle().state == ("Starting", "WaitingForPods")
    sim.start().report = at_step(3)
    assert sim.settle().state == ("Running", "Training")
    assert sim.status.progress.step == 3
    sim.end(0, 1, reason="Completed", code=0, report=at_step(9, model="pvc://m")).settle()
    assert (sim.state, sim.status.model, sim.status.progress.eta) == (("Succeeded", "Completed"), "pvc://m", None)
    assert sim.settle(10**6).children, "finished pods stay for their logs"
    assert sim.decide().wake_at is None


@pytest.mark.parametrize(
    ("first", "second", "cause", "phase"),
    [
        ("CollectiveFailed", "GpuOutOfMemory", "GpuOutOfMemory", "Failed"),
        ("CollectiveFailed", "Crashed", "Crashed", "Starting"),
        ("CollectiveFailed", "Preempted", "Preempted", "Starting"),
        ("CollectiveFailed", "CollectiveFailed", "CollectiveFailed", "Starting"),
        ("CollectiveFailed", "Completed", "Completed", "Succeeded"),
        ("DataNotFound", "CollectiveFailed", "DataNotFound", "Failed"),
    ],
)
def test_the_root_cause_outranks_its_echo(first, second, cause, phase):
    sim = Simulation().start().end(0, reason=first).settle(1).end(1, reason=second).settle()
    assert (sim.reasons[0], sim.status.phase) == (cause, phase)


def test_an_echo_does_not_wait_for_ever():
    sim = Simulation().start().end(0, reason="CollectiveFailed")
    assert sim.settle(14).reasons == [None]
    assert sim.settle(1).reasons == ["CollectiveFailed"]


def test_the_kernels_oom_kill_outranks_the_crash_that_it_looks_like():
    sim = Simulation().start().end(1, reason="Crashed", out_of_memory=True).settle()
    assert sim.state == ("Failed", "HostOutOfMemory")


def test_no_new_attempt_while_a_survivor_lives():
    sim = Simulation().start().end(1, code=137).settle()
    assert (sim.state, sim.children) == (("Restarting", "Crashed"), [])
    assert sim.end(0, reason="Preempted").settle().reasons == ["Crashed", None]


def test_a_pod_on_a_lost_node_holds_up_nothing_after_its_grace_period():
    assert Simulation().start().end(1).settle().settle(126).reasons == ["Crashed", None]


def test_a_failed_job_releases_its_survivors():
    sim = Simulation().start().end(1, reason="BadData").settle()
    assert sim.settle(10).children == []


@pytest.mark.parametrize("loss", ["pod", "pod replaced", "child"])
def test_what_vanishes_without_a_word_is_lost(loss):
    sim = Simulation().start()
    {"pod": sim.pods.pop, "pod replaced": lambda: sim.change_pods(1, uid="other"), "child": sim.children.pop}[loss]()
    assert sim.settle().reasons[0] == "Lost"


@pytest.mark.parametrize("says", ["Preempted", None])
def test_a_long_save_after_an_eviction_is_no_failure_though_the_launcher_calls_the_job_failed(says):
    sim = Simulation().start()
    sim.change_pods(0, delete_by=sim.now + timedelta(minutes=2)).change_child(finished_at=sim.now)
    assert sim.settle(100).reasons == [None]
    sim.end(0, 1, reason=says).settle()
    assert (sim.reasons[0], sim.status.failures) == ("Preempted", 0)


def test_a_pod_that_outstays_its_grace_period_is_waited_for_no_longer():
    sim = Simulation().start()
    sim.change_pods(0, delete_by=sim.now + timedelta(minutes=2)).change_child(finished_at=sim.now)
    assert sim.settle(126).reasons[0] == "Lost"


def test_faults_are_retried_with_growing_pauses_up_to_the_limit():
    sim, pauses = Simulation(runPolicy={"backoffLimit": 3}), []
    while not sim.start().end(0, 1, reason="Crashed").settle().status.finished:
        pauses.append(0)
        while not sim.status.live_attempt:
            pauses[-1] += 1
            sim.settle(1)
    assert (sim.reasons, pauses) == (["Crashed"] * 4, [0, 5, 10])
    assert "backoffLimit is 3" in sim.status.message


def test_preemptions_are_free_and_only_ten_attempts_are_listed():
    sim = Simulation(runPolicy={"backoffLimit": 0})
    for _ in range(12):
        sim.start().change_pods(1, disruption=DRAINED).end(0, 1, code=137).settle()
    assert [attempt.number for attempt in sim.status.attempts] == list(range(4, 14))


def test_suspend_records_the_save_that_follows_it():
    sim = Simulation().start().edit(runPolicy={"suspend": True})
    sim.end(0, 1, reason="Preempted", report=at_step(5)).settle()
    assert (sim.status.phase, sim.status.checkpoints.latest.step, sim.status.attempts[0].last_step) == (
        "Suspended",
        5,
        5,
    )
    assert sim.edit(runPolicy={"suspend": False}).reasons == ["Suspended", None]


def test_edits():
    sim = Simulation().start()
    assert sim.edit(runPolicy={"backoffLimit": 1}).reasons == [None]
    assert sim.edit(resources={"nodes": 1}).end(0, 1, reason="Preempted").settle().reasons == ["SpecChanged", None]
    sim.start().end(0, reason="Completed", report=at_step(9, model="m")).settle()
    assert sim.edit(runPolicy={"backoffLimit": 2}).status.phase == "Succeeded"
    assert sim.edit(training={"maxSteps": 20}).status.model is None
    assert sim.status.progress.step == 9
    assert sim.edit(output={"location": "pvc://models/new"}).end(0).settle().status.progress is None


def test_the_start_timeout_names_the_obstacle_and_releases_the_pods():
    sim = (
        Simulation(runPolicy={"startTimeout": "10m"})
        .settle()
        .change_pods(1, obstacle=Obstacle("Unschedulable", "No GPU."))
    )
    assert sim.settle(599).state == ("Starting", "Unschedulable")
    assert (sim.settle(1).state, sim.children) == (("Failed", "StartTimeout"), [])
    assert "No GPU." in sim.status.message


def test_clocks_stand_still_in_a_queue():
    sim = Simulation(runPolicy={"startTimeout": "1m", "activeDeadline": "1m"}).settle().suspend_child()
    assert sim.settle().settle(10**5).status.phase == "Queued"
    assert sim.resume_child().settle().settle(59).start().settle(59).status.phase == "Running"


def test_the_active_deadline_adds_up_attempts():
    sim = Simulation(runPolicy={"activeDeadline": "100s"}).start().settle(60).end(0, 1, reason="Preempted").start()
    assert sim.settle(39).status.phase == "Running"
    assert sim.settle(1).state == ("Failed", "DeadlineExceeded")


def test_the_ttl_deletes_the_child_and_keeps_the_result():
    sim = Simulation(runPolicy={"ttlAfterFinished": "1h"}).start().end(0, 1, reason="Completed").settle()
    assert sim.change_child(finished_at=sim.now).settle(60).decide().wake_at == sim.now + timedelta(minutes=59)
    assert (sim.settle(3600).children, sim.status.phase) == ([], "Succeeded")


def mounted(volume):
    container = {"name": "pytorch", "volumeMounts": [{"name": "out", "mountPath": "/out"}]}
    return {
        "output": {"location": "/out/run"},
        "podTemplate": {"spec": {"containers": [container], "volumes": [{"name": "out"} | volume]}},
    }


@pytest.mark.parametrize(
    ("changes", "claims", "state"),
    [
        ({"output": {"location": "runs/a"}}, CLAIMS, ("Failed", "OutputNotDurable")),
        ({"output": {"location": "/scratch/a"}}, CLAIMS, ("Failed", "OutputNotDurable")),
        (mounted({"emptyDir": {"medium": ""}}), CLAIMS, ("Failed", "OutputNotDurable")),
        (mounted({"nfs": {"server": "s"}}), CLAIMS, ("Starting", "WaitingForPods")),
        ({}, CLAIMS | {"models": ("ReadWriteOnce",)}, ("Failed", "OutputNotShared")),
        ({"resources": {"nodes": 1}}, CLAIMS | {"models": ("ReadWriteOnce",)}, ("Starting", "WaitingForPods")),
        ({}, {"models": SHARED}, ("Pending", "ClaimNotFound")),
        ({"runPolicy": {"launcher": "pytorchjob"}}, CLAIMS, ("Pending", "LauncherUnavailable")),
        ({"podTemplate": {"spec": {"containers": [{"image": "x"}]}}}, CLAIMS, ("Failed", "InvalidSpec")),
    ],
)
def test_admission(changes, claims, state):
    sim = Simulation(Cluster(claims=claims), **changes).settle()
    assert (sim.state, bool(sim.children)) == (state, state[0] == "Starting")


@pytest.mark.parametrize(("served", "launcher"), [("pytorchjob", "pytorchjob"), ("job", "job"), ("jobset", "job")])
def test_auto_picks_a_pytorchjob_where_it_is_served(served, launcher):
    sim = Simulation(Cluster(frozenset({"job", served}), CLAIMS)).settle()
    assert sim.children[0].launcher == launcher


def test_a_cut_off_node_holds_up_nothing_and_is_avoided_the_second_time():
    sim = Simulation()
    for avoided in (None, ["b"]):
        sim.settle(5).start().change_pods(1, node="b", unreachable_since=sim.now).settle(10)
        assert (sim.reasons[-1], sim.status.avoided_nodes) == ("NodeLost", avoided)
        assert sim.end(0, reason="Preempted").settle().settle(5).status.live_attempt
    affinity = pod_template(sim.job, sim.status, TrainerImage())["spec"]["affinity"]["nodeAffinity"]
    assert "'operator': 'NotIn', 'values': ['b']" in str(affinity)


def test_a_node_that_only_the_control_plane_misses_is_left_to_train():
    sim = Simulation().start()
    sim.change_pods(1, unreachable_since=sim.now)
    for step in range(9):
        sim.report = at_step(step)
        assert sim.settle(10).reasons == [None]


def test_goodput_gpu_time_and_restarts():
    sim = Simulation(resources={"gpu": {"perNode": 4}}).start()
    sim.report = at_step(3, restarts=2, last_restart="Crashed: x")
    sim.report.progress.trained_seconds = 75
    assert (sim.settle(100).status.goodput, sim.status.restarts, sim.status.failures) == (0.75, 2, 0)
    assert "RestartedInPlace" in [event.reason for event in sim.events]
    at_rest = sim.status
    assert sim.settle(50).status == at_rest
    sim.end(0, 1, reason="Preempted").settle()
    assert (sim.status.goodput, sim.status.gpu_seconds, sim.status.restarts) == (0.5, 8 * 150, 3)
