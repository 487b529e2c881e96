"""An edit is checked before the running attempt is stopped."""

import json
from dataclasses import replace

import pytest

from tests.unit.simulation import SHARED, Simulation
from tests.unit.test_reconciler import at_step
from trainmaster.api.report import Outcome
from trainmaster.reconcile.model import Exit, Obstacle
from trainmaster.reconcile.policy import Policy

SECRET = [{"name": "HF_TOKEN", "value": "hunter2"}]


def training(**changes):
    sim = Simulation(**changes).start()
    sim.report = at_step(3)
    return sim.settle()


def truths(sim):
    return {each.type for each in sim.status.conditions if each.status == "True"}


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        ({"parallelism": {"tensor": 3}}, "InvalidSpec"),
        ({"model": {"preset": "llama3-70b"}, "resources": {"gpu": {"type": "l4"}}}, "DoesNotFit"),
        ({"output": {"location": "/tmp/gone"}}, "OutputNotDurable"),
        ({"output": {"location": "pvc://modles/x"}}, "ClaimNotFound"),
        ({"runPolicy": {"launcher": "pytorchjob"}, "training": {"maxSteps": 9}}, "LauncherUnavailable"),
        ({"podTemplate": {"spec": {"containers": ""}}}, "InvalidSpec"),
        ({"image": "other/image"}, "NotAllowed"),
        ({"training": {"seed": 7}}, "OutputConflict"),
        ({"parallelism": {"engine": "megatron"}}, "OutputConflict"),
    ],
)
def test_a_refused_edit_stops_nothing_and_is_shown_as_a_failure(edit, reason):
    sim = training()
    sim.cluster, before, pods = replace(sim.cluster, policy=Policy(images=("team/*",))), sim.changes, sim.pods
    assert (sim.edit(**edit).state, sim.pods, sim.status.refused_edit.reason) == (("Running", "Training"), pods, reason)
    assert (truths(sim), [event.reason for event in sim.events].count("EditRefused")) == ({"Stalled"}, 1)
    sim.changes = before
    assert (sim.edit().reasons, sim.status.refused_edit, truths(sim)) == ([None], None, {"Ready"})


def test_what_the_api_server_refuses_in_a_dry_run_is_a_refused_edit():
    sim = training()
    sim.cluster = replace(sim.cluster, child_refusal=Obstacle("InvalidSpec", "unknown field nodeSelectr"))
    assert sim.edit(podTemplate={"spec": {"nodeSelectr": {}}}).reasons == [None]
    assert "nodeSelectr" in sim.status.refused_edit.message


def test_after_a_fault_the_last_good_spec_runs_again_and_can_be_suspended_and_finish():
    sim = training(env=SECRET)
    good = sim.job.spec
    assert "hunter2" not in json.dumps(sim.edit(parallelism={"tensor": 3}).status.to_json())
    assert sim.end(0, 1, reason="Crashed").settle().decide().job.spec.pod_digest() == good.pod_digest()
    assert sim.start().edit(runPolicy={"suspend": True}).end(0, 1, reason="Preempted").settle().state[0] == "Suspended"
    sim.edit(runPolicy={"suspend": False}).start().end(0, 1, reason="Completed").settle().settle(100)
    assert (sim.reasons, truths(sim)) == (["Crashed", "Suspended", "Completed"], {"Succeeded", "Stalled"})
    assert sim.edit(parallelism={"tensor": 1}).status.live_attempt.number == 4


@pytest.mark.parametrize(("kept", "phase"), [({"env": SECRET}, "Starting"), (None, "Failed")])
def test_a_refused_edit_that_changed_the_variables_too_is_retried_with_those_that_were_kept(kept, phase):
    sim = training(env=SECRET)
    good, sim.accepted_pod = sim.job.spec, kept
    sim.edit(parallelism={"tensor": 3}, env=[{"name": "A", "value": "b"}], podTemplate={"spec": {"priority": 1}})
    assert sim.state == ("Running", "Training")
    assert sim.end(0, 1, reason="Crashed").settle().status.phase == phase
    assert phase == "Failed" or sim.decide().job.spec.pod_digest() == good.pod_digest()


def test_an_edit_that_waited_for_its_claim_takes_effect_when_that_appears():
    sim = training().edit(output={"location": "pvc://new/x"})
    sim.cluster.claims["new"] = SHARED
    assert (sim.settle().reasons, sim.status.refused_edit) == (["SpecChanged"], None)


def test_a_spec_that_the_operator_cannot_read_is_a_refused_edit():
    from trainmaster.reconcile.model import Observed
    from trainmaster.reconcile.reconciler import refuse_unreadable

    sim = training()
    document = sim.change_spec().job.stated()
    document["spec"]["resources"]["memory"] = "9" * 400
    observed = Observed(tuple(sim.children), tuple(sim.pods))
    decision = refuse_unreadable(document, sim.status, "too large", observed, sim.now)
    assert (decision.status.phase, decision.delete, decision.status.refused_edit.message) == (
        "Running",
        (),
        "too large",
    )


@pytest.mark.parametrize(("second", "phase"), [("abc@3", "Failed"), ("abc@4", "Restarting"), (None, "Restarting")])
def test_the_same_error_at_the_same_step_is_tried_twice_only(second, phase):
    sim = Simulation()
    for signature in ("abc@3", second):
        word = Outcome(reason="Crashed", message="KeyError.", signature=signature)
        sim.start().change_pods(0, 1, exit=Exit(1, sim.now, word)).settle()
    assert sim.status.phase == phase
