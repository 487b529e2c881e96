"""resources.minNodes, on a simulated cluster."""

import json
from dataclasses import replace

import pytest

from tests.support.jobs import job
from tests.unit.simulation import SHARED, Simulation
from trainmaster.api.documents import InvalidManifest
from trainmaster.api.report import Checkpoint, Progress, Report, SavedCheckpoints
from trainmaster.api.site import QUEUE_LABEL
from trainmaster.planning.advice import admit
from trainmaster.planning.plan import Planner
from trainmaster.reconcile.model import Cluster, Obstacle
from trainmaster.rendering.children import render_attempt, render_spares
from trainmaster.rendering.namespace import Namespace
from trainmaster.rendering.pod import TrainerImage

NO_ROOM = Obstacle("Unschedulable", "No node can take the pod.")


def elastic(cluster=None, least=2, **changes):
    return Simulation(cluster, resources={"nodes": 4, "minNodes": least, "gpu": {"perNode": 2}}, **changes)


def place(sim, count):
    """That many pods get a node, and those of earlier attempts are gone."""
    sim.pods = [replace(pod, gone=True) if pod.delete_by else pod for pod in sim.pods]
    nodes = sim.settle().status.last_attempt.nodes
    return (
        sim.change_pods(*range(count), node="n", started=True)
        .change_pods(*range(count, nodes), obstacle=NO_ROOM)
        .settle()
    )


def train(sim, seconds, steps_left=10_000):
    saved = SavedCheckpoints(latest=Checkpoint(step=5, location="there", saved_at=sim.now))
    sim.report = Report(
        stage="Training", progress=Progress(step=5, max_steps=5 + steps_left, step_seconds=1), checkpoints=saved
    )
    return sim.settle(seconds)


def start_spares(sim, count):
    spares = [pod for pod in sim.pods if pod.name.startswith("spare") and not pod.is_leaving][:count]
    sim.pods = [replace(pod, started=True) if pod in spares else pod for pod in sim.pods]
    return sim.settle()


def shrunk(to=2, **changes):
    return place(place(elastic(**changes), to).settle(120), to)


def sizes(sim):
    return [attempt.nodes for attempt in sim.status.attempts]


def has_spares(sim):
    return any(child.name == "spares" for child in sim.children)


def rendered(sim):
    child = render_attempt(sim.job, sim.status, TrainerImage(), sim.cluster.namespace)[-1]
    variables = {each["name"]: each.get("value") for each in child["spec"]["template"]["spec"]["containers"][0]["env"]}
    return child, json.loads(variables["TRAINMASTER_ASSIGNMENT"])["spec"]["resources"]["nodes"]


def test_it_goes_on_with_the_nodes_that_it_got_and_keeps_that_size_after_a_fault():
    sim = train(shrunk(3), 1)
    assert (sizes(sim), sim.status.last_attempt.gpus, sim.status.failures) == ([4, 3], 6, 0)
    assert "It has 3 of its 4 nodes." in sim.status.message
    child, told = rendered(sim)
    assert (child["spec"]["parallelism"], told) == (3, 3)
    assert sizes(place(sim.end(0, 1, 2, reason="Crashed").settle(), 3)) == [4, 3, 3]
    assert sizes(place(sim.edit(training={"maxSteps": 7}), 4)) == [4, 3, 3, 4]


def test_below_its_minimum_it_lets_go_and_waits_as_any_job_does():
    sim = place(place(elastic(), 1).settle(120), 0)
    assert (sim.reasons, sizes(sim.settle(180))) == (["PartialStart"], [4, 4])


def test_under_a_gang_scheduler_it_tries_half():
    sim = place(elastic().settle().change_child(gang_scheduler="volcano"), 0).settle(120)
    assert sizes(place(sim, 2)) == [4, 2]


def test_it_grows_back_only_when_the_nodes_are_there_and_ever_more_warily():
    sim = shrunk()
    assert not has_spares(sim.settle(3600)), "it has saved nothing yet"
    assert (has_spares(train(sim, 1)), sizes(sim.settle(86_400))) == (True, [4, 2])
    spares = render_spares(sim.job, sim.status, TrainerImage(), None)["spec"]
    assert (spares["parallelism"], spares["template"]["spec"]["containers"][0]["resources"]["limits"]) == (
        2,
        {"nvidia.com/gpu": 2},
    )

    assert start_spares(sim, 2).reasons[-1] == "Resized"
    place(place(sim, 2).settle(120), 2)  # another job has taken them
    assert (sizes(sim), has_spares(train(sim, 1199)), has_spares(sim.settle(1))) == ([4, 2, 4, 2], False, True)
    assert sizes(place(start_spares(sim, 1).settle(120), 3))[-1] == 3
    assert (has_spares(sim), sim.status.failures) == (False, 0)


def test_spares_that_are_of_no_use_are_released():
    sim = train(shrunk(parallelism={"replicate": 4}), 600)
    assert sim.status.last_attempt.node_counts == [2, 4]
    assert (has_spares(start_spares(sim, 1).settle(120)), sizes(sim)) == (False, [4, 2])
    assert (has_spares(sim.settle(600)), has_spares(train(sim, 1, steps_left=100))) == (True, False)


def test_a_size_on_which_memory_runs_out_is_not_tried_again():
    sim = place(shrunk().end(0, 1, reason="GpuOutOfMemory").settle(), 2).settle(120)
    assert (sim.reasons, sizes(sim), sim.status.last_attempt.next_nodes) == (
        ["PartialStart", "Resized", "PartialStart"],
        [4, 2, 4],
        None,
    )


def test_a_queue_may_admit_fewer_and_each_pod_is_told():
    sim = elastic(Cluster(claims={"data": SHARED, "models": SHARED}, namespace=Namespace(has_kueue=True)))
    sim.job.metadata.labels[QUEUE_LABEL] = "research"
    assert rendered(sim.settle())[0]["metadata"]["annotations"]["kueue.x-k8s.io/job-min-parallelism"] == "2"
    for admitted in (3, 4):
        sim.suspend_child().change_child(pods=4).settle().resume_child().change_child(pods=admitted)
        sim.pods = [pod for pod in sim.pods if pod.gone or pod.node_rank < admitted]
        told = sim.change_pods(*range(admitted), awaits_size=True, started=True).decide().tell_size
        assert (len(told), sizes(sim), sim.status.last_attempt.gpus, sim.status.phase) == (
            admitted,
            [admitted],
            2 * admitted,
            "Running",
        )


def test_only_sizes_that_fit_are_allowed():
    resources = {"nodes": 8, "minNodes": 1, "gpu": {"type": "h100-sxm", "perNode": 8}}
    spec = job(
        task="pretrain",
        model={"source": None, "preset": "llama3-70b"},
        resources=resources,
        training={"globalBatchSize": 128},
    ).spec
    verdict = admit(Planner.of(spec))
    assert verdict.plan.node_counts == [2, 3, 4, 5, 6, 7, 8]
    assert any("cannot run on fewer than 2" in text for text in verdict.warnings)
    with pytest.raises(InvalidManifest, match="cannot be more than nodes"):
        job(resources={"minNodes": 2})
